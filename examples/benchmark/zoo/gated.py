"""Relatives of the LSTM and the GRU."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from zoo.parts import BATCH, TIME, Cell, Random, Weights, gru, zeros


def mingru(random: Random) -> Cell:
    """minGRU, whose gate depends on the input alone."""
    units = 128

    def step(w: Array, x: Array, h: Array) -> tuple[Array, Array]:
        update, new = jnp.split(x @ w, 2)
        update = nn.sigmoid(update)
        h = (1 - update) * h + update * new
        return h, h

    w = random.matrix(units, 2 * units)
    return Cell(step, w, random.normal(2 * TIME, BATCH, units), zeros(BATCH, units))


def multi_head_slstm(random: Random) -> Cell:
    """xLSTM's scalar cell, whose recurrent matrix has a block for each head."""
    heads, units = 4, 64

    def step(r: Array, x: Array, state: Any) -> tuple[Array, Any]:
        h, c, n, m = state
        z, i, f, o = x + jnp.einsum("hk,ghkj->ghj", h, r)
        f = nn.log_sigmoid(f)
        top = jnp.maximum(f + m, i)
        i, f = jnp.exp(i - top), jnp.exp(f + m - top)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = nn.sigmoid(o) * c / jnp.maximum(n, 1e-6)
        return h, (h, c, n, top)

    r, x = random.matrix(4, heads, units, units) * 0.5, random.normal(TIME, BATCH, 4, heads, units)
    return Cell(step, r, x, (zeros(BATCH, heads, units),) * 4, differentiates_x=True)


def convlstm(random: Random) -> Cell:
    """An LSTM on images, whose products are 3 x 3 convolutions."""
    time, batch, side, channels = 10, 4, 12, 8

    def step(filters: Array, x: Array, state: Any) -> tuple[Array, Any]:
        h, c = state
        image, layout = jnp.concatenate([x, h], -1)[None], ("NHWC", "HWIO", "NHWC")
        gates = lax.conv_general_dilated(image, filters, (1, 1), "SAME", dimension_numbers=layout)
        i, f, g, o = jnp.split(gates[0], 4, -1)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return h, (h, c)

    filters = random.normal(3, 3, 2 * channels, 4 * channels, scale=0.1)
    x = random.normal(time, batch, side, side, channels)
    return Cell(step, filters, x, (zeros(batch, side, side, channels),) * 2)


def skip_gru(random: Random) -> Cell:
    """A Skip RNN: a GRU in a `lax.cond`, which runs only when a row's budget is above 0.5."""
    inputs, units = 32, 96

    def step(p: Weights, x: Array, state: Any) -> tuple[Array, Any]:
        h, budget = state
        updates = budget > 0.5
        h = lax.cond(updates, lambda: gru(p["gru"], x, h), lambda: h)
        return h, (h, jnp.where(updates, 0, budget) + 0.6 * nn.sigmoid(h @ p["income"]))

    weights = {"gru": random.gru_weights(inputs, units), "income": random.normal(units)}
    x = random.normal(2 * TIME, BATCH, inputs)
    return Cell(step, weights, x, (zeros(BATCH, units), random.uniform(0, 1, BATCH)))


def product_as_sum(random: Random) -> Cell:
    """A plain RNN of 512 units, whose product is written as `(w * h).sum(1)`."""
    units = 512

    def step(w: Array, x: Array, h: Array) -> tuple[Array, Array]:
        h = jnp.tanh((w * h).sum(1) + x)
        return h, h

    w = 0.9 * random.matrix(units, units)
    return Cell(step, w, random.normal(TIME, BATCH, units), zeros(BATCH, units))


def erf_gate(random: Random) -> Cell:
    """A diagonal recurrence, most of whose work is an `erf`."""
    units = 512

    def step(w: Array, x: Array, h: Array) -> tuple[Array, Array]:
        h = lax.erf(w * h + x)
        return h, h

    w = random.uniform(-0.9, 0.9, units)
    return Cell(step, w, random.normal(TIME, BATCH, units), zeros(BATCH, units))
