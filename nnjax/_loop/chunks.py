"""A loop as a `lax.scan` over chunks of its steps, which JAX can differentiate and transpose."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.rewrites import widened
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.primitive import bind_loop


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


def in_pieces(size: int, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Like `bind_loop`, for `size` steps at a time."""
    return _chunked(body, loop, operands, size=size, wrap=lambda f: f)


def with_checkpoints(size: int, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Like `in_pieces`. Reverse mode keeps each chunk's first carry, and recomputes the rest."""
    if not isinstance(time := loop.counts(operands.mask)[0], int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    return _chunked(body, loop, operands, size=size, wrap=checkpoint)


@for_each_member
def _chunked(
    body: Any, loop: Loop, operands: Operands, *, size: int, wrap: Callable[..., Any]
) -> list[Array]:
    mask, consts, row_consts, carry, xs = operands
    # The chunks' gradients are summed in the dtype of what `chunk` closes over.
    wide = jax.tree.map(widened, (consts, row_consts))

    def chunk(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, Any]:
        shared, own = jax.tree.map(
            lambda w, a: a if w is a else w.astype(a.dtype), wide, (consts, row_consts)
        )
        results = bind_loop(body, loop, Operands(mask, shared, own, carry, xs))
        return results[: loop.carry], results[loop.carry :]

    carry, ys = over_chunks(wrap(chunk), size, loop, mask, carry, xs)
    return [*carry, *ys]
