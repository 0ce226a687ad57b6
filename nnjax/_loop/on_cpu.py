"""Running a loop as a call of its CPU kernel, after the work that is hoisted ahead of it."""

import dataclasses
import functools

from jax import Array
from jax.extend.core import Jaxpr

from nnjax._jaxpr.equations import ALL_CALLS, bytes_in
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign
from nnjax._kernel.cpu import machine, schedule
from nnjax._kernel.cpu.call import call
from nnjax._kernel.llvm.instructions import INSTRUCTIONS
from nnjax._kernel.program.simplify import simplify
from nnjax._kernel.program.support import Support, Unsupported
from nnjax._loop import ahead
from nnjax._loop.loop import Loop, Operands, for_each_member


def call_kernel(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Returns the same results as `definition`, or raises `Unsupported`.

    XLA first computes the loop-invariant work, and the equations that the kernel lacks. If there
    are few rows, a first kernel then computes the inputs' products for many steps at once. The last
    kernel runs the loop.
    """
    mask = operands.mask
    demanded = loop.implementation == "kernel"
    steps, rows = loop.counts(mask)
    step = simplify(loop.read(body, ALL_CALLS), any_size=demanded)
    support = Support(INSTRUCTIONS)
    inside = remainder(step, ahead.is_left_to_xla(step, support))
    support.check(inside)
    # The first kernel treats each step as a row, so it cannot read row consts. In a loop that
    # stops, it would also compute the steps after the end.
    with_row_consts = inside.dependents(inside.row_consts)
    rest = remainder(
        inside,
        lambda equation: (
            not loop.stops
            and with_row_consts.isdisjoint(equation.outputs)
            and schedule.is_worth_hoisting(equation, steps, rows, machine.host())
        ),
    )
    early = [v for v in rest.xs if v not in inside.xs]

    size = ahead.bytes_ahead(step, inside) + bytes_in(early)
    count = ahead.steps_at_a_time(size, step, loop, mask)
    if not demanded and not schedule.repays_packing(inside, count, rows):
        raise Unsupported("the sequence is too short")
    room = ahead.ALLOWANCE - min(size * mask.size, ahead.ALLOWANCE // 2)
    kernel = functools.partial(call, room=None if demanded else room)

    @for_each_member
    def run(_: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
        mask = operands.mask
        known = assign(inside.inputs, ahead.hoisted(step, inside, loop, operands).inputs())
        if early:
            # With no carry, the steps are just more rows: those of a loop of one step.
            first = dataclasses.replace(
                inside, carry=[], equations=inside.needed(early), results=early
            )
            results = kernel(first, mask[None], known, masked=False, reverse=False, time_major=True)
            known |= assign(early, (a[0] for a in results))
        return kernel(
            rest,
            mask,
            known,
            masked=loop.masked,
            stops=loop.stops,
            reverse=loop.reverse,
            time_major=loop.time_major,
        )

    return ahead.in_chunks(functools.partial(run, body), step, loop, operands, count)
