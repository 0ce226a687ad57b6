"""The inputs that operators receive, and checks whose errors name the input at fault."""

from typing import NamedTuple, TypeAlias, cast

import numpy as np
from jax import Array

from nnjax._base.types import AnyArray
from nnjax._graph.graph import Operand, Quantization
from nnjax._numerics.quantized import QuantizedWeights, Weights, is_quantized, shape_of, to_float

Outputs = tuple[Operand, ...]  # the operands that an operator writes
# An operand's value. A NumPy array is known while tracing, `QuantizedWeights` are the weights of a
# hybrid operator (int8 weights, float inputs), and None marks an omitted operand.
Value: TypeAlias = AnyArray | QuantizedWeights | None


class Tensor(NamedTuple):
    """One input of an operator: its name for error messages, its value and its quantization."""

    name: str
    value: Value = None
    quantization: Quantization | None = None

    @property
    def present(self) -> bool:
        return self.value is not None

    @property
    def array(self) -> Array:
        """The value, which must be present. Hybrid weights become floats, but codes stay codes."""
        if self.value is None:
            raise ValueError(f"{self.name} is omitted, but is required.")
        return to_float(cast(Weights, self.value))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if is_quantized(self.value) else self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.value if isinstance(self.value, QuantizedWeights) else self.array)

    @property
    def scale(self) -> float:
        return per_tensor(self).scale

    @property
    def zero_point(self) -> int:
        return per_tensor(self).zero_point

    @property
    def shared_zero_point(self) -> int:
        """The zero point, or 0 if none. Unlike `zero_point`, this allows per-channel scales."""
        return self.quantization.zero_point if self.quantization else 0

    def sizes(self, *needed: int | str) -> tuple[int, ...]:
        """Checks the shape against `needed`, and returns it.

        A string matches any size and labels it in the error, as in `x.sizes("batch", 4)`.
        """
        if len(needed) != len(self.shape) or any(
            not isinstance(n, str) and n != size for n, size in zip(needed, self.shape, strict=True)
        ):
            wanted = ", ".join(map(str, needed))
            raise ValueError(f"{self.name} has shape {list(self.shape)}, but must be [{wanted}].")
        return self.shape

    def shaped(self, *needed: int | str) -> Array:
        """Checks the shape as `sizes` does, and returns the array."""
        self.sizes(*needed)
        return self.array


def per_tensor(holder: Tensor | Operand) -> Quantization:
    """Returns the holder's quantization, which must exist and have a single scale."""
    if holder.quantization is None or holder.quantization.axis is not None:
        raise ValueError(f"{holder.name} must be quantized, with a single scale.")
    return holder.quantization


def same_quantization(holder: Tensor | Operand, like: Tensor | Operand) -> None:
    """Raises ValueError unless `holder` is quantized exactly as `like` is."""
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
    """Returns True if all the tensors are present and False if none is. Otherwise it raises."""
    absent = [tensor for tensor in tensors if not tensor.present]
    if 0 < len(absent) < len(tensors):
        given = next(tensor for tensor in tensors if tensor.present)
        raise ValueError(f"{given.name} is given, but {absent[0].name} is omitted: {why}.")
    return not absent
