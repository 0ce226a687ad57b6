"""Writes to a few elements of a large array, such as a ring buffer, in a derivative."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr import indexed
from nnjax._jaxpr.equations import Equation, Variable, type_of
from nnjax._jaxpr.interpreter import bind
from nnjax._jaxpr.step import Step
from nnjax._loop.linear.records import elements

_SMALL_SHARE = 8  # a step's writes are small if the array is so many times as large


def small_writes(step: Step, array: Variable) -> list[Equation]:
    """Those that lead from this part of the carry to its next value, if nothing else does."""
    makers = {e.outputs[0]: e for e in step.equations if _is_write(e)}
    value, found = step.results[step.carry.index(array)], list[Equation]()
    while isinstance(value, Variable) and value in makers:
        found.insert(0, makers[value])
        value = makers[value].inputs[0]
    written = sum(elements(type_of(_update(write)).shape) for write in found)
    return found if value is array and _SMALL_SHARE * written <= elements(array.aval.shape) else []


def place(write: Equation) -> list[Any]:
    """The operands that say where it writes."""
    return write.inputs[2:] if write.name == "dynamic_update_slice" else write.inputs[1:2]


def overwritten(write: Equation, before: Array, at: Sequence[Array]) -> Array:
    shape, params = type_of(_update(write)).shape, write.original.params
    if write.name == "dynamic_update_slice":
        return lax.dynamic_slice(before, at, shape, allow_negative_indices=False)
    numbers = params["dimension_numbers"]
    window = indexed.window_of(before.ndim, shape, numbers)
    axes = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(before, at[0], axes, window, mode=params["mode"])


def undone(write: Equation, after: Array, at: Sequence[Array], old: Array) -> Array:
    """Puts back what was `overwritten`."""
    if write.name == "dynamic_update_slice":
        return lax.dynamic_update_slice(after, old, at, allow_negative_indices=False)
    params = write.original.params
    return lax.scatter(after, at[0], old, params["dimension_numbers"], mode=params["mode"])


def bind_without_repeats(equation: Equation, *operands: Any) -> Sequence[Any]:
    """As `bind`, but of a scatter's writes to one place only the last is left.

    If an index may repeat, JAX's derivative makes several passes over the whole array to find
    out which write won. Comparing a few indices with each other is cheaper.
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
    # Each of the others gets an index of its own that is out of range.
    moved = jnp.stack([jnp.where(wins, starts[axis], -1 - order) for axis in axes], 1)
    hints = {"unique_indices": True, "indices_are_sorted": False}
    drop = lax.GatherScatterMode.FILL_OR_DROP
    return bind(equation, x, moved.reshape(indices.shape), updates, mode=drop, **hints)


def _is_write(equation: Equation) -> bool:
    if equation.name in indexed.SCATTERS:
        return equation.original.params["mode"].name in indexed.MODES
    return equation.name == "dynamic_update_slice"


def _update(write: Equation) -> Any:
    return write.inputs[1 if write.name == "dynamic_update_slice" else 2]
