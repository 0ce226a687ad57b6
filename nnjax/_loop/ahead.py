"""Computing parts of a step ahead of its loop, for as many steps at a time as memory allows."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from nnjax._jaxpr.equations import Equation, bytes_in, nested, type_of, variables
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS
from nnjax._kernel.program.support import Support
from nnjax._loop import chunks, stopping
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.outcomes import record_chunks
from nnjax._loop.rows import over_rows, over_steps

# The temporaries that a loop may take beyond those of a plain `lax.scan`, in bytes.
ALLOWANCE = 30 * 10**6
# The part of that which may hold what is computed ahead.
_AHEAD = ALLOWANCE // 2
SHORTEST_CHUNK = 8  # fewer steps at a time would not repay the copies
# Computing one of these for each row ahead of the loop would only copy its operand.
FREE = VIEWS | {"convert_element_type", "dynamic_slice", "split"}


def is_left_to_xla(step: Step, support: Support) -> Callable[[Equation], bool]:
    """Tells the equations that no kernel should run: those it lacks, and those constant in time."""
    per_step = step.per_step()

    def is_left(equation: Equation) -> bool:
        is_constant = per_step.isdisjoint(equation.outputs) and equation.name not in FREE
        return is_constant or any(support.obstacles([equation]))

    return is_left


def hoisted(step: Step, rest: Step, loop: Loop, operands: Operands) -> Operands:
    """The operands of `rest`, a `remainder` of the step. JAX computes them for all steps."""
    mask, axis = operands.mask, loop.time_axis(operands.mask)
    shared = assign(step.consts, operands.consts)

    def of_row(row_consts: list[Array]) -> list[Array]:
        return step.evaluate(rest.row_consts, shared | assign(step.row_consts, row_consts))

    def of_step(row_consts: list[Array], xs: list[Array]) -> list[Array]:
        return step.evaluate(rest.xs, shared | assign(step.row_consts + step.xs, row_consts + xs))

    return Operands(
        mask,
        step.evaluate(rest.consts, shared),
        over_rows(of_row, mask.any(axis), operands.row_consts) if rest.row_consts else [],
        operands.carry,
        over_steps(of_step, mask, axis, operands.row_consts, operands.xs),
    )


def bytes_ahead(step: Step, rest: Step) -> int:
    """At most what `hoisted` holds in memory for one row at one step."""
    per_step = step.per_step()
    return sum(_bytes(e) for e in step.needed(rest.xs) if not per_step.isdisjoint(e.outputs))


def bytes_after(step: Step, head: Step) -> int:
    """At most what one row holds at one step, on the way from its `head`'s ys to the step's."""
    per_step, ys = step.per_step(), set(variables(step.ys))
    tail = [e for e in step.needed(step.ys, head.ys) if not per_step.isdisjoint(e.outputs)]
    finished = ys.intersection(v for equation in tail for v in equation.outputs)
    return bytes_in(set(head.ys) - ys) + sum(map(_bytes, tail)) - bytes_in(finished)


def _bytes(equation: Equation) -> int:
    # XLA's random bits come from a loop that carries several arrays of the result's size.
    return sum(
        v.aval.size * v.aval.dtype.itemsize * (4 if e.primitive.name.startswith("random_") else 1)
        for e in nested([equation.original])
        for v in e.outvars
        if isinstance(v.aval, jax.core.ShapedArray)
    )


def exceeds(total: int, limit: int | None = None) -> bool:
    """The limit is the `ALLOWANCE` by default. A symbolic size exceeds none."""
    return not jax.export.is_symbolic_dim(total) and total > (limit or ALLOWANCE)


def fits(size: int, mask: Array, room: int | None = None) -> bool:
    """Whether there is room for `size` bytes at every step of every row."""
    return not exceeds(size * mask.size, room or _AHEAD)


def steps_at_a_time(size: int, step: Step, loop: Loop, mask: Array, room: int | None = None) -> int:
    """For how many steps there is room, at `size` bytes for each row. It is at least one."""
    steps = mask.shape[loop.time_axis(mask)]
    # What is computed for steps after the end would be wasted.
    most = min(steps, stopping.CHUNK) if loop.stops and size else steps
    if fits(size, mask, room):
        return most
    # A chunk also has its own copies of the xs and the ys.
    each = (size + bytes_in(step.xs + step.ys)) * (mask.size // steps)
    return max(1, min(most, (room or _AHEAD) // each))


def in_chunks(
    run: Callable[[Loop, Operands], list[Array]],
    step: Step,
    loop: Loop,
    operands: Operands,
    size: int,
) -> list[Array]:
    """Has the results of `run(loop, operands)`, but gives it at most `size` steps at a time."""

    def chunk(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, list[Array]]:
        results = run(loop, operands._replace(mask=mask, carry=carry, xs=xs))
        return results[: loop.carry], results[loop.carry :]

    record_chunks(size)
    given = operands.mask, operands.carry, operands.xs
    carry, ys = chunks.in_place(
        chunk, size, loop, *given, [*map(type_of, step.ys)], ends_early=True
    )
    return [*carry, *ys]
