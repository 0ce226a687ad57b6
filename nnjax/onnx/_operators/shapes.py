"""Operators that create tensors, or rearrange their elements in a way that is known statically."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._messages import DTYPES
from nnjax.onnx._operators.values import (
    Known,
    Namespace,
    Tensor,
    Value,
    bounded,
    cast,
    integers,
)


def _constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> np.ndarray:
    """Returns a Constant's number or list. One with only a `value` is a stored tensor instead."""
    forms = {np.float32: (value_float, value_floats), np.int64: (value_int, value_ints)}
    (found,) = (
        np.array(v, dtype) for dtype, given in forms.items() for v in given if v is not None
    )
    return found


def _constant_of_shape(shape: Known, *, xp: Namespace, value: np.ndarray | None = None) -> Tensor:
    element = np.float32(0) if value is None else value.reshape(())
    return xp.broadcast_to(element, bounded(integers(shape)))


def _range(
    start: Known, limit: Known, delta: Known, *, xp: Namespace, stash_type: int = 1
) -> Tensor:
    first, end, step = start.item(), limit.item(), delta.item()
    (count,) = bounded([max(math.ceil((end - first) / step), 0)])
    return cast(first + step * xp.arange(count), start.dtype)


def _eye_like(x: Tensor, *, xp: Namespace, dtype: int | None = None, k: int = 0) -> Tensor:
    return cast(xp.eye(*x.shape, k=k), x.dtype if dtype is None else DTYPES[dtype])


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


def _reshape(x: Tensor, shape: Known, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(integers(shape))
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in sizes])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: Known = None) -> Tensor:
    return x.squeeze(tuple(integers(axes)) if axes is not None and np.size(axes) else None)


def _unsqueeze(x: Tensor, axes: Known, *, xp: Namespace) -> Tensor:
    return xp.expand_dims(x, tuple(integers(axes)))


def _expand(x: Tensor, shape: Known, *, xp: Namespace) -> Tensor:
    return xp.broadcast_to(x, bounded(np.broadcast_shapes(x.shape, tuple(integers(shape)))))


def _tile(x: Tensor, repeats: Known, *, xp: Namespace) -> Tensor:
    bounded([size * count for size, count in zip(x.shape, integers(repeats), strict=True)])
    return xp.tile(x, integers(repeats))


def split(
    x: Tensor,
    split: Known = None,
    *,
    xp: Namespace,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    size = x.shape[axis]
    if split is None:
        ends = [min(size, -(-size // outputs) * i) for i in range(1, outputs + 1)]
    else:
        ends = list(itertools.accumulate(integers(split)))
    if ends[-1] != size or sorted([0, *ends]) != [0, *ends]:
        raise ValueError(f"parts of {integers(split)} do not make up an axis of {size}")
    return tuple(xp.split(x, ends[:-1], axis))


def _pad(
    x: Tensor,
    pads: Known,
    value: Tensor | None = None,
    axes: Known = None,
    *,
    xp: Namespace,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    """Pads `x`, or crops it where an amount is negative."""
    chosen = list(range(x.ndim)) if axes is None else integers(axes)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[chosen] = np.reshape(pads, (2, len(chosen))).T
    bounded([n + a + b for n, (a, b) in zip(x.shape, widths.tolist(), strict=True)])
    if mode == "constant":
        filler = np.zeros((), x.dtype) if value is None or not np.size(value) else value
        amounts = [(before, after, 0) for before, after in widths.tolist()]
        return lax.pad(x, jnp.asarray(filler, x.dtype).reshape(()), amounts)
    cropped, added = np.maximum(-widths, 0).tolist(), np.maximum(widths, 0).tolist()
    x = x[tuple(slice(a, max(n - b, 0)) for n, (a, b) in zip(x.shape, cropped, strict=True))]
    return xp.pad(x, added, mode)


def _trilu(x: Tensor, k: Tensor | None = None, *, xp: Namespace, upper: int = 1) -> Tensor:
    diagonals = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else k
    return xp.where(diagonals >= edge if upper else diagonals <= edge, x, np.zeros((), x.dtype))


def _depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, _, height, width), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(batch, b, b, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, -1, b, b, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * b, width * b)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), b = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // b, b, width // b, b)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, -1, height // b, width // b)


OPERATORS: dict[str, Callable[..., Value]] = {
    "Concat": lambda *parts, xp, axis: xp.concatenate(parts, axis_among(axis, parts[0].ndim)),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": flatten,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda x: np.array(x.size, np.int64),
    "SpaceToDepth": _space_to_depth,
    "Split": split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
