"""Files that keep their state, files with an open time axis, and files for TFLite Micro."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from exporting import check, exported
from helpers import (
    CELLS,
    assert_close,
    aux_for,
    costly,
    layer,
    layers,
    normal,
    random_state,
    run,
    sweep,
    sweep_product,
    thorough,
)
from hypothesis import given
from hypothesis import strategies as st
from runtimes import in_micro
from tflite_models import litert

import nnjax

X, LSTM, FUSED = normal(0, 2, 5, 3), layer("lstm"), "UNIDIRECTIONAL_SEQUENCE_LSTM"
TARGETS = "litert", "micro"


def holders(file):
    """The operators that hold state."""
    kinds = FUSED, "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF", "READ_VARIABLE"
    return [kind for kind in file.kinds if kind in kinds]


@pytest.mark.parametrize(
    ("kind", "target", "chunk"),
    sweep_product(
        CELLS,
        TARGETS,
        [False, True],
        plain=[("lstm", "micro", False), ("gru", "litert", False), ("svdf", "micro", True)],
        every=3,
    ),
)
def test_a_stream_equals_the_offline_run(kind, target, chunk):
    stack, x = [layer(kind)], X if chunk else X[:, 0]
    operator = nnjax.stack if chunk else nnjax.step
    state = nnjax.zero_state(stack, 2)
    file = check(lambda x, state: operator(stack, x, state), x, state=state, target=target)
    expected = ["READ_VARIABLE"] * len(jax.tree.leaves(state))
    if kind == "lstm" or (kind.startswith("lstm") and target == "litert"):
        expected = [FUSED]
    elif kind == "svdf":
        expected = ["SVDF"] * (5 if chunk else 1)
    elif (kind, target) == ("rnn", "litert"):
        expected = ["UNIDIRECTIONAL_SEQUENCE_RNN"]
    assert holders(file) == expected
    assert (list(file.model.inputs), list(file.model.outputs)) == (["x"], ["output_0"])
    assert "WHILE" not in file.kinds or chunk


@pytest.mark.parametrize("kind", ["svdf", *thorough("lstm", "rnn", "gru")])
def test_a_hybrid_stream(kind):
    params = nnjax.quantize(layer(kind))
    state = nnjax.zero_state(params, 2)
    file = check(lambda x, state: run(params, x, state), X, state=state, atol=1 / 127)
    assert ("READ_VARIABLE" in file.kinds) == (kind == "gru")


def test_a_chunk_of_more_frames_than_micro_can_join_at_once():
    svdf, x = layer("svdf"), normal(0, 1, 23, 3)
    check(lambda x, s: nnjax.svdf(svdf, x, s), x, state=nnjax.zero_state(svdf, 1), target="micro")


def advanced(x, state):
    return nnjax.lstm(LSTM, x, state)


def swapped(x, state):
    y, (h, c) = advanced(x, state)
    return y, nnjax.LSTMState(c, h)


ENTANGLED = {
    "reads the old h": lambda x, s: (advanced(x, s)[0][:, 0] + s.h, advanced(x, s)[1]),
    "reads the new c": lambda x, s: ((r := advanced(x, s))[1].c, r[1]),
    "changes it": lambda x, s: jax.tree.map(lambda a: a / 2, advanced(x, s)),
    "never updates it": lambda x, s: (advanced(x, s)[0], s),
    "runs it twice": lambda x, s: advanced(-x, advanced(x, s)[1]),
    "forks it": lambda x, s: ((r := advanced(x, s))[0] + advanced(-x, s)[0], r[1]),
    "swaps it": swapped,
    "ties it": lambda x, s: (
        (r := advanced(x, nnjax.LSTMState(s.c, s.c)))[0] + s.h[:, None],
        r[1]._replace(h=s.h),
    ),
    "pads": lambda x, s: nnjax.lstm(LSTM, x, s, lengths=(x[..., 0] > 0).sum(1)),
    "resets": lambda x, s: nnjax.lstm(LSTM, x, s, reset=x[..., 0] > 1),
}


@pytest.mark.parametrize("name", sweep(ENTANGLED, "reads the new c"))
def test_a_state_that_the_function_touches_leaves_the_operator(name):
    file = check(ENTANGLED[name], X, state=nnjax.zero_state(LSTM, 2), target="micro")
    assert holders(file) == ["READ_VARIABLE"] * 2
    assert "fused operator cannot" in file.warnings[0]


@pytest.mark.parametrize("target", ["micro", *thorough("litert")])
def test_fused_and_other_state_side_by_side(target):
    def f(x, state):
        _, lstm = nnjax.lstm(LSTM, x, state["lstm"])
        _, learned = nnjax.lstm(LSTM, x, state["learned"])
        count, odd = state["count"] + 1, ~state["odd"]
        outputs = lstm.h + learned.h, count, odd
        return outputs, {"lstm": lstm, "learned": learned, "count": count, "odd": odd, "unread": x}

    state = {"lstm": nnjax.zero_state(LSTM, 2), "learned": random_state(LSTM, 2), "unread": X}
    file = check(f, X, state=state | {"count": 7, "odd": True}, target=target)
    assert sorted(holders(file)) == ["READ_VARIABLE"] * 4 + [FUSED]
    assert "state_learned_c" in file.model(file.model.params, X)[1]


def test_each_runtime_resets_as_the_manual_says():
    stack = [LSTM, layer("gru", 4)]
    state, x = nnjax.zero_state(stack, 2), X[:, 0]
    file = exported(lambda x, s: nnjax.step(stack, x, s), x, state=state, target="micro")
    first, second, again = in_micro(file.content, [x], [x], None, [x])
    assert not np.allclose(first, second)
    assert_close(again, first, 0, 0)

    file = exported(lambda x, s: nnjax.lstm_cell(LSTM, x, s), x, state=state[0])
    interpreter = Interpreter(model_content=file.content)
    first, second = (interpreter.get_signature_runner()(x=x) for _ in range(2))
    interpreter.reset_all_variables()
    assert not np.allclose(first["output_0"], second["output_0"])
    assert_close(interpreter.get_signature_runner()(x=x), first, 0, 0)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x, s: x, TypeError, r"must return \(outputs, state\), got float32\[2, 5, 3\]"),
        (lambda x, s: (x, [s]), ValueError, r"returns the state \[float32\[3\]\]"),
        (lambda x, s: (x, s[:2]), ValueError, r"float32\[2\], but .* as it gets it: float32\[3\]"),
        (lambda x: x, TypeError, "does not take 2"),
    ],
)
def test_a_state_must_come_back(fn, error, message):
    with pytest.raises(error, match=message):
        exported(fn, X, state=X[0, 0])


def test_a_complex_state_is_refused_by_its_name():
    with pytest.raises(ValueError, match=r"form:\n  state, an input or output of complex64[^(]*$"):
        exported(lambda x, state: (x * state.real, state), X, state=np.complex64(1))


@pytest.mark.parametrize("kind", ["lstm", *thorough("gru", "rnn", "svdf")])
@costly
@given(st.data(), st.booleans(), st.sets(st.sampled_from(["lengths", "mask", "reset"])))
def test_every_variant_runs_in_micro(kind, data, reverse, timing):
    params, rng = data.draw(layers(kind)), np.random.default_rng(0)
    x = normal(1, 3, 4, params.input_size)
    more = aux_for(params, x) | {
        name: rng.integers(0, 6, 3, np.int32) if name == "lengths" else rng.random((3, 4)) < 0.6
        for name in sorted(timing)
    }
    check(lambda x, more: run(params, x, **more, reverse=reverse)[0], x, more, target="micro")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation": "relu"}, "apply the activation 'relu'"),
        *(
            pytest.param({name: value}, cause, marks=pytest.mark.thorough)
            for name, value, cause in [
                ("cifg", True, "couple two gates"),
                ("peephole", True, "take peepholes"),
                ("projection", 2, "take a projection"),
                ("layer_norm", True, "apply layer norm"),
            ]
        ),
    ],
)
def test_what_micros_lstm_gets_wrong_is_a_loop(options, cause):
    params = layer("lstm", **options)
    (warning,) = check(lambda x: nnjax.lstm(params, x)[0], X, target="micro").warnings
    assert f"TFLite Micro's fused operator cannot {cause}" in warning


def test_what_micro_cannot_run_is_refused_with_its_remedy():
    hybrid = nnjax.quantize([LSTM, layer("gru", 4)])
    with pytest.raises(ValueError, match="TFLite Micro cannot run") as caught:
        exported(lambda x: nnjax.top_k(nnjax.stack(hybrid, x)[0], 2), X, target="micro")
    lines = str(caught.value).splitlines()[1:]
    assert sorted(line.split(":")[0].strip() for line in lines) == [
        "FULLY_CONNECTED with hybrid weights",
        "TOPK_V2",
        f"{FUSED} with hybrid weights",
    ]
    assert all(__file__ in line and ("argmax" in line or '"int8"' in line) for line in lines)
    with pytest.raises(ValueError, match="an open size"):
        exported(jnp.sin, opened("2, t"), target="micro")
    with pytest.raises(ValueError, match="target must be"):
        exported(jnp.sin, X, target="tflm")


def opened(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


GRU, KERNEL, TABLE = layer("gru"), normal(1, 3, 3, 3), normal(2, 9, 3)


def convolved(x, padding, stride=1):
    return jax.lax.conv_general_dilated(
        x, KERNEL, [stride], padding, None, None, ("NWC", "OWI", "NWC")
    )


def counted(x):
    return (x[..., 0] > 0).sum(1)


OPEN = {
    "fused": lambda x: jax.nn.softmax(nnjax.lstm(LSTM, x)[0][:, -1]),
    "a loop": lambda x: nnjax.gru(GRU, x),
    "both ways": lambda x: nnjax.bidirectional(LSTM, GRU, x, lengths=counted(x))[0].mean(1),
    "reversed": lambda x: nnjax.lstm(LSTM, x, lengths=counted(x), reverse=True)[1].h,
    "masks": lambda x: nnjax.lstm(LSTM, x, mask=x[..., 0] > 0, reset=x[..., 1] > 0),
    "convolutions": lambda x: (convolved(x, [(2, 0)]), convolved(x, "SAME", 2)),
    "attention": lambda x: jax.nn.softmax(x @ x.mT + jnp.tri(x.shape[1])[None]) @ x,
    "an embedding": lambda x: jnp.asarray(TABLE)[x.argmax(-1)].cumsum(1),
    "frames": lambda x: (x[:, ::2], jnp.concatenate([x, x[:, :1]], 1)[:, 1:], x.reshape(2, -1)),
    "spectra": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 2j),
    "sorting": lambda x: jnp.argsort(x, 1),
}


@pytest.mark.parametrize(
    ("name", "shape"),
    sweep_product(
        OPEN, ["2, t, 3", "b, t, 3"], plain=[(n, "2, t, 3") for n in ("fused", "a loop")], every=3
    ),
)
@pytest.mark.usefixtures("standard_promotion")
def test_an_open_time_axis(name, shape):
    if (name, shape[0]) == ("frames", "b"):
        shape = "2*b, t, 3"
    file = exported(OPEN[name], opened(shape))
    assert file.model.inputs["x"].shape == (2 if shape.startswith("2,") else None, None, 3)
    if shape.startswith("2,"):
        assert (FUSED in file.kinds) == (name in ("fused", "both ways", "reversed"))
    interpreters = [
        Interpreter(model_content=file.content, experimental_op_resolver_type=kernels)
        for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF)
    ]
    for steps in 6, 1, 9:
        x = normal(steps, 2, steps, 3)
        expected = jax.jit(OPEN[name])(x)
        for interpreter in interpreters:
            outputs = interpreter.get_signature_runner()(x=x)
            assert_close([outputs[key] for key in file.model.outputs], expected)
    assert_close(file.model(file.model.params, x)[0], expected)


def test_chunks_of_any_length_continue_a_stream():
    stack, x = [LSTM, layer("gru", 4)], normal(0, 1, 9, 3)
    state = nnjax.zero_state(stack, 1)
    file = exported(lambda x, s: nnjax.stack(stack, x, s), opened("1, t, 3"), state=state)
    runner = Interpreter(model_content=file.content).get_signature_runner()
    ys = [runner(x=chunk)["output_0"] for chunk in np.split(x, [4, 5], axis=1)]
    assert_close(np.concatenate(ys, 1), nnjax.stack(stack, x)[0])
    assert holders(file) == ["READ_VARIABLE"] * 3


def test_the_declared_size_is_one_that_runs():
    file = exported(lambda x: convolved(x, "VALID"), opened("1, t, 3", constraints=["t >= 3"]))
    x = X[:1, :3]
    assert_close(litert(file.content, [x]), convolved(x, "VALID"))


def test_what_cannot_be_open_is_refused():
    with pytest.raises(ValueError, match="fft along an open axis"):
        exported(lambda x: abs(jnp.fft.fft(x)), opened("2, t"))
    with pytest.raises(ValueError, match="do not give the size t"):
        exported(jnp.sin, opened("2, t * t"))
