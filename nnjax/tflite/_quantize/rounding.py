"""Encodings: choosing a scale and a zero point for a range, and quantizing constants."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load import floats

LARGEST_BIAS = 2**30  # in codes; the rest of an int32 accumulator is left for the sums


class Encoding(NamedTuple):
    """A tensor's type, with its scale and zero point."""

    type: str
    quantization: Any  # a `Quantization`, or None for float32

    @classmethod
    def of_range(cls, low: float, high: float, type: str, symmetric: bool = False) -> "Encoding":
        """Returns the encoding that covers a range, which must include zero.

        Only int8 can be asymmetric. A range that holds nothing but zero is taken to be ±1.
        """
        low, high = (low, high) if high - low > 1e-20 else (-1.0, 1.0)
        if symmetric or type != "int8":
            return cls(type, Quantization(float(np.float32(max(-low, high) / np.iinfo(type).max))))
        scale = float(np.float32((high - low) / 255))
        return cls(type, Quantization(scale, round(-128 - low / scale)))

    @property
    def scale(self) -> Any:
        """A float, or a tuple of floats for per-channel scales."""
        return self.quantization.scale

    @property
    def step(self) -> float:
        """The distance between two neighbouring values, which is taken to be zero for floats."""
        return 0.0 if self == FLOAT else self.scale

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest real value that the encoding can represent."""
        if self == FLOAT:
            return -math.inf, math.inf
        info, zero_point = np.iinfo(self.type), self.quantization.zero_point
        return self.scale * (info.min - zero_point), self.scale * (info.max - zero_point)

    def applied(self, tensor: FileTensor) -> FileTensor:
        """Returns a float tensor in this encoding, with its data quantized if it is a constant."""
        if self == FLOAT:
            return tensor
        data = tensor.data
        if data is not None:
            codes = floats.codes(self.type, self.quantization, data.astype(np.float64))
            data = np.asarray(codes, self.type)
        return tensor._replace(
            type=self.type, quantization=self.quantization, data=data, stored=None
        )


FLOAT = Encoding("float32", None)
# The encoding of the per-channel factors, each at most 1, in the MUL after a dense layer on Micro.
CHANNEL_FACTOR = Encoding("int16", Quantization(float(np.float32(1 / 32767))))
TYPES = "int8", "int16", "float32"  # from the narrowest to the widest


def for_weights(
    weights: np.ndarray, type: str = "int8", axis: int | None = None, at_least: ArrayLike = 0.0
) -> Encoding:
    """Returns a symmetric encoding for weights: per-channel along `axis`, or else per-tensor.

    No scale is smaller than `at_least`.
    """
    others = tuple(i for i in range(weights.ndim) if i != axis)
    reach = np.abs(weights).max(others, initial=0)
    reach = np.where(reach > 1e-20, reach, max(reach.max(), 1e-20) if reach.any() else 1)
    found = np.maximum(reach / np.iinfo(type).max, at_least).astype(np.float32).ravel().tolist()
    if len(found) == 1:
        return Encoding(type, Quantization(found[0]))
    return Encoding(type, Quantization(tuple(found), axis=axis))


def shared_steps(steps: np.ndarray) -> np.ndarray:
    """Returns each step divided by the largest, rounded up to a value of `CHANNEL_FACTOR`."""
    return np.ceil(steps / steps.max() * 32767).clip(1, 32767) * CHANNEL_FACTOR.scale


def for_bias(input_scale: float, weights: Encoding, type: str = "int32") -> Encoding:
    """Returns a bias's encoding, whose scale is the input's scale times that of the weights."""
    found = (np.float32(input_scale) * np.asarray(weights.scale, np.float32)).tolist()
    by_channel = isinstance(found, list)
    return Encoding(type, Quantization(tuple(found), axis=0) if by_channel else Quantization(found))
