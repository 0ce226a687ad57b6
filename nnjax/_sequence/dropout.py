"""Dropout between a stack's layers, and on the h that enters a recurrent product."""

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import AnyCell, cell_of
from nnjax._sequence.arguments import CheckedInput


def is_active(name: str, rate: float | Array, key: Array | None) -> bool:
    """Checks a dropout rate, and returns whether it may drop anything. If so, it needs a key."""
    if isinstance(rate, jax.Array) and rate.shape == () and not isinstance(rate, jax.core.Tracer):
        rate = rate.item()
    if isinstance(rate, jax.core.Tracer):
        checks.shape(name, rate, (), "it is one rate")
    elif not 0 <= checks.number(name, rate) < 1:
        raise ValueError(f"{name} must be in [0, 1), got {rate}.")
    elif rate == 0:
        return False
    if key is None:
        traced = isinstance(rate, jax.core.Tracer)
        hint = f" To turn {name} off under jit, leave it out or make it static." if traced else ""
        raise ValueError(
            f"{name} is {checks.describe(rate)}, which needs a PRNG key, but key is None.{hint}"
        )
    return True


def dropped(x: PyTree, rate: float | Array, key: Array) -> PyTree:
    """Applies dropout to each float leaf of x, with an independent mask for each."""
    leaves = jax.tree.leaves(x)
    if not any(map(checks.is_float, leaves)):
        types = ", ".join(str(a.dtype) for a in leaves)
        raise TypeError(f"dropout needs float layers, but these put out {types}.")
    keys = iter([key] if len(leaves) == 1 else jax.random.split(key, len(leaves)))
    return jax.tree.map(lambda a: _drop(a, rate, next(keys)) if checks.is_float(a) else a, x)


def recurrent_factors(
    cell: AnyCell, name: str, checked: CheckedInput, rate: float | Array, key: Array
) -> Array:
    """Returns the dropout factors for h, laid out like x. Each row has one mask for all steps."""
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
