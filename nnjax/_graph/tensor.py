"""An operator's input, which knows its name and so can refuse by it."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from nnjax._graph.graph import Operand, Quantization
from nnjax._numerics.quantized import is_quantized, shape_of, to_float

Outputs = tuple[Operand, ...]


class Tensor(NamedTuple):
    name: str
    value: Any = None  # an array, the `QuantizedWeights` of a hybrid operator, or None if omitted
    quantization: Quantization | None = None

    @property
    def present(self) -> bool:
        return self.value is not None

    @property
    def array(self) -> Array:
        if self.value is None:
            raise ValueError(f"{self.name} is omitted, but is required.")
        return to_float(self.value)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if is_quantized(self.value) else self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.value if self.present else self.array)

    @property
    def scale(self) -> float:
        return per_tensor(self).scale

    @property
    def zero_point(self) -> int:
        return per_tensor(self).zero_point

    @property
    def shared_zero_point(self) -> int:
        """The one zero point of weights that may have a scale for each channel."""
        return self.quantization.zero_point if self.quantization else 0

    def sizes(self, *needed: int | str) -> tuple[int, ...]:
        """Returns the shape, which must be `needed`. A string names a size that is free."""
        if len(needed) != len(self.shape) or any(
            not isinstance(n, str) and n != size for n, size in zip(needed, self.shape, strict=True)
        ):
            wanted = ", ".join(map(str, needed))
            raise ValueError(f"{self.name} has shape {list(self.shape)}, but must be [{wanted}].")
        return self.shape

    def shaped(self, *needed: int | str) -> Array:
        self.sizes(*needed)
        return self.array


def per_tensor(holder: Tensor | Operand) -> Quantization:
    if holder.quantization is None or holder.quantization.axis is not None:
        raise ValueError(f"{holder.name} must be quantized, with a single scale.")
    return holder.quantization


def same_quantization(holder: Tensor | Operand, like: Tensor | Operand) -> None:
    if holder.quantization != like.quantization:
        raise ValueError(
            f"{holder.name} has {describe(holder.quantization)}, but must have "
            f"{describe(like.quantization)}, as {like.name} does."
        )


def describe(quantization: Quantization | None) -> str:
    if quantization is None:
        return "no quantization"
    if quantization.axis is not None:
        return f"a scale for each index of axis {quantization.axis}"
    return f"scale {quantization.scale:.8g} and zero point {quantization.zero_point}"


def all_or_none(*tensors: Tensor, why: str) -> bool:
    """Returns whether the tensors are present, which must be so of all or of none."""
    absent = [tensor for tensor in tensors if not tensor.present]
    if 0 < len(absent) < len(tensors):
        given = next(tensor for tensor in tensors if tensor.present)
        raise ValueError(f"{given.name} is given, but {absent[0].name} is omitted: {why}.")
    return not absent
