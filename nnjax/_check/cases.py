"""The cases that `nnjax check` runs.

Compiling takes most of its time, so the cases are few. For the same reason NumPy makes their
arrays: each eager JAX operation would compile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.types import PyTree
from nnjax._cells.gru import GRUParams
from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMParams
from nnjax._sequence.operators import gru, lstm, scan

BATCH = 16
_INPUTS, _UNITS = 32, 64


class Case(NamedTuple):
    name: str
    result: str  # "values" or "gradients"
    function: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]


def steps_on(platform: str) -> int:
    return 256 if platform == "cpu" else 1024


def cases_on(platform: str) -> list[Case]:
    rng, steps = np.random.default_rng(0), steps_on(platform)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return scale * rng.standard_normal(shape, np.float32)

    def codes(*shape: int) -> Any:  # a NumPy array, for fields that are declared as `Array`
        return rng.integers(-127, 128, shape, np.int8)

    # With larger weights the recurrence could be chaotic, and magnify a rounding error.
    def gates(count: int, units: int) -> dict[str, Any]:
        return {
            "input_weights": normal(count * units, _INPUTS, scale=_INPUTS**-0.5),
            "recurrent_weights": normal(count * units, units, scale=units**-0.5),
            "bias": normal(count * units, scale=0.1),
        }

    x = normal(BATCH, steps, _INPUTS)
    lengths = rng.permutation(np.linspace(steps // 2, steps, BATCH).astype(np.int32))
    padded = functools.partial(gru, lengths=lengths, reverse=True)
    int8 = Int8LSTMParams(
        input_weights=codes(4 * _UNITS, _INPUTS),
        recurrent_weights=codes(4 * _UNITS, _UNITS),
        bias=16 * codes(4 * _UNITS).astype(np.int32),
        input_weights_scale=0.0025,
        recurrent_weights_scale=0.0017,
        input_scale=0.014,
        input_zero_point=3,
        output_scale=2**-7,
        cell_scale=2**-11,
    )
    cases = [
        *_values_and_gradients(f"LSTM, {_UNITS} units", lstm, LSTMParams(**gates(4, _UNITS)), x),
        *_values_and_gradients(
            "GRU, padded and reversed", padded, GRUParams(**gates(3, _UNITS)), x
        ),
        *_values_and_gradients(
            "Own cell, no matrix", _own, normal(3, 256, scale=0.5), normal(BATCH, steps, 256)
        ),
        Case("LSTM, int8", "values", lstm, (int8, codes(*x.shape))),
    ]
    if platform != "cpu":  # on a GPU, a layer of this size takes a cluster of blocks
        cases += _values_and_gradients("LSTM, 256 units", lstm, LSTMParams(**gates(4, 256)), x)
    return cases


def _values_and_gradients(
    name: str, f: Callable[..., PyTree], weights: PyTree, x: np.ndarray
) -> list[Case]:
    def loss(weights: PyTree, x: Array) -> Array:
        return jnp.stack([jnp.square(a).sum() for a in jax.tree.leaves(f(weights, x))]).sum()

    return [
        Case(name, "values", f, (weights, x)),
        Case(name, "gradients", jax.grad(loss, (0, 1)), (weights, x)),
    ]


def _own(weights: Array, x: Array) -> tuple[Array, Array]:
    """Runs a user-defined gated cell that is element-wise, and so has no matrix product."""
    w, r, b = weights

    def cell(x: Array, h: Array) -> tuple[Array, Array]:
        gate = jax.nn.sigmoid(w * x + r * h + b)
        h = gate * h + (1 - gate) * jnp.tanh(x)
        return h, h

    return scan(cell, x, jnp.zeros_like(x[:, 0]))
