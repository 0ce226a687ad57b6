"""Finding a NaN: `jax_debug_nans`, `disable_jit` and `checkify`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import layer, normal, sweep
from jax.experimental import checkify
from kernels import assert_same, with_gradients

import nnjax

X, H = abs(normal(0, 2, 4, 3)) + 1, np.ones((2, 3), np.float32)
BAD = X.copy()
BAD[1, 2] = -9  # its logarithm is NaN


def cell(x, h):
    h = h + jnp.log(x + h)
    return h, h


@pytest.mark.parametrize("wrap", sweep([lambda f: f, jax.jit], jax.jit), ids=["eager", "jit"])
def test_debug_nans_names_the_primitive_the_line_and_the_step(wrap, implementation):
    f = wrap(lambda x: nnjax.scan(cell, x, H))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in log") as caught:
        f(BAD)
    notes = " ".join(caught.value.__notes__)
    assert f"test_debugging.py:{inspect.getsourcelines(cell)[1] + 1}" in notes
    assert "step 2 of row [1]" in notes


@pytest.mark.thorough
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_debug_nans_sees_through_checkpoints(wrap):
    f = wrap(lambda x: nnjax.scan(cell, x, H, checkpoint=2)[0].sum())
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in log") as caught:
        f(BAD)
    assert "step 2 of row [1]" in " ".join(caught.value.__notes__)


INFINITE = np.full((2, 4, 3), np.inf, np.float32)
OPERATORS = {
    "lstm": lambda: nnjax.lstm(layer("lstm"), INFINITE),
    "padded stack": lambda: nnjax.stack(
        [(layer("gru"), layer("rnn"))], INFINITE, lengths=np.array([0, 3])
    ),
    "step": lambda: nnjax.step([layer("gru")], INFINITE[:, 0]),
    "hybrid": lambda: nnjax.rnn(nnjax.quantize(layer("rnn")), INFINITE),
    "relaxed gradient": lambda: with_gradients(nnjax.with_policy(nnjax.rnn_cell, "relaxed"))(
        layer("rnn"), INFINITE[0]
    ),
    "ensemble": lambda: jax.vmap(nnjax.rnn, (0, None))(
        jax.tree.map(lambda a: np.stack([a, a]), layer("rnn")), INFINITE
    ),
    "only the gradient": lambda: jax.grad(
        lambda h: nnjax.scan(lambda x, h: (h, jnp.linalg.norm(h - h) + h), X, h)[1].sum()
    )(H),
}


@pytest.mark.parametrize("name", sweep(OPERATORS, "lstm"))
def test_debug_nans_raises_from_every_operator(name):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        OPERATORS[name]()


def test_under_disable_jit_a_cell_sees_the_values_of_the_steps_that_it_takes():
    seen = []

    def watched(x, h):
        seen.append(float(x[0]))
        return cell(x, h)

    options = {"lengths": np.array([3, 1]), "reset": X[..., 1] > 1.5, "reverse": True}
    with jax.disable_jit():
        actual = nnjax.scan(watched, BAD, H, **options)
        nnjax.step([watched], X[:, 3], [H])
    assert seen == [X[0, 2, 0], X[0, 1, 0], X[0, 0, 0], X[1, 0, 0], X[0, 3, 0], X[1, 3, 0]]
    assert_same(actual, nnjax.scan(cell, X, H, **options))


@pytest.mark.thorough
def test_gradients_under_disable_jit():
    f = with_gradients(functools.partial(nnjax.scan, cell, time_major=True, mask=X[..., 0] > 1.5))
    with jax.disable_jit():
        actual = f(X, X[0])
    assert_same(actual, f(X, X[0]))


@pytest.mark.parametrize("inside", sweep(["a function", "a jit that ran before"], "a function"))
def test_checkify_sees_into_the_loop_but_not_into_the_padding(inside, implementation):
    def f(x, lengths):
        return nnjax.scan(cell, x, H, lengths=lengths)

    if inside != "a function":
        (f := jax.jit(f))(X, np.array([4, 4]))
    checked = jax.jit(checkify.checkify(f, checkify.nan_checks))
    assert "primitive: log" in checked(BAD, np.array([4, 3]))[0].get()
    error, results = checked(BAD, np.array([4, 2]))
    assert error.get() is None
    assert_same(results, f(BAD, np.array([4, 2])))


@pytest.mark.thorough
def test_checkify_sees_into_a_built_in_cell_and_a_users_check():
    error, _ = checkify.checkify(nnjax.lstm, checkify.float_checks)(layer("lstm"), INFINITE)
    assert "dot_general" in error.get()

    def careful(x, h):
        checkify.check((x > 0).all(), "x is not positive")
        return cell(x, h)

    f = checkify.checkify(lambda n: nnjax.scan(careful, BAD, H, lengths=np.array([4, n])))
    assert "x is not positive" in f(3)[0].get()
    assert f(2)[0].get() is None


@pytest.mark.thorough
def test_checkify_takes_a_cell_with_a_while_loop():
    def halved(x, h):
        return h, jax.lax.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h + x)

    error, results = checkify.checkify(lambda x: nnjax.scan(halved, x, H))(X)
    assert error.get() is None
    assert_same(results, nnjax.scan(halved, X, H))
