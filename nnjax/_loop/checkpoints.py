"""A `row_scan` for each chunk of steps, of which reverse mode may keep only the first carry."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from nnjax._jaxpr.rewrites import widened
from nnjax._loop import chunks, stopping
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.primitive import bind_loop


def with_checkpoints(size: int, body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Like `bind_loop`, with a checkpoint every `size` steps."""
    if not isinstance(time := loop.counts(operands.mask)[0], int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    chunk = _binding(body, operands, recomputed=True)
    carry, ys = chunks.by_reshaping(chunk, size, loop, operands.mask, operands.carry, operands.xs)
    return [*carry, *ys]


@for_each_member
def bind_chunks(
    body: Any, loop: Loop, operands: Operands, *, most: int, recomputed: bool
) -> list[Array]:
    """Like `bind_loop`, for at most `most` steps at a time."""
    given, y_types = (operands.mask, operands.carry, operands.xs), body.outvars[loop.carry :]
    chunk = _binding(body, operands, recomputed)
    carry, ys = chunks.in_either_way(chunk, most, loop, *given, [y.aval for y in y_types])
    return [*carry, *ys]


def _binding(body: Any, operands: Operands, recomputed: bool) -> chunks.Chunk:
    # The chunks' gradients are summed in the dtype of what `run` closes over.
    fixed = operands.consts, operands.row_consts
    wide = jax.tree.map(widened, fixed)

    def run(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, list[Array]]:
        consts, row_consts = jax.tree.map(
            lambda w, a: a if w is a else w.astype(a.dtype), wide, fixed
        )
        results = bind_loop(body, loop, Operands(mask, consts, row_consts, carry, xs))
        return results[: loop.carry], results[loop.carry :]

    def run_again(loop: Loop, *arguments: Any) -> tuple[Any, list[Array]]:
        return _recomputed(unless_ended if loop.stops else run, loop)(*arguments)

    def unless_ended(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, list[Array]]:
        # With this second checkpoint, a chunk that is left out has no records to fill with zeros.
        chunk = functools.partial(_recomputed(run, loop), mask, carry, xs)
        running = stopping.not_yet_excluded(loop, mask, carry)
        return stopping.unless_ended(chunk, body, loop, running, carry)

    return run_again if recomputed else run


def _recomputed(f: chunks.Chunk, loop: Loop) -> Callable[..., Any]:
    policy = jax.checkpoint_policies.save_only_these_names(stopping.RAN) if loop.stops else None
    return jax.checkpoint(functools.partial(f, loop), prevent_cse=False, policy=policy)
