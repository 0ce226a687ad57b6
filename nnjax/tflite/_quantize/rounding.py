"""Choosing scales, and rounding constants to them."""

import math
from typing import Any, NamedTuple

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load import floats

LARGEST_BIAS = 2**30  # in codes, which leaves room for the sums


class Encoding(NamedTuple):
    type: str
    quantization: Any  # a `Quantization`, or None for float32

    @classmethod
    def of_range(cls, low: float, high: float, type: str, symmetric: bool = False) -> "Encoding":
        """The range includes zero. If it is nothing else, it is taken to be ±1."""
        low, high = (low, high) if high - low > 1e-20 else (-1.0, 1.0)
        if symmetric or type != "int8":
            return cls(type, Quantization(float(np.float32(max(-low, high) / np.iinfo(type).max))))
        scale = float(np.float32((high - low) / 255))
        return cls(type, Quantization(scale, round(-128 - low / scale)))

    @property
    def scale(self) -> Any:
        return self.quantization.scale

    @property
    def step(self) -> float:
        """The distance between two neighbouring values, which is taken to be zero for floats."""
        return 0.0 if self == FLOAT else self.scale

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that it can hold."""
        if self == FLOAT:
            return -math.inf, math.inf
        info, zero_point = np.iinfo(self.type), self.quantization.zero_point
        return self.scale * (info.min - zero_point), self.scale * (info.max - zero_point)

    def codes(self, values: Any) -> Any:
        return floats.codes(self.type, self.quantization, values)

    def applied(self, tensor: FileTensor) -> FileTensor:
        if self == FLOAT:
            return tensor
        data = tensor.data
        if data is not None:
            data = np.asarray(self.codes(data.astype(np.float64)), self.type)
        return tensor._replace(
            type=self.type, quantization=self.quantization, data=data, stored=None
        )


FLOAT = Encoding("float32", None)
CHANNEL_FACTOR = Encoding("int16", Quantization(float(np.float32(1 / 32767))))  # up to 1
TYPES = "int8", "int16", "float32"  # from the narrowest to the widest


def for_weights(
    weights: Any, type: str = "int8", axis: int | None = None, at_least: Any = 0.0
) -> Encoding:
    """Symmetric, with one scale, or one for each index of `axis`. None is below `at_least`."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    reach = np.abs(weights).max(others, initial=0)
    reach = np.where(reach > 1e-20, reach, max(reach.max(), 1e-20) if reach.any() else 1)
    found = np.maximum(reach / np.iinfo(type).max, at_least).astype(np.float32).ravel().tolist()
    if len(found) == 1:
        return Encoding(type, Quantization(found[0]))
    return Encoding(type, Quantization(tuple(found), axis=axis))


def shared_steps(steps: np.ndarray) -> np.ndarray:
    """Each step as a share of the largest, rounded up to what an int16 factor can hold."""
    return np.ceil(steps / steps.max() * 32767).clip(1, 32767) * CHANNEL_FACTOR.scale


def for_bias(input_scale: float, weights: Encoding, type: str = "int32") -> Encoding:
    found = (np.float32(input_scale) * np.asarray(weights.scale, np.float32)).tolist()
    by_channel = isinstance(found, list)
    return Encoding(type, Quantization(tuple(found), axis=0) if by_channel else Quantization(found))
