"""Hoisting the work that depends only on row consts, before a masked loop is differentiated."""

import dataclasses

from jax import Array
from jax.extend.core import Jaxpr

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS
from nnjax._loop.loop import CarryAndYs, Loop, Operands, for_each_member
from nnjax._loop.tracing import Rows, row_scan


def has_work_on_row_consts(step: Step) -> bool:
    """Whether the step computes a loop-invariant value, other than a view, from its row consts."""
    return any(v not in step.row_consts for v in _without_invariant_work(step).row_consts)


@for_each_member
def with_row_consts_prepared(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Runs the loop as two: a loop of one step for the work on row consts, and then the rest.

    A row that takes no step may have consts that are NaN, or singular. The first loop's mask keeps
    them out of every derivative, just as a mask keeps padding out.
    """
    mask, consts, row_consts, carry, xs = operands
    step = loop.read(body)
    rest = _without_invariant_work(step)
    weights = assign(step.consts, consts)
    made = [v for v in rest.row_consts if v not in step.row_consts]

    def prepare(
        _: tuple[()], carry: tuple[()], row_consts: list[Array]
    ) -> tuple[tuple[()], list[Array]]:
        return carry, step.evaluate(made, weights | assign(step.row_consts, row_consts))

    once = dataclasses.replace(loop, time_major=True, implementation="scan")
    runs, inputs = mask.any(loop.time_axis(mask))[None], [a[None] for a in row_consts]
    _, prepared = row_scan(prepare, once, runs, Rows((), (), inputs))
    shared = assign(rest.consts, step.evaluate(rest.consts, weights))

    def advance(fixed: list[Array], carry: list[Array], xs: list[Array]) -> CarryAndYs:
        known = shared | assign(step.row_consts + made + step.carry + step.xs, fixed + carry + xs)
        results = rest.evaluate(rest.results, known)
        return results[: loop.carry], results[loop.carry :]

    last, ys = row_scan(advance, loop, mask, Rows(row_consts + [a[0] for a in prepared], carry, xs))
    return last + ys


def _without_invariant_work(step: Step) -> Step:
    per_step = step.per_step()

    def is_work(equation: Equation) -> bool:
        return per_step.isdisjoint(equation.outputs) and equation.name not in VIEWS

    return remainder(step, is_work)
