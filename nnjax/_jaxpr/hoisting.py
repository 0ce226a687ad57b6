"""Taking out of the loop what does not depend on the carry, and what the carry does not need."""

import dataclasses
from collections.abc import Callable

from nnjax._jaxpr.equations import Equation, inputs_of, needed, variables
from nnjax._jaxpr.step import Step


def remainder(step: Step, early: Callable[[Equation], bool]) -> Step:
    """What is left of a step once parts of it are computed ahead, as more inputs.

    What depends on the carry stays, and what all rows share leaves. Any other equation leaves
    if it is `early`.
    """
    per_row, per_step = step.per_row(), step.per_step()
    staying = step.dependents(step.carry)

    def leaves(equation: Equation) -> bool:
        if equation.original.effects or not staying.isdisjoint(equation.outputs):
            return False
        return per_row.isdisjoint(equation.outputs) or early(equation)

    ahead = variables(v for e in step.equations if leaves(e) for v in e.outputs)
    rest = needed(step.equations, step.results, ahead, effects=True)
    read = {*inputs_of(rest), *variables(step.results)}
    given = [v for v in (*step.consts, *step.row_consts, *step.xs, *ahead) if v in read]
    return Step(
        consts=[v for v in given if v not in per_row],
        row_consts=[v for v in given if v in per_row and v not in per_step],
        carry=step.carry,
        xs=[v for v in given if v in per_step],
        equations=rest,
        results=step.results,
    )


def without_tail(step: Step, late: Callable[[Equation], bool]) -> Step:
    """What is left of a step once parts of it are computed after the loop, from other ys.

    What leads to the next carry stays. Any other equation leaves if it is `late`, and so does all
    that follows from it. A y that does not depend on the carry leaves too.
    """
    carry = step.results[: len(step.carry)]
    recurrent = {v for equation in step.needed(carry) for v in variables(equation.outputs)}
    staying = step.dependents(step.carry)
    leaving = (e for e in step.equations if recurrent.isdisjoint(e.outputs) and late(e))
    staying -= step.dependents(staying.intersection(v for e in leaving for v in e.outputs))
    read = variables([*inputs_of(step.needed(step.ys, staying)), *step.ys])
    results = [*carry, *(v for v in read if v in staying)]
    return dataclasses.replace(step, equations=step.needed(results), results=results)
