"""What the passes need to know of matrix products and their kin."""

import math
from collections.abc import Sequence
from typing import Any

from nnjax._jaxpr.equations import Equation, holds

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "integer_product"})

Axes = tuple[int, ...]


def has_product(equation: Equation) -> bool:
    """Whether it is a matrix product or a convolution, or calls one."""
    return holds([equation.original], PRODUCTS)


def multiplications(equation: Equation) -> int:
    """Those of a `dot_general`."""
    original = equation.original
    (summed, _), _ = original.params["dimension_numbers"]
    depth = math.prod(original.invars[0].aval.shape[axis] for axis in summed)
    return depth * original.outvars[0].aval.size


def axis_groups(rank: int, summed: Sequence[int], batch: Sequence[int]) -> tuple[Axes, Axes, Axes]:
    """The batch axes, the summed axes and the free axes of one operand of a `dot_general`."""
    free = (axis for axis in range(rank) if axis not in (*summed, *batch))
    return tuple(batch), tuple(summed), tuple(free)


def contracts(equation: Equation, operand: Any) -> bool:
    """Whether it takes a matrix among its operands to something smaller, as an embedding does."""
    rank = max((v.aval.ndim for v in equation.original.outvars), default=0)
    return operand.aval.ndim > (1 if equation.name in ("gather", "dynamic_slice") else max(rank, 1))
