"""Primitives as JAX functions of simpler ones, for the kernel and for export.

A function takes the primitive's operands. Its keyword-only arguments are the parameters that it
honours, as `nnjax._jaxpr.parameters` explains.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._jaxpr.products import axis_groups


def widened(x: Array) -> Array:
    """In float32 if it is a narrower float, in which a long sum would stop growing."""
    return x.astype(np.float32) if is_narrow_float(x.dtype) else x


def is_narrow_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def multiply(a: Array, b: Array, *, out_dtype: DTypeLike) -> Array:
    """`lax.mul` with an `out_dtype`. The operands are cast first: 2.5 times 2.5 in int32 is 4."""
    dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    a, b = (lax.convert_element_type(x if dtype.kind == "c" else x.real, dtype) for x in (a, b))
    return lax.bitwise_and(a, b) if dtype.kind == "b" else lax.mul(a, b)


def cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Each round looks twice as far back. Unlike `lax.associative_scan`, it needs no strides."""
    total, distance = widened(jnp.flip(x, axis) if reverse else x), 1
    while distance < x.shape[axis]:
        first, later = jnp.split(total, [distance], axis)
        earlier = lax.slice_in_dim(total, 0, -distance, axis=axis)
        total, distance = jnp.concatenate([first, combine(earlier, later)], axis), 2 * distance
    return (jnp.flip(total, axis) if reverse else total).astype(x.dtype)


def dot_as_sum(dtype: np.dtype, a: Array, b: Array, *, dimension_numbers: Any) -> Array:
    """A `dot_general` with a result of this type, as a sum of element-wise products."""
    wide = np.dtype(np.float32) if is_narrow_float(dtype) else dtype

    def arranged(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
        *_, free = axis_groups(x.ndim, summed, batch)
        return x.transpose([*batch, *free, *summed]).astype(wide), len(free)

    (a, a_free), (b, b_free) = map(arranged, (a, b), *dimension_numbers)
    summed, batch = (len(axes[0]) for axes in dimension_numbers)
    a = jnp.expand_dims(a, range(batch + a_free, batch + a_free + b_free))
    b = jnp.expand_dims(b, range(batch, batch + a_free))
    return (a * b).sum(range(a.ndim - summed, a.ndim), wide).astype(dtype)


def _integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return lax.div(jnp.ones_like(x), _integer_pow(x, y=-y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = _integer_pow(x * x, y=y // 2)
    return x * even if y % 2 else even


def _position(
    pick: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: Any
) -> Array:
    """The index of the first extreme value, where NaN counts as the most extreme."""
    (axis,) = axes
    chosen = (x == pick(x, axis, keepdims=True)) | (x != x)
    indices = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(chosen, indices, x.shape[axis]).min(axis)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    spread = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return spread.reshape([*map(math.prod, pairs)])


def _stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


# These hold for floats and for integers, and each element of the result depends on one position.
ELEMENT_WISE: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": _integer_pow,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
}
# These rearrange arrays, or work along an axis.
ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_position, jnp.max),
    "argmin": functools.partial(_position, jnp.min),
    "cummax": functools.partial(cumulative, lax.max),
    "cummin": functools.partial(cumulative, lax.min),
    "cumprod": functools.partial(cumulative, lax.mul),
    "cumsum": functools.partial(cumulative, lax.add),
    "optimization_barrier": lambda *operands: operands,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}
