"""Primitives that rearrange arrays, or work along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.rewrites.arithmetic import widened


def cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Each round looks twice as far back. Unlike `lax.associative_scan`, it needs no strides."""
    total, distance = widened(jnp.flip(x, axis) if reverse else x), 1
    while distance < x.shape[axis]:
        first, later = jnp.split(total, [distance], axis)
        earlier = lax.slice_in_dim(total, 0, -distance, axis=axis)
        total, distance = jnp.concatenate([first, combine(earlier, later)], axis), 2 * distance
    return (jnp.flip(total, axis) if reverse else total).astype(x.dtype)


def position(
    pick: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: Any
) -> Array:
    """The index of the first extreme value, where NaN counts as the most extreme."""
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


def over_leading_axes(f: Callable[..., Any], rank: int, *operands: Array) -> Any:
    """Applies a function of arrays of this rank to arrays that may have more axes in front."""
    for _ in range(operands[0].ndim - rank):
        f = jax.vmap(f)
    return f(*operands)
