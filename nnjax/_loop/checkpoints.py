"""Running a loop as one `row_scan` for each chunk of steps, perhaps under `jax.checkpoint`.

With checkpoints, reverse mode keeps only the carry at the start of each chunk, and recomputes the
chunk's residuals from it during the backward pass.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.extend.core import Jaxpr

from nnjax._base.types import PyTree
from nnjax._jaxpr.rewrites import widened
from nnjax._loop import chunks, stopping
from nnjax._loop.loop import CarryAndYs, Loop, Operands, for_each_member
from nnjax._loop.primitive import bind_loop


def with_checkpoints(size: int, body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Like `bind_loop`, with a checkpoint every `size` steps."""
    if not isinstance(time := loop.counts(operands.mask)[0], int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    chunk = _binding(body, operands, recomputed=True)
    carry, ys = chunks.by_reshaping(chunk, size, loop, operands.mask, operands.carry, operands.xs)
    return [*carry, *ys]


@for_each_member
def bind_chunks(
    body: Jaxpr, loop: Loop, operands: Operands, *, most: int, recomputed: bool
) -> list[Array]:
    """Like `bind_loop`, in chunks of at most `most` steps. `recomputed` checkpoints each chunk."""
    given = operands.mask, operands.carry, operands.xs
    chunk = _binding(body, operands, recomputed)
    carry, ys = chunks.in_either_way(chunk, most, loop, *given, loop.y_types(body))
    return [*carry, *ys]


def _binding(body: Jaxpr, operands: Operands, recomputed: bool) -> chunks.Chunk:
    """Returns the function that runs one chunk as a `row_scan`."""
    # JAX sums the chunks' cotangents in the dtype of the arrays that `run` closes over, so narrow
    # floats are widened out here, and narrowed again inside.
    fixed = operands.consts, operands.row_consts
    wide = jax.tree.map(widened, fixed)

    def run(loop: Loop, mask: Array, carry: list[Array], xs: list[Array]) -> CarryAndYs:
        consts, row_consts = jax.tree.map(
            lambda w, a: a if w is a else w.astype(a.dtype), wide, fixed
        )
        results = bind_loop(body, loop, Operands(mask, consts, row_consts, carry, xs))
        return results[: loop.carry], results[loop.carry :]

    def run_again(loop: Loop, *arguments: PyTree) -> CarryAndYs:
        return _recomputed(unless_ended if loop.stops else run, loop)(*arguments)

    def unless_ended(loop: Loop, mask: Array, carry: list[Array], xs: list[Array]) -> CarryAndYs:
        # Without this inner checkpoint, the `cond` would fill a skipped chunk's residuals with 0.
        chunk = functools.partial(_recomputed(run, loop), mask, carry, xs)
        running = stopping.not_yet_excluded(loop, mask, carry)
        return stopping.unless_ended(chunk, body, loop, running, carry)

    return run_again if recomputed else run


def _recomputed(f: chunks.Chunk, loop: Loop) -> Callable[..., CarryAndYs]:
    policy = jax.checkpoint_policies.save_only_these_names(stopping.RAN) if loop.stops else None
    return jax.checkpoint(functools.partial(f, loop), prevent_cse=False, policy=policy)
