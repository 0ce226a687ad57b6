"""Dropout between a stack's layers, and on the h that enters a recurrent product."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base import checks
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import cell_of
from nnjax._sequence.arguments import CheckedInput


def is_active(name: str, rate: Any, key: Any) -> bool:
    """Checks a rate, and that there is a key if anything is to be dropped."""
    if isinstance(rate, jax.Array) and rate.shape == () and not isinstance(rate, jax.core.Tracer):
        rate = rate.item()
    traced = isinstance(rate, jax.core.Tracer)
    if traced:
        checks.shape(name, rate, (), "it is one rate")
    elif not 0 <= checks.number(name, rate) < 1:
        raise ValueError(f"{name} must be in [0, 1), got {rate}.")
    elif rate == 0:
        return False
    if key is None:
        hint = f" To turn {name} off under jit, leave it out or make it static." if traced else ""
        raise ValueError(
            f"{name} is {checks.describe(rate)}, which needs a PRNG key, but key is None.{hint}"
        )
    return True


def dropped(x: Any, rate: float | Array, key: Array) -> Any:
    """Each float leaf gets a mask of its own."""
    leaves = jax.tree.leaves(x)
    if not any(map(checks.is_float, leaves)):
        types = ", ".join(str(a.dtype) for a in leaves)
        raise TypeError(f"dropout needs float layers, but these put out {types}.")
    keys = iter([key] if len(leaves) == 1 else jax.random.split(key, len(leaves)))
    return jax.tree.map(lambda a: _drop(a, rate, next(keys)) if checks.is_float(a) else a, x)


def recurrent_factors(
    cell: Any, name: str, checked: CheckedInput, rate: float | Array, key: Array
) -> Array:
    """One mask for each row, repeated at every step."""
    if not isinstance(cell, RNNParams | GRUParams | LSTMParams):
        raise ValueError(
            f"recurrent_dropout needs float RNN, GRU or LSTM layers, but {name} is "
            f"{checks.describe(cell)}. A cell of your own can read a mask from x or its state."
        )
    width = cell_of(cell).specs(cell, name).output.width
    factors = _drop(jnp.ones((*checked.batch, width), jnp.float32), rate, key)
    factors = jnp.expand_dims(factors, checked.options.time_axis(checked.leading))
    return jnp.broadcast_to(factors, (*checked.leading, width))


def _drop(x: Array, rate: float | Array, key: Array) -> Array:
    keep = jnp.clip(1 - jnp.asarray(rate, jnp.float32), 0, 1)
    kept = jax.random.bernoulli(key, keep, x.shape)
    return jnp.where(kept, x * (1 / jnp.where(keep > 0, keep, 1)).astype(x.dtype), 0)
