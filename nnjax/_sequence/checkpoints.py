"""A loop in chunks, of which reverse mode keeps the first states and recomputes the rest."""

import functools
from typing import Any

import jax
from jax import Array

from nnjax._jaxpr.rewrites import widened
from nnjax._loop.chunks import over_chunks
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.primitive import bind_loop


def with_checkpoints(size: int, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Like `bind_loop`, with a checkpoint every `size` steps."""
    mask, consts, row_consts, carry, xs = operands
    if not isinstance(time := mask.shape[loop.time_axis(mask)], int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    # The chunks' gradients are summed in the dtype of what `chunk` closes over.
    wide = jax.tree.map(widened, (consts, row_consts))

    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def chunk(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, Any]:
        shared, own = jax.tree.map(
            lambda w, a: a if w is a else w.astype(a.dtype), wide, (consts, row_consts)
        )
        results = bind_loop(body, loop, Operands(mask, shared, own, carry, xs))
        return results[: loop.carry], results[loop.carry :]

    carry, ys = over_chunks(chunk, size, loop, mask, carry, xs)
    return [*carry, *ys]
