"""An operator's input, which knows its name and so can refuse by it."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from nnjax._graph.graph import Operand, Quantization

Outputs = tuple[Operand, ...]


class Tensor(NamedTuple):
    name: str
    value: Any = None  # None if omitted
    quantization: Quantization | None = None

    @property
    def present(self) -> bool:
        return self.value is not None

    @property
    def array(self) -> Array:
        if self.value is None:
            raise ValueError(f"{self.name} is omitted, but is required.")
        return self.value

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def scale(self) -> float:
        return per_tensor(self).scale

    @property
    def zero_point(self) -> int:
        return per_tensor(self).zero_point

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
