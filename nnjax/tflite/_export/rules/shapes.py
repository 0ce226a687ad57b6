"""Rules for the primitives that move elements in a fixed pattern, such as reshape and pad."""

import itertools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
from nnjax.tflite._export.builtin import (
    MAX_RANK,
    STORABLE,
    Ints,
    Rule,
    Site,
    builtin,
    compact,
    is_constant,
    typed,
)
from nnjax.tflite._export.sizes import is_open


def _reshaped(x: AnyArray, shape: Ints) -> AnyArray:
    if x.shape == tuple(shape):
        return x
    if is_constant(x):
        return x.reshape(shape)
    return builtin("RESHAPE", typed(shape, x.dtype), x, list(shape), takes=STORABLE)


def _reshape(site: Site, x: AnyArray, *, dimensions: Ints | None) -> AnyArray:
    return _reshaped(x if dimensions is None else x.transpose(dimensions), site.result.shape)


def _transpose(site: Site, x: AnyArray, *, permutation: Ints) -> AnyArray:
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return _reshaped(x, site.result.shape)
    if x.ndim > MAX_RANK and len(runs := _runs(moved)) <= MAX_RANK:
        before = sorted(runs)
        merged = x.reshape([math.prod(x.shape[axis] for axis in run) for run in before])
        return merged.transpose([*map(before.index, runs)]).reshape(site.result.shape)
    return builtin("TRANSPOSE", site.result, x, list(permutation))


def _runs(axes: list[int]) -> list[list[int]]:
    """Groups the axes of a permutation into runs that stay adjacent, and so can be merged.

    For example, [2, 3, 0, 1] gives [[2, 3], [0, 1]].
    """
    places = {axis: place for place, axis in enumerate(sorted(axes))}
    groups = itertools.groupby(enumerate(axes), lambda item: places[item[1]] - item[0])
    return [[axis for _, axis in group] for _, group in groups]


def _broadcast(site: Site, x: AnyArray, *, shape: Ints, broadcast_dimensions: Ints) -> AnyArray:
    if is_constant(x) and not (value := compact(x)).ndim and x.dtype.itemsize >= 4:
        return builtin("FILL", site.result, list(shape), value)
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions).tolist())
    x = _reshaped(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    if x.shape == site.result.shape:
        return x
    return builtin("BROADCAST_TO", site.result, x, list(shape))


def _iota(site: Site, *, shape: Ints, dimension: int) -> Array:
    """Binds a RANGE. Only an iota with an open size gets here, since any other is a constant."""
    count = shape[dimension]
    steps = builtin("RANGE", typed([count], np.int32), 0, count, 1)
    return lax.broadcast_in_dim(steps.astype(site.result.dtype), shape, [dimension])


def _concatenate(site: Site, *parts: AnyArray, dimension: int) -> AnyArray:
    parts = tuple(part for part in parts if part.size)
    if len(parts) == 1:
        return parts[0]
    return builtin("CONCATENATION", site.result, *parts, axis=dimension)


def _split(site: Site, x: Array, *, sizes: Ints, axis: int) -> list[Array]:
    axis, ends = int(axis), list(itertools.accumulate(sizes))
    if is_open(*sizes) or not all(sizes) or x.dtype != np.float32:
        return [lax.slice_in_dim(x, e - n, e, 1, axis) for e, n in zip(ends, sizes, strict=True)]
    parts = [typed((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in sizes]
    return builtin("SPLIT_V", parts, x, list(sizes), axis, num_splits=len(sizes))


def _slice(
    site: Site, x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Ints | None
) -> Array:
    if x.shape == site.result.shape:
        return x
    if strides is None or set(strides) == {1}:
        ends = zip(site.result.shape, limit_indices, x.shape, strict=True)
        sizes = [-1 if is_open(size) and limit == whole else size for size, limit, whole in ends]
        return builtin("SLICE", site.result, x, list(start_indices), sizes)
    bounds = map(list, (start_indices, limit_indices, strides))
    return builtin("STRIDED_SLICE", site.result, x, *bounds)


def _reverse(site: Site, x: Array, *, dimensions: Ints) -> Array:
    for axis in dimensions:
        x = builtin("REVERSE_V2", site.result, x, [axis]) if x.shape[axis] != 1 else x
    return x


def _pad(site: Site, x: AnyArray, value: AnyArray, *, padding_config: Sequence[Ints]) -> Array:
    """Inserts the interior padding, pads by the positive widths, and slices off negative ones."""
    if not x.size:
        return jnp.broadcast_to(value, site.result.shape)
    for axis, (*_, gap) in enumerate(padding_config):
        x = _spread(x, value, axis, gap) if gap != 0 else x
    added = [[jax.core.max_dim(width, 0) for width in (a, b)] for a, b, _ in padding_config]
    if any(width != 0 for pair in added for width in pair):
        padded = typed([n + sum(pair) for n, pair in zip(x.shape, added, strict=True)], x.dtype)
        widths = (jnp if is_open(*itertools.chain(*added)) else np).array(added, np.int32)
        zero = is_constant(value) and not value
        x = (
            builtin("PAD", padded, x, widths)
            if zero
            else builtin("PADV2", padded, x, widths, value)
        )
    starts = [pair[0] - low for pair, (low, *_) in zip(added, padding_config, strict=True)]
    return lax.slice(x, starts, [*map(operator.add, starts, site.result.shape)])


def _spread(x: AnyArray, value: AnyArray, axis: int, gap: int) -> Array:
    """Puts `gap` copies of a value between the elements along an axis."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows = lax.pad(x.reshape(-1, 1, math.prod(after)), value, [(0, 0, 0), (0, gap, 0), (0, 0, 0)])
    spread = rows.reshape(*before, size * (gap + 1), *after)
    return lax.slice_in_dim(spread, 0, size * (gap + 1) - gap, axis=axis)


def _tile(site: Site, x: Array, *, reps: Ints) -> Array:
    return builtin("TILE", site.result, x, list(reps))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("stop_gradient", "copy", "name", "sharding_constraint", "reshard"), lambda _, x: x
    ),
    "device_put": lambda _, *values: values,
    "reshape": _reshape,
    "squeeze": lambda site, x: _reshaped(x, site.result.shape),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "concatenate": _concatenate,
    "split": _split,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "tile": _tile,
}
