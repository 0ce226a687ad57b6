"""Rules for the scatter primitives, which write at an array of indices."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr

from nnjax._base.types import AnyArray
from nnjax._jaxpr.indexed import COMBINERS, Combine, combiner, window_of
from nnjax.tflite._export.builtin import Rule, Site, is_constant
from nnjax.tflite._export.rules.indexing import check_mode, take, update_slice
from nnjax.tflite._export.sizes import is_open

_FEW = 8  # up to this many updates are written by a loop, even if their indices are constant


def _scatter(
    combine: Combine,
    _: Site,
    x: Array,
    indices: AnyArray,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
    """Writes the updates one at a time in a loop, or by gathers if many have constant indices."""
    check_mode(mode)
    if not updates.size:
        return x
    numbers, batch = dimension_numbers, indices.shape[:-1]
    window = window_of(x.ndim, updates.shape, numbers)
    last_axes = range(len(batch), updates.ndim)
    updates = jnp.moveaxis(updates, numbers.update_window_dims, last_axes).reshape(-1, *window)

    known = is_constant(indices)
    xp: Any = np if known else jnp
    given = {a: indices[..., i] for i, a in enumerate(numbers.scatter_dims_to_operand_dims)}
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    given |= {axis: xp.indices(batch)[own] for axis, own in pairs}
    columns = [given.get(axis, xp.zeros(batch)).astype(np.int32).ravel() for axis in range(x.ndim)]
    starts = xp.stack(columns, 1)
    drops = mode != lax.GatherScatterMode.CLIP  # whether an update that is out of range is skipped
    if known and len(starts) > _FEW and not is_open(*x.shape):
        return _at_known_positions(combine, x, starts, updates, drops)

    def write(x: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        start, update = entry
        old = lax.dynamic_slice(x, list(start), window, allow_negative_indices=False)
        last = jnp.array([n - size for n, size in zip(x.shape, window, strict=True)], np.int32)
        inside = ((start >= 0) & (start <= last)).all() if drops else True
        return update_slice(x, jnp.where(inside, combine(old, update), old), start), None

    return lax.scan(write, x, (starts, updates))[0]


def _set_or_apply(
    site: Site,
    *operands: Array,
    update_jaxpr: Jaxpr | None,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
    combine = combiner(update_jaxpr)
    return _scatter(combine, site, *operands, dimension_numbers=dimension_numbers, mode=mode)


def _at_known_positions(
    combine: Combine, x: Array, starts: np.ndarray, updates: Array, drops: bool
) -> Array:
    """Scatters at constant indices, by letting each element of x gather its update.

    One round applies at most one update to each element. So there are as many rounds as the most
    often written element has updates.
    """
    window = updates.shape[1:]
    corners = starts.clip(0, np.subtract(x.shape, window)[None])
    offsets = np.ravel_multi_index(tuple(np.indices(window)), x.shape).ravel()
    places = (np.ravel_multi_index(tuple(corners.T), x.shape)[:, None] + offsets[None]).ravel()
    taken = (corners == starts).all(1) | (not drops)
    pending = np.flatnonzero(np.repeat(taken, math.prod(window)))
    result = x.ravel()
    while len(pending):
        written, firsts = np.unique(places[pending], return_index=True)
        sources = np.full(x.size, -1, np.int32)
        sources[written] = pending[firsts]
        pending = np.delete(pending, firsts)
        combined = combine(result, take(updates.ravel(), sources.clip(0)))
        result = jnp.where(sources >= 0, combined, result)
    return result.reshape(x.shape)


RULES: dict[str, Rule] = {
    "scatter": _set_or_apply,
    **{name: functools.partial(_scatter, combine) for name, combine in COMBINERS.items()},
}
