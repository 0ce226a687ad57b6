"""Operand types, and the checks and conversions that fit a user's value to one."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from nnjax._base import checks
from nnjax._base.types import AnyArray
from nnjax._graph.graph import Operand, Quantization
from nnjax._graph.lowering import MAX_TENSOR_BYTES
from nnjax.nnapi._codes import OperandCode, bad_data, member

DTYPES: dict[OperandCode, np.dtype] = {
    OperandCode[name]: np.dtype(dtype)
    for dtype, names in {
        "float32": "FLOAT32 TENSOR_FLOAT32",
        "float16": "FLOAT16 TENSOR_FLOAT16",
        "bool": "BOOL TENSOR_BOOL8",
        "int32": "INT32 TENSOR_INT32 MODEL",
        "uint32": "UINT32",
        "int16": "TENSOR_QUANT16_SYMM",
        "uint16": "TENSOR_QUANT16_ASYMM",
        "int8": "TENSOR_QUANT8_SYMM TENSOR_QUANT8_ASYMM_SIGNED TENSOR_QUANT8_SYMM_PER_CHANNEL",
        "uint8": "TENSOR_QUANT8_ASYMM",
    }.items()
    for name in names.split()
}
PER_CHANNEL = OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL


class OperandType(NamedTuple):
    code: OperandCode
    shape: tuple[int, ...] | None  # None for an unknown rank, and 0 for an unknown size
    quantization: Quantization | None

    def operand(self, index: int) -> Operand:
        return Operand(f"operand {index}", DTYPES[self.code], self.quantization)

    @property
    def known(self) -> bool:
        """Whether the shape is fully specified."""
        return self.shape is not None and 0 not in self.shape

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether `shape` matches the declared rank and sizes, as far as those are known."""
        if self.shape is None or self.shape == shape:
            return True
        return len(shape) == len(self.shape) and all(
            declared in (0, size) for declared, size in zip(self.shape, shape, strict=True)
        )


def integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise bad_data(f"{name} must be a list of ints, got {checks.describe(values)}.") from None


def operand_type(
    name: str, code: OperandCode | int, dimensions: Iterable[int], scale: object, zero_point: object
) -> OperandType:
    code = member(OperandCode, code)
    name = f"{name}, a {code.name},"
    dtype = DTYPES[code]
    shape = integers("dimensions", dimensions)
    tensor = code.name.startswith("TENSOR")
    if shape and not tensor:
        raise bad_data(f"{name} is a scalar, but has the dimensions {list(shape)}.")
    if len(shape) > 32:
        raise bad_data(f"{name} has rank {len(shape)}, but the most is 32.")
    if min(shape, default=0) < 0:
        raise bad_data(f"{name} has the dimensions {list(shape)}. Write 0 for an unknown size.")
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise bad_data(f"{name} has the dimensions {list(shape)}, but must be under 4 GiB.")

    if not isinstance(scale, numbers.Real) or not isinstance(zero_point, numbers.Integral):
        raise bad_data(f"{name} needs a number for its scale and an int for its zero point.")
    scale = float(np.float32(float(scale))) if scale < 3e38 and not scale < -3e38 else math.inf
    if "QUANT" in code.name and code != PER_CHANNEL:
        valid, needed = 0 < scale < math.inf, "above 0"
    elif code == OperandCode.TENSOR_INT32:
        valid, needed = 0 <= scale < math.inf, "0 or more"
    else:
        valid, needed = scale == 0, "0"
    if not valid:
        raise bad_data(f"{name} has the scale {scale:g}, which must be {needed}.")
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "ASYMM" in code.name else (0, 0)
    if not low <= int(zero_point) <= high:
        needed = f"in {low}..{high}" if high else "0"
        raise bad_data(f"{name} has the zero point {zero_point}, which must be {needed}.")
    quantization = Quantization(scale, int(zero_point)) if scale else None
    return OperandType(code, shape or None if tensor else (), quantization)


def per_channel(name: str, kind: OperandType, axis: object, scales: object) -> OperandType:
    if kind.code != PER_CHANNEL:
        raise bad_data(f"{name} is a {kind.code.name}, but must be a {PER_CHANNEL.name}.")
    shape = kind.shape or ()
    if not isinstance(axis, numbers.Integral) or not 0 <= int(axis) < len(shape):
        raise bad_data(f"{name} has the dimensions {list(shape)}, and so no axis {axis}.")
    values = convert(f"The scales of {name}", np.dtype(np.float32), scales)
    if values.shape != (shape[int(axis)],) or not (np.isfinite(values) & (values > 0)).all():
        raise bad_data(f"{name} needs {shape[int(axis)]} positive scales, got {values.tolist()}.")
    return kind._replace(quantization=Quantization(tuple(values.tolist()), 0, int(axis)))


def fit(name: str, kind: OperandType, value: object) -> AnyArray | None:
    """Returns `value` with the operand's dtype and shape, or None if it has no data."""
    if value is None:
        return None
    array = convert(name, DTYPES[kind.code], value)
    if array.size == 0:
        return None
    if kind.admits(array.shape):
        return array
    declared = kind.shape or ()
    if kind.known and array.ndim <= 1 and array.size == math.prod(declared):
        return array.reshape(declared)
    raise bad_data(f"{name} has the dimensions {list(declared)}, got {list(array.shape)}.")


def convert(name: str, dtype: np.dtype, value: Any) -> AnyArray:
    """Returns `value` as an array of `dtype`.

    Python numbers, weakly typed arrays and 64-bit arrays are converted, since their dtype is
    usually just a default. Any other array must already have `dtype`.
    """
    if not isinstance(value, jax.Array | np.ndarray):
        try:
            value = np.asarray(value)
        except (ValueError, TypeError):
            raise bad_data(f"{name} must be an array, got {checks.describe(value)}.") from None
    value = checks.native(value) if isinstance(value, np.ndarray) else value
    if value.dtype == dtype or value.size == 0:
        return value
    untyped = value.dtype.itemsize == 8 or getattr(value, "weak_type", False)
    if untyped and dtype.kind == "f" and value.dtype.kind in "fi":
        return value.astype(dtype)
    if untyped and value.dtype.kind == "i":
        value = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
        narrow = value.astype(dtype)
        if isinstance(value, jax.core.Tracer) or (narrow == value).all():
            return narrow
        raise bad_data(f"{name} is {dtype}, which cannot hold {value[narrow != value].flat[0]}.")
    raise bad_data(f"{name} must be {dtype}, got {value.dtype}.")
