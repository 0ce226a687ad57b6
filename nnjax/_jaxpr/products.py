"""Recognizing and measuring matrix products and convolutions among equations."""

import math
from collections.abc import Sequence

from nnjax._jaxpr.equations import Equation, Variable, holds

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "integer_product"})

Axes = tuple[int, ...]


def has_product(equation: Equation) -> bool:
    """Whether the equation is or contains a matrix product or a convolution."""
    return holds([equation.original], PRODUCTS)


def multiplications(equation: Equation) -> int:
    """Returns the number of scalar multiplications in a `dot_general`."""
    original = equation.original
    (summed, _), _ = original.params["dimension_numbers"]
    depth = math.prod(original.invars[0].aval.shape[axis] for axis in summed)
    return depth * original.outvars[0].aval.size


def axis_groups(rank: int, summed: Sequence[int], batch: Sequence[int]) -> tuple[Axes, Axes, Axes]:
    """Returns the batch axes, contracted axes and free axes of one operand of a `dot_general`."""
    free = (axis for axis in range(rank) if axis not in (*summed, *batch))
    return tuple(batch), tuple(summed), tuple(free)


def contracts(equation: Equation, operand: Variable) -> bool:
    """Whether the equation reduces `operand`, which has two axes or more, to something smaller.

    It does if it indexes the operand, as an embedding does, or if all its results have a lower
    rank.
    """
    rank = max((v.aval.ndim for v in equation.original.outvars), default=0)
    return operand.aval.ndim > (1 if equation.name in ("gather", "dynamic_slice") else max(rank, 1))
