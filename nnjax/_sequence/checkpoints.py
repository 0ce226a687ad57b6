"""A loop in chunks, of which reverse mode keeps the first states and recomputes the rest."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base import checks
from nnjax._loop.loop import Loop
from nnjax._loop.primitive import Traced, scan_traced


def scan_in_chunks(
    traced: Traced, loop: Loop, mask: Array, carry: Any, xs: Any, size: int
) -> tuple[Any, Any]:
    """Like `scan_traced`, with `size` steps in each chunk."""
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

    # The chunks' gradients are summed in the dtype of what the body closes over.
    wide = [
        a.astype(jnp.float32) if checks.is_float(a) and a.itemsize < 4 else a for a in traced.consts
    ]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(carry: Any, chunk: tuple[Array, Any]) -> tuple[Any, Any]:
        narrow = [w.astype(a.dtype) for w, a in zip(wide, traced.consts, strict=True)]
        return scan_traced(traced._replace(consts=narrow), loop, chunk[0], carry, chunk[1])

    carry, ys = lax.scan(body, carry, jax.tree.map(cut, (mask, xs)), reverse=loop.reverse)
    return carry, jax.tree.map(join, ys)
