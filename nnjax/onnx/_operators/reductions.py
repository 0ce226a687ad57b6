"""Operators along an axis: reductions, running sums, softmaxes and top-k."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.reductions import running
from nnjax._graph.operators.shapes import axis_among
from nnjax._top_k import top_k
from nnjax.onnx._operators.shapes import flatten
from nnjax.onnx._operators.values import (
    Known,
    Namespace,
    Tensor,
    Value,
    cast,
    integer,
    integers,
    is_float,
    root,
    wide,
)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        axes: Known = None,
        *,
        xp: Namespace,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = () if axes is None else tuple(integers(axes))
        axis = chosen if chosen or noop_with_empty_axes else None
        return reduce(xp, wide(x), axis=axis, keepdims=bool(keepdims)).astype(x.dtype)

    return operator


def _extreme(name: str, xp: Namespace, x: Tensor, **how: Any) -> Tensor:
    """Computes a "max" or "min". Over no elements, that is the dtype's lowest or highest value."""
    if x.size:
        return getattr(xp, name)(x, **how)
    if is_float(x):
        lowest, highest = -np.inf, np.inf
    elif x.dtype == bool:
        lowest, highest = False, True
    else:
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return np.full(np.sum(np.zeros(x.shape), **how).shape, lowest if name == "max" else highest)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda xp, x, **how: xp.sum(xp.abs(x), **how),
    "ReduceL2": lambda xp, x, **how: root(xp.sum(xp.square(x), **how)),
    "ReduceLogSum": lambda xp, x, **how: xp.log(xp.sum(x, **how)),
    "ReduceLogSumExp": lambda _, x, **how: jax.nn.logsumexp(x, **how),
    "ReduceMax": functools.partial(_extreme, "max"),
    "ReduceMean": lambda xp, x, **how: xp.mean(x, **how),
    "ReduceMin": functools.partial(_extreme, "min"),
    "ReduceProd": lambda xp, x, **how: xp.prod(x, **how),
    "ReduceSum": lambda xp, x, **how: xp.sum(x, **how),
    "ReduceSumSquare": lambda xp, x, **how: xp.sum(xp.square(x), **how),
}


def _position(name: str) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, *, xp: Namespace, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        find = functools.partial(getattr(xp, name), axis=axis, keepdims=bool(keepdims))
        found = x.shape[axis] - 1 - find(xp.flip(x, axis)) if select_last_index else find(x)
        return cast(found, np.int64)

    return operator


def _running(accumulate: Callable[..., Array], identity: int) -> Callable[..., Array]:
    def operator(x: Array, axis: Known, *, exclusive: int = 0, reverse: int = 0) -> Array:
        how = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
        return running(accumulate, identity, x, axis=integer(axis), **how)

    return operator


def _normalizing(f: Callable[..., Array]) -> Callable[..., Array]:
    def operator(x: Tensor, *, opset: int, axis: int | None = None) -> Array:
        """Applies `f` along `axis`. Before opset 13, all axes from `axis` on count as one."""
        if opset >= 13:
            return f(wide(x), axis_among(-1 if axis is None else axis, x.ndim)).astype(x.dtype)
        rows = flatten(wide(x), axis=1 if axis is None else axis)
        return f(rows, 1).reshape(x.shape).astype(x.dtype)

    return operator


def _hardmax(x: Tensor, axis: int) -> Array:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


def _top_k(
    x: Tensor, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    def turned(a: Tensor) -> Tensor:
        """Inverts the ordering if the smallest values are wanted. `-a` could overflow an int."""
        return a if largest else -a if is_float(a) else ~a

    if not integer(k):
        empty = lax.slice_in_dim(x, 0, 0, axis=axis_among(axis, x.ndim))
        return empty, cast(empty, np.int64)
    values, indices = top_k(turned(x), integer(k), axis=axis)
    return turned(values), cast(indices, np.int64)


OPERATORS: dict[str, Callable[..., Value]] = {
    **{kind: _reduction(reduce) for kind, reduce in _REDUCTIONS.items()},
    "ArgMax": _position("argmax"),
    "ArgMin": _position("argmin"),
    "CumProd": _running(lax.cumprod, 1),
    "CumSum": _running(lax.cumsum, 0),
    "Hardmax": _normalizing(_hardmax),
    "LogSoftmax": _normalizing(jax.nn.log_softmax),
    "Softmax": _normalizing(jax.nn.softmax),
    "TopK": _top_k,
}
