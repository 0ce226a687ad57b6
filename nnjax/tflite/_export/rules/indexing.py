"""Rules for the primitives that read or write at computed indices.

LiteRT fails on an index that is out of range, so each index is first clamped as JAX clamps it.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
from nnjax._jaxpr.indexed import MODES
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
from nnjax.tflite._export.sizes import is_open


def take(x: AnyArray, indices: AnyArray, axis: int = 0) -> Array:
    """Binds a GATHER along an axis. The indices must be in range."""
    result = typed((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return builtin("GATHER", result, Named("table", x), indices, takes=STORABLE, axis=axis)


def check_mode(mode: lax.GatherScatterMode) -> None:
    if mode.name not in MODES:
        raise Unsupported(f"with mode={mode.name}")


def _clamped(start: AnyArray, last: int) -> Array:
    wide = start if start.dtype == np.int64 else start.astype(np.int32)
    return jnp.clip(wide, 0, last).astype(np.int32)


def _gather(
    site: Site,
    x: AnyArray,
    indices: AnyArray,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: complex | None,
) -> Array:
    """Flattens the indexed axes of x into one, so that a single GATHER reads all the slices."""
    check_mode(mode)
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
    strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    terms = (clamped[axis] * stride for axis, stride in zip(indexed, strides, strict=True))
    steps = (lax.broadcasted_iota(np.int32, window, i) for i in range(len(window)))
    offsets = sum(map(operator.mul, steps, strides), jnp.zeros(window, np.int32))
    first = sum(terms, jnp.zeros(batch, np.int32))
    taken = take(rows, (first.reshape(-1, 1) + offsets.reshape(1, -1)).ravel())
    if mode == lax.GatherScatterMode.FILL_OR_DROP and inside:
        found = functools.reduce(jnp.logical_and, inside).reshape(-1, 1)
        taken = jnp.where(found, taken.reshape(found.shape[0], -1), np.array(fill_value, x.dtype))

    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = [axis for axis in indexed + others if axis not in dropped]
    taken = taken.reshape((*batch, *(slice_sizes[axis] for axis in kept)))
    places = [numbers.offset_dims[sorted(kept).index(axis)] for axis in kept]
    return jnp.moveaxis(taken, range(len(batch), taken.ndim), places)


def _dynamic_slice(_: Site, x: AnyArray, *starts: AnyArray, slice_sizes: Sequence[int]) -> AnyArray:
    """Uses a SLICE for each axis whose start is constant, and a GATHER for each other axis.

    A SLICE from a computed start would make LiteRT allocate its result at each invocation.
    """
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        last = x.shape[axis] - size
        if last == 0 or (is_constant(start) and not is_open(last)):
            first = 0 if last == 0 else int(start.clip(0, last))
            x = lax.slice_in_dim(x, first, first + size, axis=axis)
        else:
            x = take(x, _clamped(start, last) + lax.iota(np.int32, size), axis)
    return x


def update_slice(x: AnyArray, update: AnyArray, start: AnyArray) -> Array:
    """Binds a DYNAMIC_UPDATE_SLICE. `start` may be out of range, since the operator clamps it."""
    return builtin("DYNAMIC_UPDATE_SLICE", typed(x.shape, x.dtype), x, update, start)


def _dynamic_update_slice(_: Site, x: AnyArray, update: AnyArray, *starts: AnyArray) -> AnyArray:
    if x.shape == update.shape or not update.size:
        return update if update.size else x
    return update_slice(x, update, jnp.stack([start.astype(np.int32) for start in starts]))


RULES: dict[str, Rule] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
