"""Comparisons of a value with one that is computed from it, such as `x == x.max()`.

The derivative of a maximum has one. Its result must be recorded: a value that is computed again
may be rounded differently, and would then no longer equal its own maximum.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from nnjax._jaxpr.equations import Variable, variables
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_MOVING = {*VIEWS, "dynamic_slice", "gather"}  # they only move the elements of their first operand


def ties(step: Step, wanted: Sequence[Variable], known: Sequence[Variable]) -> Iterator[Variable]:
    """The results of such comparisons, on the way from what is known to what is wanted."""
    moved = {e.outputs[0]: e.inputs[0] for e in step.equations if e.name in _MOVING}

    def origin(value: Variable) -> Variable:
        return origin(moved[value]) if isinstance(moved.get(value), Variable) else value

    for equation in step.needed(wanted, known):
        sides = variables(equation.inputs) if equation.name in _COMPARISONS else []
        is_of_floats = len(sides) == 2 and jnp.issubdtype(sides[0].aval.dtype, jnp.floating)
        if is_of_floats and any(b in step.dependents([origin(a)]) for a, b in (sides, sides[::-1])):
            yield equation.outputs[0]
