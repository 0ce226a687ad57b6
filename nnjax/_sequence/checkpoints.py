"""A loop in chunks, of which reverse mode keeps the first states and recomputes the rest."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.rewrites import widened
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.primitive import bind_loop


def scan_in_chunks(size: int, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Like `bind_loop`, with `size` steps in each chunk."""
    mask, consts, row_consts, carry, xs = operands
    axis = loop.time_axis(mask)
    time = mask.shape[axis]
    if not isinstance(time, int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    size = max(1, min(size, time))
    chunks = -(-time // size)
    padding = chunks * size - time
    loop = dataclasses.replace(loop, time_major=True, masked=loop.masked or padding > 0)

    def cut(a: Array) -> Array:
        a = jnp.moveaxis(a, axis, 0)
        if padding:
            a = jnp.concatenate([a, jnp.zeros_like(a[:padding])])
        return a.reshape(chunks, size, *a.shape[1:])

    def join(y: Array) -> Array:
        return jnp.moveaxis(y.reshape(chunks * size, *y.shape[2:])[:time], 0, axis)

    # The chunks' gradients are summed in the dtype of what `advance` closes over.
    wide = jax.tree.map(widened, (consts, row_consts))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: Any, chunk: tuple[Array, Any]) -> tuple[Any, Any]:
        shared, own = jax.tree.map(
            lambda w, a: a if w is a else w.astype(a.dtype), wide, (consts, row_consts)
        )
        results = bind_loop(body, loop, Operands(chunk[0], shared, own, carry, chunk[1]))
        return results[: loop.carry], results[loop.carry :]

    carry, ys = lax.scan(advance, carry, jax.tree.map(cut, (mask, xs)), reverse=loop.reverse)
    return [*carry, *map(join, ys)]
