"""Primitives that read or write at computed positions.

LiteRT fails on an index that is out of range, so each is first clamped as JAX clamps it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax.tflite._export.builtin import (
    STORABLE,
    Named,
    Rule,
    Site,
    Unsupported,
    builtin,
    is_constant,
    typed,
)


def take(x: Any, indices: Any, axis: int = 0) -> Array:
    """The indices must be in range."""
    result = typed((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return builtin("GATHER", result, Named("table", x), indices, takes=STORABLE, axis=axis)


def _clamped(start: Any, last: int) -> Array:
    wide = start if start.dtype == np.int64 else start.astype(np.int32)
    return jnp.clip(wide, 0, last).astype(np.int32)


def _gather(
    site: Site,
    x: Any,
    indices: Any,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    """Merges the axes that are indexed into one, for a single GATHER."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    starts = dict(zip(numbers.start_index_map, jnp.unstack(indices, axis=-1), strict=True))
    clamped = {a: _clamped(start, x.shape[a] - slice_sizes[a]) for a, start in starts.items()}
    inside = [clamped[axis] == start.astype(np.int32) for axis, start in starts.items()]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    clamped |= {axis: lax.broadcasted_iota(np.int32, batch, own) for axis, own in pairs}

    indexed = sorted(clamped)
    others = [axis for axis in range(x.ndim) if axis not in clamped]
    sizes, window = ([shape[axis] for axis in indexed] for shape in (x.shape, slice_sizes))
    x = lax.slice(
        x, [0] * x.ndim, [x.shape[a] if a in clamped else slice_sizes[a] for a in range(x.ndim)]
    )
    rows = x.transpose(indexed + others).reshape(-1, *(slice_sizes[axis] for axis in others))
    terms = (clamped[axis] * math.prod(sizes[i + 1 :]) for i, axis in enumerate(indexed))
    offsets = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)[tuple(map(slice, window))]
    first = sum(terms, jnp.zeros(batch, np.int32))
    taken = take(rows, (first.reshape(-1, 1) + offsets.reshape(1, -1)).ravel())
    if mode == lax.GatherScatterMode.FILL_OR_DROP and inside:
        found = functools.reduce(jnp.logical_and, inside).reshape(-1, 1)
        taken = jnp.where(found, taken.reshape(len(found), -1), np.array(fill_value, x.dtype))

    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = [axis for axis in indexed + others if axis not in dropped]
    taken = taken.reshape((*batch, *(slice_sizes[axis] for axis in kept)))
    places = [numbers.offset_dims[sorted(kept).index(axis)] for axis in kept]
    return jnp.moveaxis(taken, range(len(batch), taken.ndim), places)


def _dynamic_slice(_: Site, x: Any, *starts: Any, slice_sizes: Sequence[int]) -> Array:
    """A SLICE from a computed start would make LiteRT allocate its result at each call."""
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        last = x.shape[axis] - size
        if is_constant(start) or not last:
            first = int(start.clip(0, last)) if last else 0
            x = lax.slice_in_dim(x, first, first + size, axis=axis)
        else:
            x = take(x, _clamped(start, last) + np.arange(size, dtype=np.int32), axis)
    return x


def update_slice(x: Any, update: Any, start: Any) -> Array:
    """This operator clamps by itself."""
    return builtin("DYNAMIC_UPDATE_SLICE", typed(x.shape, x.dtype), x, update, start)


def _dynamic_update_slice(_: Site, x: Any, update: Any, *starts: Any) -> Array:
    if x.shape == update.shape or not update.size:
        return update if update.size else x
    return update_slice(x, update, jnp.stack([start.astype(np.int32) for start in starts]))


def _scatter(
    _: Site,
    x: Any,
    indices: Any,
    update: Any,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **__: Any,
) -> Array:
    numbers = dimension_numbers
    if indices.size != indices.shape[-1] or numbers.operand_batching_dims:
        raise Unsupported("at an array of indices")
    sizes = (update.shape[axis] for axis in numbers.update_window_dims)
    shape = [1 if axis in numbers.inserted_window_dims else next(sizes) for axis in range(x.ndim)]
    given = dict(zip(numbers.scatter_dims_to_operand_dims, indices.ravel(), strict=True))
    start = jnp.array([given.get(axis, 0) for axis in range(x.ndim)], np.int32)
    written = update_slice(x, update.reshape(shape), start)
    if mode == lax.GatherScatterMode.CLIP:
        return written
    last = np.subtract(x.shape, shape, dtype=np.int32)
    return jnp.where(((start >= 0) & (start <= last)).all(), written, x)


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": _scatter,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
