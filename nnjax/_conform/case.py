"""A test case: a model, its inputs and the outputs expected of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnjax.nnapi import OperandCode
from nnjax.nnapi._operands import DTYPES

MAX_ELEMENTS = 2**26  # of one tensor


class CaseError(ValueError):
    """A file of cases cannot be read."""


class CaseOperand(NamedTuple):
    name: str
    type: OperandCode
    dimensions: tuple[int, ...]
    scale: float
    zero_point: int
    channel_quant: tuple[int, Sequence[float]] | None  # the channel axis, and a scale per channel
    constant: bool
    ignored: bool  # an output that is not compared
    data: np.ndarray | None  # flat; None or empty where there is none


class CaseOperation(NamedTuple):
    type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Case(NamedTuple):
    name: str
    relaxed: bool
    expect_failure: bool
    operands: tuple[CaseOperand, ...]
    operations: tuple[CaseOperation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def operand_code(name: str) -> OperandCode:
    try:
        return OperandCode["MODEL" if name == "SUBGRAPH" else name]
    except KeyError:
        raise CaseError(f"{name!r} is no operand type") from None


def check_size(name: str, dimensions: Sequence[int]) -> None:
    if math.prod(size for size in dimensions if size) > MAX_ELEMENTS:
        raise CaseError(
            f"{name} has the dimensions {list(dimensions)}, over the limit of "
            f"{MAX_ELEMENTS:,} elements"
        )


def typed(name: str, code: OperandCode, data: ArrayLike) -> np.ndarray:
    """Flattens `data` and casts it to an operand's dtype. Casting to an integer truncates."""
    values, dtype = np.asarray(data).ravel(), DTYPES[code]
    if values.dtype.kind not in "biuf":
        raise CaseError(f"the data of {name} must be numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.kind == "f":
            return values.astype(np.float32).astype(dtype)
        result = values.astype(dtype)
    if dtype.kind != "b" and (result != np.trunc(values.astype(np.float64))).any():
        raise CaseError(f"the data of {name} does not fit in a {code.name}")
    return result
