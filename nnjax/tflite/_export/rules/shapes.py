"""Primitives that move elements by a fixed pattern."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax.tflite._export.builtin import (
    STORABLE,
    Ints,
    Rule,
    Site,
    Unsupported,
    builtin,
    is_constant,
    typed,
)


def _reshaped(x: Array, shape: Ints) -> Array:
    if x.shape == tuple(shape):
        return x
    return builtin("RESHAPE", typed(shape, x.dtype), x, list(shape), takes=STORABLE)


def _reshape(site: Site, x: Array, *, dimensions: Ints | None, **_: Any) -> Array:
    return _reshaped(x if dimensions is None else x.transpose(dimensions), site.result.shape)


def _transpose(site: Site, x: Array, *, permutation: Ints) -> Array:
    moved = [axis for axis in permutation if x.shape[axis] > 1]
    if moved == sorted(moved):
        return _reshaped(x, site.result.shape)
    return builtin("TRANSPOSE", site.result, x, list(permutation))


def _broadcast(site: Site, x: Array, *, shape: Ints, broadcast_dimensions: Ints, **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions).tolist())
    x = _reshaped(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    if x.shape == site.result.shape:
        return x
    return builtin("BROADCAST_TO", site.result, x, list(shape))


def _concatenate(site: Site, *parts: Any, dimension: int) -> Array:
    parts = tuple(part for part in parts if part.size)
    if len(parts) == 1:
        return parts[0]
    return builtin("CONCATENATION", site.result, *parts, axis=dimension)


def _split(site: Site, x: Array, *, sizes: Ints, axis: int) -> list[Array]:
    axis, ends = int(axis), np.cumsum(sizes).tolist()
    if not all(sizes) or x.dtype != np.float32:
        return [lax.slice_in_dim(x, e - n, e, 1, axis) for e, n in zip(ends, sizes, strict=True)]
    parts = [typed((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in sizes]
    return builtin("SPLIT_V", parts, x, list(sizes), axis, num_splits=len(sizes))


def _slice(
    site: Site, x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Ints | None
) -> Array:
    if x.shape == site.result.shape:
        return x
    if strides is None or set(strides) == {1}:
        return builtin("SLICE", site.result, x, list(start_indices), list(site.result.shape))
    bounds = map(list, (start_indices, limit_indices, strides))
    return builtin("STRIDED_SLICE", site.result, x, *bounds)


def _reverse(site: Site, x: Array, *, dimensions: Ints) -> Array:
    for axis in dimensions:
        x = builtin("REVERSE_V2", site.result, x, [axis]) if x.shape[axis] > 1 else x
    return x


def _pad(site: Site, x: Any, value: Any, *, padding_config: Sequence[Ints]) -> Array:
    """A negative width cuts."""
    config = np.array(padding_config, np.int32).reshape(-1, 3)
    if config[:, 2].any():
        raise Unsupported("between elements")
    if not x.size:
        return jnp.broadcast_to(value, site.result.shape)
    added, cut = config[:, :2].clip(0), (-config[:, :2]).clip(0)
    if added.any():
        padded = typed((added.sum(1) + x.shape).tolist(), x.dtype)
        zero = is_constant(value) and not value
        x = builtin("PAD", padded, x, added) if zero else builtin("PADV2", padded, x, added, value)
    return lax.slice(x, cut[:, 0].tolist(), (x.shape - cut[:, 1]).tolist())


def _tile(site: Site, x: Array, *, reps: Ints) -> Array:
    return builtin("TILE", site.result, x, list(reps))


def _stack(_: Site, *parts: Any, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(_: Site, x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("stop_gradient", "copy", "name", "sharding_constraint", "reshard"), lambda _, x, **__: x
    ),
    **dict.fromkeys(("optimization_barrier", "device_put"), lambda _, *values, **__: values),
    "reshape": _reshape,
    "squeeze": lambda site, x, **_: _reshaped(x, site.result.shape),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "split": _split,
    "slice": _slice,
    "rev": _reverse,
    "pad": _pad,
    "tile": _tile,
    "stack": _stack,
    "unstack": _unstack,
}
