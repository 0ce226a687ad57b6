"""Sliding windows as a primitive, and pooling in terms of it.

To the kernel, the windows of an array are only another view of it, in which elements repeat. A tap
is one position inside a window.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from nnjax._jaxpr.primitives import defined_by

Ints = Sequence[int]
Padding = Sequence[tuple[int, int]]


def _gathered_windows(x: Array, *, sizes: Ints, strides: Ints, gaps: Ints) -> Array:
    for axis, (size, stride, gap) in enumerate(zip(sizes, strides, gaps, strict=True)):
        starts = np.arange(0, x.shape[axis] - (size - 1) * gap, stride)
        indices = (starts[:, None] + gap * np.arange(size)[None]).astype(np.int32)
        x = jnp.moveaxis(jnp.take(x, indices, axis, mode="clip"), axis + 1, -1)
    return x


windows_p = defined_by("sliding_windows", _gathered_windows)


def windows(x: Array, sizes: Ints, strides: Ints, gaps: Ints) -> Array:
    """Returns the sliding windows of x, with twice its rank.

    `result[*i, *j]` is `x[i * strides + j * gaps]`, for each window i that lies wholly inside x.
    """
    return windows_p.bind(x, sizes=tuple(sizes), strides=tuple(strides), gaps=tuple(gaps))


def padded(x: Array, value: ArrayLike, padding: Padding, dilation: Ints) -> Array:
    """Returns x with its elements `dilation` apart, and with `value` between and around them."""
    config = [(*widths, gap - 1) for widths, gap in zip(padding, dilation, strict=True)]
    return lax.pad(x, np.array(value, x.dtype), config) if np.any(config) else x


def pool(
    reduce: Callable[..., Array],
    x: Array,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
    base_dilation: Ints,
    window_dilation: Ints,
) -> Array:
    """Pools x with `reduce`, which is `lax.reduce_sum`, `lax.reduce_max` or `lax.reduce_min`."""
    x = padded(x, _neutral(reduce, x.dtype), padding, base_dilation)
    taps = windows(x, window_dimensions, window_strides, window_dilation)
    return reduce(taps, tuple(range(x.ndim, taps.ndim)))


def select_and_gather(
    tangent: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
    base_dilation: Ints,
    window_dilation: Ints,
) -> Array:
    """Computes the JVP of max or min pooling: the tangent of each window's extreme element."""
    geometry = window_dimensions, window_strides, window_dilation
    chosen = _chosen_taps(select_prim, x, padding, base_dilation, *geometry)
    taps = windows(padded(tangent, 0, padding, base_dilation), *geometry)
    return _sum_of_chosen(taps, jnp.expand_dims(chosen, range(x.ndim, taps.ndim)), reverse=False)


def select_and_scatter(
    cotangent: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
) -> Array:
    """Transposes `select_and_gather`: each element sums the cotangents of windows that chose it."""
    ones = [1] * x.ndim
    chosen = _chosen_taps(select_prim, x, padding, ones, window_dimensions, window_strides, ones)
    axes = zip(x.shape, chosen.shape, window_dimensions, window_strides, padding, strict=True)
    margins = [
        (size - 1 - low, length + low - (count - 1) * stride - 1)
        for length, count, size, stride, (low, _) in axes
    ]
    taps, chosen = (
        windows(padded(a, 0, margins, window_strides), window_dimensions, ones, ones)
        for a in (cotangent, chosen)
    )
    return _sum_of_chosen(taps, chosen, reverse=True)


def _neutral(reduce: Callable[..., Array], dtype: np.dtype) -> float:
    """Returns the identity element of a reduction, which is safe to pad with."""
    if reduce is lax.reduce_sum:
        return 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if reduce is lax.reduce_min else np.iinfo(dtype).min
    if dtype.kind == "b":
        return reduce is lax.reduce_min
    return np.inf if reduce is lax.reduce_min else -np.inf


def _tap_numbers(taps: Array) -> np.ndarray:
    """Returns each tap's flat index in its window, in a shape that broadcasts against `taps`."""
    rank = taps.ndim // 2
    sizes = taps.shape[rank:]
    return np.arange(math.prod(sizes), dtype=np.int32).reshape((1,) * rank + sizes)


def _chosen_taps(
    select: Primitive, x: Array, padding: Padding, dilation: Ints, *geometry: Ints
) -> Array:
    """Returns each window's first extreme tap, as a flat index. NaN counts as extreme."""
    reduce = {"ge": lax.reduce_max, "le": lax.reduce_min}[select.name]
    taps = windows(padded(x, _neutral(reduce, x.dtype), padding, dilation), *geometry)
    axes, numbers = tuple(range(x.ndim, taps.ndim)), _tap_numbers(taps)
    is_extreme = (taps == lax.expand_dims(reduce(taps, axes), axes)) | (taps != taps)
    return jnp.where(is_extreme, numbers, np.int32(numbers.size)).min(axes)


def _sum_of_chosen(taps: Array, chosen: Array, *, reverse: bool) -> Array:
    """Sums the taps whose flat index equals `chosen`. With `reverse`, it counts from the end."""
    numbers = _tap_numbers(taps)
    is_chosen = chosen == (numbers.size - 1 - numbers if reverse else numbers)
    return jnp.where(is_chosen, taps, 0).sum(range(taps.ndim // 2, taps.ndim))
