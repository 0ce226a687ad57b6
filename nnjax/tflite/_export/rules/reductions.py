"""Rules for the primitives that work along axes: reductions, sorting and pooling."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
from nnjax._jaxpr.rewrites import cumulative
from nnjax.tflite._export.builtin import NUMBERS, Ints, Rule, Site, Unsupported, builtin, typed
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format.schema import schema


def _reduce(kind: str, takes: tuple[str, ...], site: Site, x: Array, *, axes: Ints) -> Array:
    if x.size == site.result.size:
        return x.reshape(site.result.shape)
    if x.dtype == bool and kind in ("REDUCE_MAX", "REDUCE_MIN"):
        return (x.any if kind == "REDUCE_MAX" else x.all)(axes)
    return builtin(kind, site.result, x, list(axes), takes=takes)


def _arg_extreme(kind: str, site: Site, x: Array, *, axes: Ints) -> Array:
    indices, code = typed(site.result.shape, np.int32), schema().TensorType.INT32
    takes = "float32", "int32", "bool"
    found = builtin(kind, indices, x, list(axes), takes=takes, output_type=code)
    return found.astype(site.result.dtype)


def top_k(x: Array, k: int) -> list[Array]:
    results = [typed((*x.shape[:-1], k), dtype) for dtype in (x.dtype, np.int32)]
    return builtin("TOPK_V2", results, x, k, takes=NUMBERS)


def _top_k(_: Site, x: Array, *, k: int, axis: int = -1) -> list[Array]:
    return [result.swapaxes(axis, -1) for result in top_k(x.swapaxes(axis, -1), k)]


def _sort(_: Site, key: Array, *others: AnyArray, dimension: int, num_keys: int) -> list[Array]:
    """Sorts by a TOPK_V2 of all the keys, negated so that the order is ascending.

    TOPK_V2 keeps equal values in their original order, so the sort is stable.
    """
    if num_keys > 1:
        raise Unsupported("by several keys")

    def opposite(x: Array) -> Array:
        """Reverses the order of values. For integers, `-1 - x` cannot overflow as `-x` can."""
        return -x if x.dtype.kind == "f" else -1 - x

    wide = key.astype(np.int32) if key.dtype.itemsize < 4 and key.dtype.kind != "f" else key
    values, order = top_k(opposite(wide.swapaxes(dimension, -1)), key.shape[dimension])
    values, order = (a.swapaxes(dimension, -1) for a in (values, order))
    moved = (jnp.take_along_axis(x, order, dimension, mode="clip") for x in others)
    return [opposite(values).astype(key.dtype), *moved]


def _cumsum(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    return builtin("CUMSUM", site.result, x, axis, takes=NUMBERS, reverse=reverse)


def _cummax(_: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    if not is_open(x.shape[axis]):
        return cumulative(lax.max, x, axis=axis, reverse=reverse)
    rows = x.swapaxes(axis, 0)
    _last, rows = lax.scan(lambda a, b: (lax.max(a, b),) * 2, rows.min(0), rows, reverse=reverse)
    return rows.swapaxes(axis, 0)


def _pool(
    combine: Callable[[Array, Array], Array],
    neutral: float,
    site: Site,
    x: Array,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Sequence[tuple[int, int]],
    base_dilation: Ints,
    window_dilation: Ints,
) -> Array:
    """Pools by combining strided slices, one axis at a time, which suits any layout and padding."""
    if x.dtype != np.float32:
        raise Unsupported(f"on {x.dtype}")
    config = [(*widths, gap - 1) for widths, gap in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, np.float32(neutral), config)
    windows = zip(window_dimensions, window_strides, window_dilation, strict=True)
    for axis, (size, stride, gap) in enumerate(windows):
        span = (site.result.shape[axis] - 1) * stride + 1
        parts = (lax.slice_in_dim(x, i * gap, i * gap + span, stride, axis) for i in range(size))
        x = functools.reduce(combine, parts)
    return x


RULES: dict[str, Rule] = {
    "reduce_sum": functools.partial(_reduce, "SUM", NUMBERS),
    "reduce_prod": functools.partial(_reduce, "REDUCE_PROD", NUMBERS),
    "reduce_max": functools.partial(_reduce, "REDUCE_MAX", NUMBERS),
    "reduce_min": functools.partial(_reduce, "REDUCE_MIN", NUMBERS),
    "reduce_or": functools.partial(_reduce, "REDUCE_ANY", ("bool",)),
    "reduce_and": functools.partial(_reduce, "REDUCE_ALL", ("bool",)),
    "argmax": functools.partial(_arg_extreme, "ARG_MAX"),
    "argmin": functools.partial(_arg_extreme, "ARG_MIN"),
    "top_k": _top_k,
    "sort": _sort,
    "cumsum": _cumsum,
    "cummax": _cummax,
    "reduce_window_sum": functools.partial(_pool, jnp.add, 0),
    "reduce_window_max": functools.partial(_pool, jnp.maximum, -np.inf),
    "reduce_window_min": functools.partial(_pool, jnp.minimum, np.inf),
}
