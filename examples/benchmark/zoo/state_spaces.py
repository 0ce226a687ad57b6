"""State space models, whose recurrence is linear and diagonal."""

from typing import Any

import jax.numpy as jnp
from jax import Array, nn

from zoo.parts import BATCH, TIME, Cell, Random, Weights, zeros


def mamba(random: Random) -> Cell:
    """A whole Mamba block: projections, a short causal convolution and the selective scan."""
    width, channels, states, rank = 64, 128, 16, 4
    weights = {
        "in": random.matrix(width, 2 * channels),
        "filter": random.matrix(4, channels),
        "filter_bias": zeros(channels),
        "select": random.matrix(channels, rank + 2 * states),
        "dt": random.matrix(rank, channels),
        "dt_bias": zeros(channels) - 3,
        "log_a": jnp.log(random.uniform(1, 16, channels, states)),
        "skip": zeros(channels) + 1,
        "out": random.matrix(channels, width),
    }

    def step(p: Weights, x: Array, state: Any) -> tuple[Array, Any]:
        window, h = state
        u, gate = jnp.split(x @ p["in"], 2)
        window = jnp.roll(window, -1, 0).at[-1].set(u)
        u = nn.silu((window * p["filter"]).sum(0) + p["filter_bias"])
        dt, b, c = jnp.split(u @ p["select"], [rank, rank + states])
        dt = nn.softplus(dt @ p["dt"] + p["dt_bias"])
        h = jnp.exp(dt[:, None] * -jnp.exp(p["log_a"])) * h + (dt * u)[:, None] * b
        return (h @ c + p["skip"] * u) * nn.silu(gate) @ p["out"], (window, h)

    state = zeros(BATCH, 4, channels), zeros(BATCH, channels, states)
    return Cell(step, weights, random.normal(TIME, BATCH, width), state)


def mamba2(random: Random) -> Cell:
    """Mamba-2's recurrence, in which each head has a matrix state and one rate of decay."""
    heads, channels, states = 4, 64, 64

    def step(a: Array, x: Any, h: Array) -> tuple[Array, Array]:
        u, dt, b, c = x
        h = jnp.exp(dt * a)[:, None, None] * h + jnp.einsum("h,hp,n->hpn", dt, u, b)
        return jnp.einsum("hpn,n->hp", h, c), h

    a = -random.uniform(1, 16, heads)
    x = (
        random.normal(TIME, BATCH, heads, channels),
        random.uniform(0.001, 0.1, TIME, BATCH, heads),
        random.normal(TIME, BATCH, states),
        random.normal(TIME, BATCH, states),
    )
    return Cell(step, a, x, zeros(BATCH, heads, channels, states), differentiates_x=True)


def lru(random: Random) -> Cell:
    """The linear recurrent unit, whose state is complex."""
    width, states = 64, 128
    weights = {
        "log_decay": random.normal(states) - 3,
        "log_phase": random.normal(states) - 1,
        "b_real": random.matrix(width, states),
        "b_imag": random.matrix(width, states),
        "c_real": random.matrix(states, width),
        "c_imag": random.matrix(states, width),
    }

    def step(p: Weights, x: Array, h: Array) -> tuple[Array, Array]:
        pole = jnp.exp(-jnp.exp(p["log_decay"]) + 1j * jnp.exp(p["log_phase"]))
        h = pole * h + jnp.sqrt(1 - jnp.abs(pole) ** 2) * (x @ (p["b_real"] + 1j * p["b_imag"]))
        return (h @ (p["c_real"] + 1j * p["c_imag"])).real, h

    x = random.normal(2 * TIME, BATCH, width)
    return Cell(step, weights, x, jnp.zeros((BATCH, states), jnp.complex64))
