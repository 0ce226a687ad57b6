"""Primitives that rearrange arrays, or work along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._jaxpr.rewrites.arithmetic import widened

_Result = TypeVar("_Result")


def cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Computes a prefix scan, such as `cumsum`, in rounds that each look twice as far back.

    This is the Hillis-Steele scan. Unlike `lax.associative_scan`, it needs no strided slices.
    """
    total, distance = widened(jnp.flip(x, axis) if reverse else x), 1
    while distance < x.shape[axis]:
        first, later = jnp.split(total, [distance], axis)
        earlier = lax.slice_in_dim(total, 0, -distance, axis=axis)
        total = jnp.concatenate([first, combine(earlier, later)], axis)
        distance *= 2
    return (jnp.flip(total, axis) if reverse else total).astype(x.dtype)


def position(
    pick: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: DTypeLike
) -> Array:
    """Computes `argmax` or `argmin`: the index of the first extreme value, or of the first NaN."""
    (axis,) = axes
    chosen = (x == pick(x, axis, keepdims=True)) | (x != x)
    indices = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(chosen, indices, x.shape[axis]).min(axis)


def tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    spread = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return spread.reshape([*map(math.prod, pairs)])


def stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def over_leading_axes(f: Callable[..., _Result], rank: int, *operands: Array) -> _Result:
    """Applies `f`, which takes arrays of this `rank`, with a `vmap` for each extra leading axis."""
    for _ in range(operands[0].ndim - rank):
        f = jax.vmap(f)
    return f(*operands)
