"""Primitives that write at an array of positions."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr.indexed import COMBINERS, Combine, combiner, window_of
from nnjax.tflite._export.builtin import Rule, Site, is_constant
from nnjax.tflite._export.rules.indexing import check_mode, take, update_slice
from nnjax.tflite._export.sizes import is_open

_FEW = 8  # up to this many writes take a loop, even where a table of positions could serve


def _scatter(
    combine: Combine,
    _: Site,
    x: Any,
    indices: Any,
    updates: Any,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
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
    starts, drops = xp.stack(columns, 1), mode != lax.GatherScatterMode.CLIP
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
    *operands: Any,
    update_jaxpr: Any,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
    combine = combiner(update_jaxpr)
    return _scatter(combine, site, *operands, dimension_numbers=dimension_numbers, mode=mode)


def _at_known_positions(
    combine: Combine, x: Any, starts: np.ndarray, updates: Array, drops: bool
) -> Array:
    """Gathers the updates to their places, as often as the most written element is written."""
    window = updates.shape[1:]
    corners = starts.clip(0, np.subtract(x.shape, window)[None])
    offsets = np.ravel_multi_index(tuple(np.indices(window)), x.shape).ravel()
    places = (np.ravel_multi_index(tuple(corners.T), x.shape)[:, None] + offsets[None]).ravel()
    taken = (corners == starts).all(1) | (not drops)
    pending, result = np.flatnonzero(np.repeat(taken, math.prod(window))), x.ravel()
    while len(pending):
        written, firsts = np.unique(places[pending], return_index=True)
        sources = np.full(x.size, -1, np.int32)
        sources[written], pending = pending[firsts], np.delete(pending, firsts)
        combined = combine(result, take(updates.ravel(), sources.clip(0)))
        result = jnp.where(sources >= 0, combined, result)
    return result.reshape(x.shape)


RULES: dict[str, Rule] = {
    "scatter": _set_or_apply,
    **{name: functools.partial(_scatter, combine) for name, combine in COMBINERS.items()},
}
