"""Running sums, maxima and the like, from slices and one element-wise operation."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def cumulative(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Each round looks twice as far back. Unlike `lax.associative_scan`, it needs no strides."""
    x, distance = jnp.flip(x, axis) if reverse else x, 1
    while distance < x.shape[axis]:
        first, later = jnp.split(x, [distance], axis)
        earlier = lax.slice_in_dim(x, 0, -distance, axis=axis)
        x, distance = jnp.concatenate([first, combine(earlier, later)], axis), 2 * distance
    return jnp.flip(x, axis) if reverse else x
