"""Linear attention and its kin. Each head writes keys and values to a matrix, and queries it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from zoo.parts import BATCH, TIME, Cell, Random, zeros

HEADS = 4


def mlstm(random: Random) -> Cell:
    """xLSTM's matrix cell, with an exponential input gate, a normalizer n and a stabilizer m."""
    size = 32

    def step(forget_bias: Array, x: Any, state: Any) -> tuple[Array, Any]:
        q, k, v, i, f = x
        c, n, m = state
        f = nn.log_sigmoid(f + forget_bias)
        top = jnp.maximum(f + m, i)
        i, f = jnp.exp(i - top), jnp.exp(f + m - top)
        k = k / size**0.5
        c = f[:, None, None] * c + i[:, None, None] * jnp.einsum("hv,hk->hvk", v, k)
        n = f[:, None] * n + i[:, None] * k
        read = jnp.einsum("hvk,hk->hv", c, q)
        scale = jnp.maximum(jnp.abs(jnp.einsum("hk,hk->h", n, q)), jnp.exp(-top))
        return read / scale[:, None], (c, n, top)

    state = zeros(BATCH, HEADS, size, size), zeros(BATCH, HEADS, size), zeros(BATCH, HEADS)
    return Cell(step, zeros(HEADS) + 3, _inputs(random, size, 2), state, differentiates_x=True)


def gated_delta_net(random: Random) -> Cell:
    """The gated delta rule as its paper writes it, with a product of two matrices."""

    def update(s: Array, k: Array, v: Array, decay: Array, rate: Array) -> Array:
        return s @ (decay * (jnp.eye(len(k)) - rate * jnp.outer(k, k))) + rate * jnp.outer(v, k)

    return _delta_net(random, update)


def gated_delta_net_rank_one(random: Random) -> Cell:
    """The gated delta rule as it is usually implemented, with an update of rank one."""

    def update(s: Array, k: Array, v: Array, decay: Array, rate: Array) -> Array:
        s = decay * s
        return s + rate * jnp.outer(v - s @ k, k)

    return _delta_net(random, update)


def linear_attention(random: Random) -> Cell:
    """Linear attention with a fixed decay, as in RetNet."""
    size = 64

    def step(_: Any, x: Any, s: Array) -> tuple[Array, Array]:
        k, v, q = x
        s = 0.9 * s + k[:, :, None] * v[:, None, :]
        return jnp.einsum("hkv,hk->hv", s, q), s

    state = zeros(BATCH, HEADS, size, size)
    return Cell(step, (), _inputs(random, size, 0), state, differentiates_x=True)


def _delta_net(random: Random, update: Callable[..., Array]) -> Cell:
    size = 32

    def head(s: Array, q: Array, *written: Array) -> tuple[Array, Array]:
        s = update(s, *written)
        return s @ q, s

    def step(decay_bias: Array, x: Any, s: Array) -> tuple[Array, Array]:
        q, k, v, decay, rate = x
        q, k = _unit(q), _unit(k)
        return jax.vmap(head)(s, q, k, v, nn.sigmoid(decay + decay_bias), nn.sigmoid(rate))

    state = zeros(BATCH, HEADS, size, size)
    return Cell(step, zeros(HEADS) + 3, _inputs(random, size, 2), state, differentiates_x=True)


def _inputs(random: Random, size: int, gates: int) -> tuple[Array, ...]:
    """Returns a step's inputs over time: three vectors for each head, then `gates` scalars."""
    vectors = [random.normal(TIME, BATCH, HEADS, size) for _ in range(3)]
    return *vectors, *(random.normal(TIME, BATCH, HEADS) for _ in range(gates))


def _unit(v: Array) -> Array:
    return v * lax.rsqrt((v * v).sum(-1, keepdims=True) + 1e-6)
