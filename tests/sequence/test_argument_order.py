"""A cell that takes its carry first is refused, unless it is Flax's."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, layer, normal

import nnjax

# x and the state have one shape, so nothing else would show that they are swapped.
X, H = normal(0, 2, 5, 3), normal(1, 2, 3)
REMEDY = r"takes a carry first.*lambda x, state: f\(state, x\)\[::-1\]"


def body(carry, x):
    return carry + x, carry


def weighted(w, carry, x):
    return w * carry + x, carry


class Plain:
    def __call__(self, carry, x):
        return body(carry, x)


class InEquinox(eqx.Module):
    def __call__(self, carry, x):
        return body(carry, x)


class InLinen(linen.Module):
    def __call__(self, carry, x):
        return body(carry, x)


CARRY_FIRST = {
    "a function": body,
    "a lambda": lambda carry, x, /: body(carry, x),
    "partial": functools.partial(weighted, 2.0),
    "JAX's Partial": jax.tree_util.Partial(weighted, 2.0),
    "jit": jax.jit(body),
    "jit of partial": jax.jit(functools.partial(weighted, 2.0)),
    "partial of jit": functools.partial(jax.jit(weighted), 2.0),
    "checkpoint": jax.checkpoint(body),
    "custom_jvp": jax.custom_jvp(body),
    "an object": Plain(),
    "a method": Plain().__call__,
    "Equinox": InEquinox(),
    "filter_jit": eqx.filter_jit(body),
    "linen": InLinen().bind({}),
    "jit of Flax's cell": jax.jit(linen.GRUCell(3).bind({})),
    "apply of Flax's cell": functools.partial(linen.GRUCell(3).apply, {}),
}


@pytest.mark.parametrize("name", CARRY_FIRST)
def test_refused(name):
    with pytest.raises(TypeError, match=f"^cell {REMEDY}"):
        nnjax.scan(CARRY_FIRST[name], X, H)


@needs_nnx
def test_an_nnx_module_is_refused():
    class InNNX(nnx.Module):
        def __call__(self, carry, x):
            return body(carry, x)

    with pytest.raises(TypeError, match=REMEDY):
        nnjax.scan(InNNX(), X, H)


def test_refused_among_layers():
    with pytest.raises(TypeError, match=rf"^layers\[0\] {REMEDY}"):
        nnjax.step([body], X[:, 0], [H])
    with pytest.raises(TypeError, match=rf"^layers\[0\] {REMEDY}"):
        nnjax.stack([body], X, [H])
    with pytest.raises(TypeError, match=f"^bw {REMEDY}"):
        nnjax.bidirectional(layer("rnn"), body, X, (None, H))


class NoSignature:
    __signature__ = "inspect raises for this"

    def __call__(self, *arguments):
        return body(*arguments[::-1])[::-1]


ACCEPTED = {
    "the remedy": lambda x, state: body(state, x)[::-1],
    "a carry in second place": lambda x, carry: body(carry, x)[::-1],
    "a wrapper that reorders": functools.wraps(body)(lambda x, h: body(h, x)[::-1]),
    "a carry that partial fills": functools.partial(lambda carry, x, h: (h, h + x), None),
    "no names": lambda *arguments: NoSignature()(*arguments),
    "no signature": NoSignature(),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    sums = H[:, None] + np.cumsum(X, 1)
    assert_close(nnjax.scan(ACCEPTED[name], X, H), (sums - X, sums[:, -1]))


def test_flaxs_lstm_cell_refuses_an_lstm_state(standard_promotion):
    """Flax's carry is (c, h), so it would read our h as c."""
    cell = linen.LSTMCell(3)
    shapes = jax.eval_shape(cell.init, jax.random.key(0), (H, H), H)
    bound = cell.bind(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))
    with pytest.raises(TypeError, match=r"has the structure .*LSTMState"):
        nnjax.scan(bound, X, nnjax.LSTMState(H, H))
