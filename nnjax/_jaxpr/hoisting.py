"""Moving work out of a loop, so that it is done for all steps at once.

Work that does not depend on the carry can come before the loop. Work that the next carry does not
need can come after it.
"""

import dataclasses
from collections.abc import Callable

from nnjax._jaxpr.equations import Equation, inputs_of, needed, variables
from nnjax._jaxpr.step import Step


def remainder(step: Step, early: Callable[[Equation], bool]) -> Step:
    """Returns the step that is left once work is hoisted ahead of the loop.

    The hoisted values become inputs of the new step, and the inputs that it does not read are
    dropped, except for the carry. An equation stays if it depends on the carry or has side effects.
    It is hoisted if its results are the same for all rows and steps, and otherwise if
    `early(equation)`.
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
    """Returns the step that is left once work on the ys is moved behind the loop.

    An equation that the next carry needs always stays. Any other is moved if `late(equation)`, and
    so is everything computed from it, and any y that does not depend on the carry. The new step's
    ys are the values that the original ys need from inside the loop.
    """
    carry = step.results[: len(step.carry)]
    recurrent = {v for equation in step.needed(carry) for v in variables(equation.outputs)}
    staying = step.dependents(step.carry)
    leaving = (e for e in step.equations if recurrent.isdisjoint(e.outputs) and late(e))
    staying -= step.dependents(staying.intersection(v for e in leaving for v in e.outputs))
    read = variables([*inputs_of(step.needed(step.ys, staying)), *step.ys])
    results = [*carry, *(v for v in read if v in staying)]
    return dataclasses.replace(step, equations=step.needed(results), results=results)
