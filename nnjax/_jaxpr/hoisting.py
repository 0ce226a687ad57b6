"""Taking out of the loop what does not depend on the carry."""

from collections.abc import Callable

from jax import Array

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.step import Step, assign, inputs_of, over_rows, variables


def remainder(step: Step, early: Callable[[Equation], bool]) -> Step:
    """What is left of a step once parts of it are computed ahead, as more consts and xs.

    What depends on the consts alone always leaves. An equation that depends on the xs too
    leaves if it is `early`.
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
    consts, xs = [v for v in given if v not in per_row], [v for v in given if v in per_row]
    return Step(consts, step.carry, xs, rest, step.results)


def hoist(
    step: Step,
    mask: Array,
    consts: list[Array],
    xs: list[Array],
    early: Callable[[Equation], bool],
) -> tuple[Step, list[Array], list[Array]]:
    """Returns the `remainder`, with its consts and xs, which JAX computes for all steps at once."""
    rest, known = remainder(step, early), assign(step.consts, consts)
    return (
        rest,
        step.evaluate(rest.consts, known),
        over_rows(lambda *xs: step.evaluate(rest.xs, known | assign(step.xs, xs)), mask, *xs),
    )
