"""A loop as a `lax.scan` over chunks of its steps, which JAX can differentiate and transpose."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._loop.loop import Loop


def even_size(most: int, steps: int) -> int:
    """A size of chunk near `most` that divides the steps, if there is one.

    A last chunk that is not full costs a padded copy of all the xs and ys.
    """
    return next((size for size in range(most, most // 8, -1) if steps % size == 0), most)


def over_chunks(
    f: Callable[[Loop, Array, Any, Any], tuple[Any, Any]],
    size: int,
    loop: Loop,
    mask: Array,
    carry: Any,
    xs: Any,
) -> tuple[Any, Any]:
    """Gives `f(loop, mask, carry, xs) -> (carry, ys)` `size` steps at a time. All are pytrees."""
    axis = loop.time_axis(mask)
    time = mask.shape[axis]
    size = max(1, min(size, time))
    chunks = -(-time // size)
    padding = chunks * size - time
    inner = dataclasses.replace(
        loop, time_major=True, is_chunk=True, masked=loop.masked or padding > 0
    )

    def cut(a: Array) -> Array:
        a = jnp.moveaxis(a, axis, 0)
        if padding:
            a = jnp.concatenate([a, jnp.zeros_like(a[:padding])])
        return a.reshape(chunks, size, *a.shape[1:])

    def join(y: Array) -> Array:
        return jnp.moveaxis(y.reshape(chunks * size, *y.shape[2:])[:time], 0, axis)

    def advance(carry: Any, chunk: tuple[Array, Any]) -> tuple[Any, Any]:
        return f(inner, chunk[0], carry, chunk[1])

    carry, ys = lax.scan(advance, carry, jax.tree.map(cut, (mask, xs)), reverse=loop.reverse)
    return carry, jax.tree.map(join, ys)
