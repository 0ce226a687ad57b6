"""Operators that read and write by index: slices, gathers and scatters.

A known index that is out of range is an error. A traced one cannot raise, so a float result is NaN
instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._graph import failures
from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._operators.values import (
    Bound,
    Counted,
    Known,
    Namespace,
    NotKnown,
    Tensor,
    Value,
    along,
    bounded,
    cast,
    integer,
    integers,
    is_known,
    namespace,
)

Reduction = Literal["none", "add", "mul", "max", "min"]

_METHODS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}
_OUT_OF_RANGE = "an index is out of range"
_NO_END = 2**31 - 1, 2**63 - 1  # to ONNX Runtime, these ends mean "to the end" in either direction


def _slice(
    x: Tensor, starts: Bound, ends: Bound, axes: Known = None, steps: Known = None
) -> Tensor:
    firsts, lasts = np.broadcast_arrays(*map(_at_each_step, (starts, ends)))
    chosen = range(firsts.shape[1]) if axes is None else integers(axes)
    strides = [1] * len(chosen) if steps is None else integers(steps)
    for axis, first, last, stride in zip(chosen, firsts.T, lasts.T, strides, strict=True):
        axis = axis_among(axis, x.ndim)
        lowest, count = _span(x.shape[axis], first, last, stride)
        x = _sliced(x, axis, lowest, count, stride, starts if isinstance(starts, Counted) else ends)
    return x


def _at_each_step(bound: Bound) -> np.ndarray:
    """Returns a slice's starts or ends as `[steps, axes]`. A known bound has a single row."""
    table = bound.table() if isinstance(bound, Counted) else np.asarray(bound)[None]
    return table.reshape(len(table), -1).astype(np.int64)


