"""Taking out of the loop what does not depend on the carry."""

from collections.abc import Callable

from jax import Array

from nnjax._base.equations import Equation
from nnjax._kernel.step import Step, assign, inputs_of, over_rows, variables


def hoist(
    step: Step,
    mask: Array,
    consts: list[Array],
    xs: list[Array],
    early: Callable[[Equation], bool],
) -> tuple[Step, list[Array], list[Array]]:
    """Computes parts of a step ahead. Returns the rest of it, with its consts and xs.

    What depends on the consts alone is computed once. An equation that depends on the xs too
    is computed for all steps at once, if it is `early`.
    """
    per_row = step.dependents(step.carry + step.xs)
    stateful = step.dependents(step.carry)

    def leaves(equation: Equation) -> bool:
        if equation.original.effects or not stateful.isdisjoint(equation.outputs):
            return False
        return per_row.isdisjoint(equation.outputs) or early(equation)

    ahead = variables(v for e in step.equations if leaves(e) for v in e.outputs)
    effects = [e for e in step.equations if e.original.effects]
    needed = {*map(id, [*step.needed([*step.results, *inputs_of(effects)], ahead), *effects])}
    rest = [equation for equation in step.equations if id(equation) in needed]

    read = {*inputs_of(rest), *variables(step.results)}
    given = [v for v in (*step.consts, *step.xs, *ahead) if v in read]
    new_consts, new_xs = [v for v in given if v not in per_row], [v for v in given if v in per_row]
    known = assign(step.consts, consts)
    return (
        Step(new_consts, step.carry, new_xs, rest, step.results),
        step.evaluate(new_consts, known),
        over_rows(lambda *xs: step.evaluate(new_xs, known | assign(step.xs, xs)), mask, *xs),
    )
