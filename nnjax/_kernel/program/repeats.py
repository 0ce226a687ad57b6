"""Finding the equations of a step that compute what an earlier one already has."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from nnjax._jaxpr.equations import Equation, Variable, holds

# These have no effect that JAX knows of, but give another result at each call.
_IMPURE = frozenset({"rng_uniform"})


def signature(equation: Equation) -> Hashable | None:
    """Equations with equal signatures have equal results. None if that cannot be told."""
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


def _parameter(value: Any) -> Any:
    """Numbers go by their text, since 0.0 equals -0.0."""
    return repr(value) if isinstance(value, float | complex | np.inexact) else value


def _operand(value: Any) -> Hashable:
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes() if value.size <= 2**10 else id(value)
    return id(value)
