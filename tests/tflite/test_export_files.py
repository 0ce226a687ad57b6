"""An exported file's interface, and what is refused."""

import dataclasses
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from exporting import exported
from helpers import assert_close, layer, normal

import nnjax
from nnjax._jaxpr.equations import holds
from nnjax.tflite import export

X, LSTM = normal(0, 2, 5, 3), layer("lstm")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "an odd näme.tflite"


def refusal(path, fn, *inputs):
    with pytest.raises(ValueError, match="Cannot export") as caught:
        export(path, fn, *inputs)
    assert not list(path.parent.iterdir())
    return str(caught.value)


def test_the_signature_has_the_functions_names():
    def f(audio, side, absent):
        y, state = nnjax.lstm_cell(LSTM, audio * side["gain db"], side["state"])
        return {"scores": y, "state": state}

    inputs = X[:, 0], {"state": nnjax.zero_state(LSTM, 2), "gain db": 2.0}, None
    file = exported(jax.jit(f), *inputs)
    assert list(file.model.inputs) == ["audio", "side_gain_db", "side_state_h", "side_state_c"]
    assert list(file.model.outputs) == ["scores", "state_h", "state_c"]
    runner = Interpreter(model_content=file.content).get_signature_runner("serving_default")
    leaves = (np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(inputs))
    outputs = runner(**dict(zip(file.model.inputs, leaves, strict=True)))
    assert_close([outputs[name] for name in file.model.outputs], f(*inputs))


@pytest.mark.parametrize(
    ("fn", "inputs", "outputs"),
    [
        (lambda a, b: a + b, "a b", "output_0"),
        (lambda *xs: (xs[0], [xs[1]]), "xs_0 xs_1", "output_0 output_1_0"),
        (lambda a, b: {"a b": a, "a_b": b, "self": a}, "a b", "a_b a_b_ self_"),
        (functools.partial(lambda w, x, y: w * x * y, 2.0), "x y", "output_0"),
    ],
)
def test_names_are_distinct_identifiers(fn, inputs, outputs):
    model = exported(fn, X, X).model
    assert (list(model.inputs), list(model.outputs)) == (inputs.split(), outputs.split())


def test_weights_are_named_and_separate():
    fresh = nnjax.init_lstm(jax.random.key(0), 3, 4)
    model = exported(lambda x: nnjax.lstm(fresh, x)[0] @ np.ones((4, 2), np.float32), X).model
    fields = "input_weights", "recurrent_weights", "bias"
    assert set(model.params) == {
        *(f"unidirectional_sequence_lstm_0/{field}_{gate}" for field in fields for gate in "ifgo"),
        *("fully_connected_0/weights", "fully_connected_0/bias"),
    }


def test_one_error_lists_everything_with_its_lines(path):
    q = nnjax.quantize(LSTM)
    integer = nnjax.Int8LSTMParams(
        input_weights=q.input_weights.values,
        recurrent_weights=q.recurrent_weights.values,
        **dict.fromkeys(("input_weights_scale", "recurrent_weights_scale"), 0.01),
        **dict.fromkeys(("input_scale", "output_scale", "cell_scale"), 2**-11),
    )

    def f(x):
        a = jnp.cosh(x)
        b = jnp.cosh(a)
        c = jax.lax.scan(lambda c, row: (jnp.arctan(c + row), None), b[0], b)[0]
        d = nnjax.lstm(integer, c.astype(jnp.int8))[1]
        jnp.tan(x)  # nothing reads this
        return d, jax.jit(jnp.sinh)(x)

    def line(offset):
        return f"{__file__}:{inspect.getsourcelines(f)[1] + offset}"

    for _ in range(2):
        assert refusal(path, f, X).splitlines()[1:] == [
            f"  cosh ({line(1)}, {line(2)})",
            f"  atan ({line(3)})",
            "  an nnjax operator with Int8LSTMParams, whose fused operator cannot "
            f"return its final c ({line(4)})",
            f"  sinh ({line(6)})",
        ]


