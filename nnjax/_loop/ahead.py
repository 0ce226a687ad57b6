"""Computing parts of a step ahead of its loop, for as many steps at a time as memory allows."""

from collections.abc import Callable

import jax
from jax import Array

from nnjax._jaxpr.equations import Equation, Shaped, bytes_in, nested, type_of, variables
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS
from nnjax._kernel.program.support import Support
from nnjax._loop import chunks, stopping
from nnjax._loop.loop import CarryAndYs, Loop, Operands
from nnjax._loop.outcomes import record_chunks
from nnjax._loop.rows import over_rows, over_steps

# The temporaries that a loop may take beyond those of a plain `lax.scan`, in bytes.
ALLOWANCE = 30 * 10**6
# The part of the allowance that hoisted values may take.
_AHEAD = ALLOWANCE // 2
SHORTEST_CHUNK = 8  # fewer steps at a time would not repay the copies
# Computing one of these for each row ahead of the loop would only copy its operand.
FREE = VIEWS | {"convert_element_type", "dynamic_slice", "split"}


def is_left_to_xla(step: Step, support: Support) -> Callable[[Equation], bool]:
    """Returns a test for the equations that XLA should compute outside the kernel.

    They are the ones that the kernel lacks, and the loop-invariant ones that are not `FREE`.
    """
    per_step = step.per_step()

    def is_left(equation: Equation) -> bool:
        is_constant = per_step.isdisjoint(equation.outputs) and equation.name not in FREE
        return is_constant or any(support.obstacles([equation]))

    return is_left


def hoisted(step: Step, rest: Step, loop: Loop, operands: Operands) -> Operands:
    """Computes the operands of `rest`, a `remainder` of the step, in JAX for all steps at once."""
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
    """Returns an upper bound on the bytes that `hoisted` holds for one row at one step."""
    per_step = step.per_step()
    return sum(_bytes(e) for e in step.needed(rest.xs) if not per_step.isdisjoint(e.outputs))


def bytes_after(step: Step, head: Step) -> int:
    """Returns an upper bound on the temporary bytes between `head`'s ys and the step's.

    It counts one row at one step.
    """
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
    """Whether `total` bytes exceed `limit`, or else `ALLOWANCE`. A symbolic total never does."""
    return not jax.export.is_symbolic_dim(total) and total > (limit or ALLOWANCE)


def fits(size: int, mask: Shaped, room: int | None = None) -> bool:
    """Whether `size` bytes for every step of every row fit in `room`, or else in `_AHEAD`."""
    return not exceeds(size * mask.size, room or _AHEAD)


def steps_at_a_time(
    size: int, step: Step, loop: Loop, mask: Shaped, room: int | None = None
) -> int:
    """Returns how many steps fit in one chunk, at `size` bytes a row and step. It is at least 1."""
    steps = mask.shape[loop.time_axis(mask)]
    # In a loop that stops, work that is hoisted for steps after the end would be wasted.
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
    """Returns the results of `run(loop, operands)`, computed at most `size` steps at a time."""

    def chunk(loop: Loop, mask: Array, carry: list[Array], xs: list[Array]) -> CarryAndYs:
        results = run(loop, operands._replace(mask=mask, carry=carry, xs=xs))
        return results[: loop.carry], results[loop.carry :]

    record_chunks(size)
    given = operands.mask, operands.carry, operands.xs
    carry, ys = chunks.in_place(
        chunk, size, loop, *given, [*map(type_of, step.ys)], ends_early=True
    )
    return [*carry, *ys]
