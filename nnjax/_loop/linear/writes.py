"""Writes to a few elements of a large carried array, such as a ring buffer.

Storing such an array as a residual at every step would be wasteful. A derivative can store only the
writes, and then replay them forwards or undo them backwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr import indexed
from nnjax._jaxpr.equations import Atom, Equation, Variable, type_of
from nnjax._jaxpr.interpreter import bind
from nnjax._jaxpr.step import Step
from nnjax._loop.linear.records import elements

_SMALL_SHARE = 8  # writes are small if the array has at least this many times their elements


def small_writes(step: Step, array: Variable) -> list[Equation]:
    """Returns the chain of writes that turns `array`, a part of the carry, into its next value.

    The list is empty if anything else changes the array, or if the writes are not small.
    """
    makers = {e.outputs[0]: e for e in step.equations if _is_write(e)}
    value = step.results[step.carry.index(array)]
    found: list[Equation] = []
    while isinstance(value, Variable) and value in makers:
        found.insert(0, makers[value])
        value = makers[value].inputs[0]
    written = sum(elements(type_of(_update(write)).shape) for write in found)
    return found if value is array and _SMALL_SHARE * written <= elements(array.aval.shape) else []


def place(write: Equation) -> list[Atom]:
    """Returns the index operands of a write."""
    return write.inputs[2:] if write.name == "dynamic_update_slice" else write.inputs[1:2]


def overwritten(write: Equation, before: Array, at: Sequence[Array]) -> Array:
    """Returns the elements of `before` that the write replaces, given its indices `at`."""
    shape, params = type_of(_update(write)).shape, write.original.params
    if write.name == "dynamic_update_slice":
        return lax.dynamic_slice(before, at, shape, allow_negative_indices=False)
    numbers = params["dimension_numbers"]
    window = indexed.window_of(before.ndim, shape, numbers)
    axes = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(before, at[0], axes, window, mode=params["mode"])


def undone(write: Equation, after: Array, at: Sequence[Array], old: Array) -> Array:
    """Returns the array as it was before the write, given the `old` elements from `overwritten`."""
    if write.name == "dynamic_update_slice":
        return lax.dynamic_update_slice(after, old, at, allow_negative_indices=False)
    params = write.original.params
    return lax.scatter(after, at[0], old, params["dimension_numbers"], mode=params["mode"])


def bind_without_repeats(equation: Equation, *operands: Any) -> Sequence[Array]:
    """Like `bind`, but a small `scatter` keeps only its last write to each place.

    If an index may repeat, JAX's JVP makes several passes over the whole array to find out which
    write won. Comparing a few indices with each other is cheaper.
    """
    params = equation.original.params
    if equation.name != "scatter" or params["unique_indices"] or not _is_write(equation):
        return bind(equation, *operands)
    (x, indices, updates), numbers = operands, params["dimension_numbers"]
    count, axes = math.prod(indices.shape[:-1]), numbers.scatter_dims_to_operand_dims
    window = indexed.window_of(x.ndim, updates.shape, numbers)
    is_few = isinstance(count, int) and 0 < count**2 <= elements(x.shape) and updates.size != 0
    if not is_few or params["update_jaxpr"] or not axes or any(window[a] != 1 for a in axes):
        return bind(equation, *operands)
    starts, inside, _ = indexed.scattered(x.shape, jnp.asarray(indices), updates, numbers)
    inside |= params["mode"].name == "CLIP"
    order = np.arange(count, dtype=np.int32)
    later = (order[:, None] < order[None]) & inside[None]
    same = jnp.stack([start[:, None] == start[None] for start in starts.values()]).all(0)
    wins = inside & ~(later & same).any(1)
    # Each write that loses gets its own out-of-bounds index, so it is dropped and all are unique.
    moved = jnp.stack([jnp.where(wins, starts[axis], -1 - order) for axis in axes], 1)
    hints = {"unique_indices": True, "indices_are_sorted": False}
    drop = lax.GatherScatterMode.FILL_OR_DROP
    return bind(equation, x, moved.reshape(indices.shape), updates, mode=drop, **hints)


def _is_write(equation: Equation) -> bool:
    if equation.name in indexed.SCATTERS:
        return equation.original.params["mode"].name in indexed.MODES
    return equation.name == "dynamic_update_slice"


def _update(write: Equation) -> Atom:
    return write.inputs[1 if write.name == "dynamic_update_slice" else 2]