def in_half(tree):
    return jax.tree.map(lambda a: a.astype(jnp.float16), tree)


@jax.jit
def doubled_past_ten(x):
    return jax.lax.while_loop(lambda x: x < 10, lambda x: 2 * x, x)


def writes_to_a_reference(x):
    reference = jax.new_ref(jnp.zeros(x.shape))
    reference[...] += x
    return reference[...]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: nnjax.with_policy(nnjax.lstm, "relaxed")(LSTM, x)[0], "computes in float16"),
        (lambda x: nnjax.lstm(in_half(LSTM), x)[0], "an nnjax operator on float16"),
        (lambda x: x.astype(jnp.bfloat16).astype(float), "convert_element_type to bfloat16"),
        (lambda x: x.astype(jnp.int8) & 2, "and on int8"),
        (lambda x: x.astype(int) @ x.astype(int).mT, "dot_general on int32"),
        (lambda x: jnp.tanh(x.reshape(1, 1, 1, 2, 5, 3)), "tanh on more than 5 axes"),
        (lambda x: x[:0], r"output_0, an input or output of float32\[0, 5, 3\]"),
        (lambda x: jnp.lexsort(x), "sort by several keys"),
        (lambda x: abs(jnp.fft.rfft2(x)), "fft over several axes"),
        (lambda x: jnp.tanh(jnp.fft.rfft(x)).real, "tanh on complex numbers"),
        (lambda x: jnp.fft.rfft(x), "output_0, an input or output of complex64"),
        (
            lambda x: jax.lax.cond(x.sum() > 0, doubled_past_ten, abs, x.sum()),
            "cond around a while",
        ),
        (lambda x: jax.random.key(x.argmax()), "random_seed"),
        (lambda x: (jax.debug.print("{}", x), x), "with side effects"),
        (writes_to_a_reference, "with side effects"),
        (
            lambda x: nnjax.lstm(
                nnjax.quantize(
                    dataclasses.replace(LSTM, input_weights=x[0, 0] * jnp.ones((16, 1)))
                ),
                x,
            )[0],
            "quantized weights that depend on an input",
        ),
    ],
)
@pytest.mark.usefixtures("standard_promotion")
def test_refusals(path, fn, message):
    with pytest.raises(ValueError, match=message):
        export(path, fn, X)
    assert not path.exists()


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: jnp.searchsorted(x, x), "jnp.searchsorted"),
        (lambda x: jnp.frexp(x), "jnp.frexp"),
        (jnp.frexp, "Frexp"),
    ],
)
def test_a_refusal_names_the_function_behind_a_generic_primitive(path, fn, name):
    if not holds(jax.make_jaxpr(fn)(X[0, 0]).eqns, {"call_hi_primitive"}):
        pytest.skip("This version of JAX writes the function with ordinary primitives.")
    assert refusal(path, fn, X[0, 0]).splitlines()[1].split()[0] == name


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((LSTM, X), TypeError, "fn must be a function"),
        ((lambda x, y: x, X), TypeError, "does not take 1 example inputs: missing .* 'y'"),
        ((lambda x: x, "text"), TypeError, "example input x must be an array"),
        ((lambda: X,), ValueError, "takes 0 and returns 1"),
        ((lambda x: None, X), ValueError, "takes 1 and returns 0"),
        ((jnp.sin, X.astype(np.float16)), ValueError, r"x, an input or output of float16"),
        ((jax.grad(lambda x: nnjax.lstm(LSTM, x)[0].sum()), X), TypeError, "derivative"),
        ((lambda x: nnjax.lstm(LSTM, x), X[..., :2]), ValueError, "with 2 features"),
    ],
)
def test_bad_arguments(path, arguments, error, message):
    with pytest.raises(error, match=message):
        export(path, *arguments)


def test_a_failure_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="cosh"):
        export(path, lambda x: jnp.cosh(x), X)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="WHILE"):
        export(path, lambda x: nnjax.lstm(LSTM, x), X)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match="missing"):
        export(path.parent / "missing" / "model.tflite", jnp.sin, X)
