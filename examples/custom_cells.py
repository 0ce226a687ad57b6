"""Three recurrent cells in plain array code, for use with `nnjax.scan`.

Each is `cell(weights, x, state) -> (y, state)`, for one sequence at one step. There is no batch
axis and no time axis, since `nnjax.scan` adds both. `own_cell.py` trains them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid

Weights = dict[str, Array]


def lstm(p: Weights, x: Array, state: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """The usual LSTM. Adding 1 to the forget gate makes it start out by remembering."""
    h, c = state
    i, f, g, o = jnp.split(p["W"] @ x + p["R"] @ h + p["b"], 4)
    c = sigmoid(f + 1) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return h, (h, c)


def slstm(p: Weights, x: Array, state: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """xLSTM's scalar cell: an exponential input gate, a normalizer n and a stabilizer m."""
    h, c, n, m = state
    i, f, z, o = jnp.split(p["W"] @ x + p["R"] @ h + p["b"], 4)
    top = jnp.maximum(log_sigmoid(f) + m, i)
    i, f = jnp.exp(i - top), jnp.exp(log_sigmoid(f) + m - top)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return h, (h, c, n, top)


def min_gru(p: Weights, x: Array, state: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """A GRU whose gate and candidate see only the input."""
    z, candidate = jnp.split(p["W"] @ x + p["b"], 2)
    h = (1 - sigmoid(z)) * state[0] + sigmoid(z) * candidate
    return h, (h,)


class Cell(NamedTuple):
    """A cell's function, with what is needed to make its weights and its state."""

    step: Callable[..., Any]
    gates: int  # the weights have `gates * units` rows
    states: int  # vectors in the state
    recurrent: bool = True  # whether it has the recurrent matrix R


CELLS = {"LSTM": Cell(lstm, 4, 2), "sLSTM": Cell(slstm, 4, 4), "minGRU": Cell(min_gru, 2, 1, False)}


def init_weights(key: Array, cell: Cell, inputs: int, units: int) -> Weights:
    draw, rows = jax.nn.initializers.lecun_normal(in_axis=1, out_axis=0), cell.gates * units
    input_key, recurrent_key = jax.random.split(key)
    weights = {"W": draw(input_key, (rows, inputs)), "b": jnp.zeros(rows)}
    return weights | ({"R": draw(recurrent_key, (rows, units))} if cell.recurrent else {})
