"""Keys for common subexpression elimination, which tell when an equation repeats an earlier one."""

from collections.abc import Hashable

import numpy as np

from nnjax._jaxpr.equations import Equation, Variable, holds

# JAX records no effect for these primitives, but each call gives a different result.
_IMPURE = frozenset({"rng_uniform"})


def signature(equation: Equation) -> Hashable | None:
    """Returns a key such that equations with equal keys have equal results.

    Returns None for an equation that has an effect, is impure, or has an unhashable parameter.
    """
    original = equation.original
    if original.effects or holds([original], _IMPURE):
        return None
    params = ((name, _parameter(value)) for name, value in original.params.items())
    found = original.primitive, *params, *map(_operand, equation.inputs)
    try:
        hash(found)
    except TypeError:
        return None
    return found


def _parameter(value: object) -> object:
    """Floats are compared by their repr, since `0.0 == -0.0`."""
    return repr(value) if isinstance(value, float | complex | np.inexact) else value


def _operand(value: object) -> Hashable:
    """Small constants are compared by their contents, and large ones by identity."""
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes() if value.size <= 2**10 else id(value)
    return id(value)
