"""Constant folding of single integers, such as the arithmetic that JAX traces for `x[-1]`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from nnjax._jaxpr.parameters import JaxEquation, unhandled

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "reshape", "slice"), np.asarray),
    "squeeze": np.asarray,
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: cases[min(max(which.item(), 0), len(cases) - 1)],
}
# These parameters make no difference to an array of one element.
_LAYOUT = {"broadcast_dimensions", "dimensions", "start_indices", "strides"}


def folded(equation: JaxEquation, operands: Sequence[Any]) -> np.ndarray | None:
    """Returns the constant result of one of JAX's equations, or None if it cannot be folded.

    The operands must be constants, and they and the result must each be a single integer or bool.
    """
    f = _FUNCTIONS.get(equation.primitive.name)
    if f is None or not all(isinstance(a, np.ndarray) and _is_single(a) for a in operands):
        return None
    aval = equation.outvars[0].aval
    if not _is_single(aval) or unhandled(equation, _LAYOUT):
        return None
    return np.asarray(f(*(a.reshape(1) for a in operands))).astype(aval.dtype).reshape(aval.shape)


def _is_single(a: ShapedArray | np.ndarray) -> bool:
    is_integer = isinstance(a.dtype, np.dtype) and a.dtype.kind in "iub"
    return is_integer and all(isinstance(size, int) and size == 1 for size in a.shape)