def _span(size: int, start: np.ndarray, end: np.ndarray, stride: int) -> tuple[np.ndarray, int]:
    """Returns a slice's lowest index at each step of a loop, and its length, which is fixed."""
    if not stride:
        raise ValueError("its step is zero")
    if stride < 0:
        end = np.where(np.isin(end, _NO_END), -size - 1, end)
    start, end = (np.where(index < 0, index + size, index) for index in (start, end))
    highest = size if stride > 0 else size - 1
    start, end = np.clip(start, 0, highest), np.clip(end, -(stride < 0), highest)
    counts = np.maximum(-((start - end) // stride), 0)
    if np.ptp(counts):
        raise NotKnown("its size changes from one step of the loop to the next")
    count = int(counts[0])
    return start + (count - 1) * min(stride, 0) if count else np.zeros_like(start), count


def _sliced(
    x: Tensor, axis: int, lowest: np.ndarray, count: int, stride: int, counted: Counted
) -> Tensor:
    """Takes `count` elements along `axis`, in reverse order if `stride` is negative.

    `lowest` has the lowest index at each step of a loop. If it varies, `counted` gives the step.
    """
    gap = abs(stride) if count > 1 else 1
    start, reach = int(lowest[0]), max((count - 1) * gap + 1, 0)
    if np.ptp(lowest):
        x, start = lax.dynamic_slice_in_dim(x, jnp.array(lowest)[counted.step], reach, axis), 0
    if is_known(x):
        x = x.take(np.arange(start, start + reach, gap), axis)
    else:
        x = lax.slice_in_dim(x, start, start + reach, gap, axis)
    return namespace(x).flip(x, axis) if stride < 0 and count > 1 else x


def _in_range(indices: Tensor, sizes: int | np.ndarray) -> tuple[Tensor, Tensor | None]:
    """Returns the indices with negative ones counted from the end, and a mask of the valid ones.

    Traced indices are clipped into range. Known ones raise if any is invalid, so their mask is
    None.
    """
    valid = (indices >= -sizes) & (indices < sizes)
    if not is_known(indices):
        return jnp.clip(jnp.where(indices < 0, indices + sizes, indices), 0, sizes - 1), valid
    if not valid.all():
        raise ValueError(f"the index {indices[~valid][0]} is out of range")
    return np.where(indices < 0, indices + sizes, indices), None


def _checked(valid: ArrayLike | None, result: Array) -> Array:
    return result if valid is None else failures.only_if(valid, result, _OUT_OF_RANGE)


def gather(x: Tensor, indices: Tensor, *, xp: Namespace, axis: int = 0) -> Tensor:
    axis = axis_among(axis, x.ndim)
    bounded([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    indices, valid = _in_range(indices, x.shape[axis])
    if xp is np:
        return np.take(x, indices, axis)
    if not x.shape[
        axis
    ]:  # an empty axis, as in the body of a zero-step loop, which is still traced
        x = jnp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    if not indices.ndim and not is_known(indices):
        return _checked(valid, lax.dynamic_index_in_dim(x, indices, axis, keepdims=False))
    if is_known(indices) and indices.size and (np.diff(indices.ravel()) == 1).all():
        rows = lax.slice_in_dim(x, int(indices.flat[0]), int(indices.flat[-1]) + 1, axis=axis)
        return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    valid = None if valid is None else jnp.expand_dims(valid, range(axis))
    return _checked(valid, jnp.take(x, indices, axis, mode="clip"))


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Array:
    axis = axis_among(axis, x.ndim)
    indices, valid = _in_range(indices, x.shape[axis])
    sizes = [*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]]
    x = lax.slice(x, [0] * x.ndim, sizes)
    return _checked(valid, jnp.take_along_axis(x, indices, axis, mode="clip"))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Array:
    sizes = x.shape[batch_dims:][: indices.shape[-1]]
    indices, valid = _in_range(indices, np.array(sizes, indices.dtype))

    def read(x: Tensor, indices: Tensor) -> Array:
        return jnp.asarray(x).at[jnp.unstack(jnp.asarray(indices), axis=-1)].get(mode="clip")

    for _ in range(batch_dims):
        read = jax.vmap(read)
    return _checked(None if valid is None else valid.all(-1), read(x, indices))


def _written(
    x: Tensor, index: tuple[Tensor, ...], updates: Tensor, how: Reduction, valid: Tensor | None
) -> Array:
    result = getattr(jnp.asarray(x).at[index], _METHODS[how])(updates, mode="clip")
    return _checked(None if valid is None else valid.all(), result)


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    index = [along(i, x.ndim, np.arange(n)) for i, n in enumerate(indices.shape)]
    index[axis], valid = _in_range(indices, x.shape[axis])
    return _written(x, tuple(index), updates, reduction, valid)


def _scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Array:
    """Scatters `updates` into `x`, as a slice update where the indices allow it.

    PyTorch exports `x[a:b, c::2] = y` as a ScatterND that lists every index.
    """
    depth = indices.shape[-1]
    indices, valid = _in_range(indices, np.array(x.shape[:depth], indices.dtype))
    rows = indices.reshape(-1, depth)
    if reduction == "none" and is_known(rows) and (spans := _as_spans(rows)):
        block = updates.reshape(*map(len, spans), *x.shape[depth:])
        return _with_block(jnp.asarray(x), jnp.asarray(block), spans)
    if reduction == "none" and len(rows) == 1:
        starts = [*rows[0], *np.zeros(x.ndim - depth, rows.dtype)]
        block = updates.reshape(*[1] * depth, *x.shape[depth:])
        result = lax.dynamic_update_slice(x, block, starts)
        return _checked(None if valid is None else valid.all(), result)
    index = tuple(indices[..., i] for i in range(depth))
    return _written(x, index, updates, reduction, valid)


def _as_spans(rows: np.ndarray) -> list[range] | None:
    """Returns a range for each axis, if `rows` is their Cartesian product in order, or None.

    For example, `[[0, 1], [0, 3], [1, 1], [1, 3]]` gives `[range(0, 2), range(1, 4, 2)]`.
    """
    axes = [np.unique(column).tolist() for column in rows.T]
    if not rows.size or math.prod(map(len, axes)) != len(rows):
        return None
    spans = [range(a[0], a[-1] + 1, a[1] - a[0] if len(a) > 1 else 1) for a in axes]
    if any(list(span) != values for span, values in zip(spans, axes, strict=True)):
        return None
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(rows.shape)
    return spans if np.array_equal(grid, rows) else None


def _with_block(x: Array, block: Array, spans: Sequence[range]) -> Array:
    """Writes `block` into `x` at `spans`, which are ranges along the leading axes."""
    lowest = [span[0] for span in spans] + [0] * (x.ndim - len(spans))
    if all(span.step == 1 for span in spans):
        return lax.dynamic_update_slice(x, block, lowest)
    widths = [(s[0], n - 1 - s[-1], s.step - 1) for s, n in zip(spans, x.shape, strict=False)]
    widths += [(0, 0, 0)] * (x.ndim - len(spans))
    is_new = np.zeros([*x.shape[: len(spans)], *[1] * (x.ndim - len(spans))], bool)
    is_new[np.ix_(*spans)] = True
    return jnp.where(is_new, lax.pad(block, np.zeros((), x.dtype), widths), x)


def _one_hot(indices: Tensor, depth: Known, values: Tensor, *, axis: int = -1) -> Array:
    count, axis = integer(depth), axis_among(axis, indices.ndim + 1)
    bounded([*indices.shape, count])
    indices = jnp.expand_dims(cast(indices, np.int32), axis)
    indices = jnp.where(indices < 0, indices + count, indices)
    return jnp.where(indices == along(axis, indices.ndim, jnp.arange(count)), values[1], values[0])


def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    t = along(time_axis, x.ndim, np.arange(x.shape[time_axis]))
    ends = along(batch_axis, x.ndim, lengths)
    return jnp.take_along_axis(x, jnp.where(t < ends, ends - 1 - t, t), time_axis, mode="clip")


def _non_zero(x: Known) -> np.ndarray:
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


def _compress(x: Tensor, condition: Known, *, xp: Namespace, axis: int | None = None) -> Tensor:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    return gather(x, np.flatnonzero(condition), xp=xp, axis=axis)


OPERATORS: dict[str, Callable[..., Value]] = {
    "Compress": _compress,
    "Gather": gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}
