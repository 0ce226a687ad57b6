"""What the zoo's cells share: the `Cell` record, random weights and data, and a GRU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import DTypeLike

TIME, BATCH = 64, 8  # unless a cell has its own

Weights = dict[str, Any]


class Cell(NamedTuple):
    """A step, with the data to run it on."""

    step: Callable[..., tuple[Any, Any]]  # (weights, x, state, *context) -> (y, state), for one row
    weights: Any
    x: Any  # [T, B, ...]
    state: Any  # [B, ...]
    context: tuple[Array, ...] = ()  # arrays [B, ...] that differ by row but not by step
    has_gradient: bool = True
    differentiates_x: bool = False  # True where x would come from trained layers before the cell
    reverse: bool = False


class Random:
    """Draws a cell's weights and data."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: DTypeLike = np.float32) -> Array:
        return jnp.asarray(np.asarray(self._rng.normal(size=shape) * scale, dtype))

    def matrix(self, *shape: int) -> Array:
        """Draws `[..., inputs, outputs]`, scaled so that a product keeps its input's variance."""
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return jnp.asarray(self._rng.uniform(low, high, shape).astype(np.float32))

    def flags(self, probability: float, *shape: int) -> Array:
        """Draws floats that are 1 with this probability, and otherwise 0."""
        return (self.uniform(0, 1, *shape) < probability).astype(np.float32)

    def integers(self, high: int, *shape: int) -> Array:
        return jnp.asarray(self._rng.integers(0, high, shape).astype(np.int32))

    def gru_weights(self, inputs: int, units: int) -> Weights:
        return {
            "input": self.matrix(inputs, 3 * units),
            "recurrent": self.matrix(units, 3 * units),
            "bias": zeros(3 * units),
        }


def zeros(*shape: int) -> Array:
    return jnp.zeros(shape, np.float32)


def keys(*shape: int) -> Array:
    return jax.random.split(jax.random.key(1), shape)


def gru(p: Weights, x: Array, h: Array) -> Array:
    x_reset, x_update, x_new = jnp.split(x @ p["input"] + p["bias"], 3)
    h_reset, h_update, h_new = jnp.split(h @ p["recurrent"], 3)
    update = nn.sigmoid(x_update + h_update)
    return update * h + (1 - update) * jnp.tanh(x_new + nn.sigmoid(x_reset + h_reset) * h_new)
