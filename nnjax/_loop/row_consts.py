"""Computing what depends on a row's consts alone, once for each row that takes a step."""

import dataclasses
from typing import Any

from jax import Array

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.tracing import Rows, row_scan


def has_work_on_row_consts(step: Step) -> bool:
    return any(v not in step.row_consts for v in _without_that_work(step).row_consts)


@for_each_member
def with_row_consts_prepared(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """The same loop as two, of which the first has a single step and does that work.

    A row that takes no step may have consts that are NaN, or singular. The first loop's mask keeps
    them from every derivative, as it does padding.
    """
    step, (mask, consts, row_consts, carry, xs) = loop.read(body), operands
    rest, weights = _without_that_work(step), assign(step.consts, consts)
    made = [v for v in rest.row_consts if v not in step.row_consts]

    def prepare(_: Any, carry: Any, row_consts: list[Array]) -> tuple[Any, Any]:
        return carry, step.evaluate(made, weights | assign(step.row_consts, row_consts))

    once = dataclasses.replace(loop, time_major=True, implementation="scan")
    runs, inputs = mask.any(loop.time_axis(mask))[None], [a[None] for a in row_consts]
    _, prepared = row_scan(prepare, once, runs, Rows((), (), inputs))
    shared = assign(rest.consts, step.evaluate(rest.consts, weights))

    def advance(fixed: list[Array], carry: list[Array], xs: list[Array]) -> tuple[Any, Any]:
        known = shared | assign(step.row_consts + made + step.carry + step.xs, fixed + carry + xs)
        results = rest.evaluate(rest.results, known)
        return results[: loop.carry], results[loop.carry :]

    last, ys = row_scan(advance, loop, mask, Rows(row_consts + [a[0] for a in prepared], carry, xs))
    return last + ys


def _without_that_work(step: Step) -> Step:
    per_step = step.per_step()

    def is_work(equation: Equation) -> bool:
        return per_step.isdisjoint(equation.outputs) and equation.name not in VIEWS

    return remainder(step, is_work)
