"""Finding the comparisons that are not safe to recompute, such as `x == x.max()`.

A tie compares a float with a value that is computed from it, and the JVP of a maximum has one. Its
result must be stored. A recomputed x may be rounded differently, and would then no longer equal its
own stored maximum.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from nnjax._jaxpr.equations import Variable, variables
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.indexing import VIEWS

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_MOVING = {*VIEWS, "dynamic_slice", "gather"}  # they only move the elements of their first operand


def ties(step: Step, wanted: Sequence[Variable], known: Sequence[Variable]) -> Iterator[Variable]:
    """Yields the result of each tie among the equations that compute `wanted` from `known`."""
    moved = {e.outputs[0]: e.inputs[0] for e in step.equations if e.name in _MOVING}

    def origin(value: Variable) -> Variable:
        source = moved.get(value)
        return origin(source) if isinstance(source, Variable) else value

    for equation in step.needed(wanted, known):
        sides = variables(equation.inputs) if equation.name in _COMPARISONS else []
        is_of_floats = len(sides) == 2 and jnp.issubdtype(sides[0].aval.dtype, jnp.floating)
        if is_of_floats and any(b in step.dependents([origin(a)]) for a, b in (sides, sides[::-1])):
            yield equation.outputs[0]
