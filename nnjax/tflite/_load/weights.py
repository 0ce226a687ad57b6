"""Which constants are weights, and their way from the file to parameters and back."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.codes import scales
from nnjax._numerics.quantized import QuantizedWeights, float_codes, symmetric
from nnjax._numerics.tangents import straight_through
from nnjax.tflite._format.graph import File, FileGraph, FileTensor, Key
from nnjax.tflite._format.links import passed_to
from nnjax.tflite._format.options import called
from nnjax.tflite._load import floats
from nnjax.tflite._load.operators import SPECS

_WITH_SCALARS = "FILL", "ONE_HOT", "PADV2", "POW"
# This ends the name of the vector that `quantize` multiplies a dense layer's result by, in place of
# a scale for each channel. It is no weight, and the layer's float parameters include it.
CHANNEL_SCALES = "/channel_scales"


class Weight(NamedTuple):
    """A constant that is a parameter. If it is hybrid, 8-bit codes in the file stand for floats."""

    key: Key
    tensor: FileTensor
    stored: np.ndarray
    hybrid: bool
    widened: bool  # whether operators take it as float32
    trained: bool = False  # whether an integer operator's codes are a float32 parameter
    factors: Any = np.float32(1)  # for each row, from a dense layer's vector of channel scales

    def parameter(self) -> np.ndarray:
        if self.trained:
            return floats.real(self.tensor, self.stored) * self.factors
        if not self.hybrid:
            return self.stored.astype(np.float32) if self.stored.dtype.kind == "f" else self.stored
        return (self.stored.astype(np.float32) - self._zero_point) * self._scale

    def stored_operand(self) -> Any:
        """The `operand` of the parameter as it was loaded, which needs no rounding."""
        if self._stays_coded:
            return QuantizedWeights(self.stored, self._scale.ravel())
        return floats.real(self.tensor, self.stored) if self.trained else self.parameter()

    def operand(self, parameter: Array) -> Any:
        """What the operators get: the parameter, rounded as the file would round it."""
        if self.trained and np.ndim(self.factors):
            # Only the change is divided, so that a value which has not changed keeps its code.
            change = lax.optimization_barrier((parameter - self.parameter()) * (1 / self.factors))
            return self.stored_operand() + change
        if self.stored.dtype == np.float16:
            return _to_float16(parameter).astype(jnp.float32 if self.widened else jnp.float16)
        if not self.hybrid:
            return parameter
        codes, scale = self.quantize(lax.stop_gradient(parameter))
        codes = float_codes(codes - self._zero_point, parameter, scale)
        return QuantizedWeights(codes, scale.ravel()) if self._stays_coded else codes * scale

    def quantize(self, parameter: Array) -> tuple[Array, Array]:
        """Returns codes and scales. A tensor, or a channel, that has not changed keeps its own."""
        axes = tuple(axis for axis, size in enumerate(self._scale.shape) if size == 1)
        info = np.iinfo(self.stored.dtype)
        codes = lax.round(parameter / self._scale) + self._zero_point
        codes = codes.clip(info.min, info.max)
        if self._zero_point or info.min == 0:  # the operators that follow may assume this scale
            return codes, jnp.asarray(self._scale)
        same = (codes * self._scale == parameter).all(axes, keepdims=True)
        channels = jnp.moveaxis(parameter, axes, range(-len(axes), 0))
        new, scale, _ = symmetric(channels.reshape(self._scale.size, -1))
        new = jnp.moveaxis(new.reshape(channels.shape), range(-len(axes), 0), axes)
        scale = scale.reshape(self._scale.shape)
        return jnp.where(same, codes, new.astype(codes.dtype)), jnp.where(same, self._scale, scale)

    @property
    def _stays_coded(self) -> bool:
        """Whether `QuantizedWeights` can hold it: symmetric, with one scale or one for each row."""
        symmetric = self.hybrid and not self._zero_point and self.stored.dtype == np.int8
        return symmetric and self._scale.size == len(self._scale)

    @property
    def _scale(self) -> np.ndarray:
        assert self.tensor.quantization is not None
        scale = scales(self.tensor.quantization, self.stored.ndim)
        if np.ptp(scale) == 0:  # to LiteRT, equal scales are one scale, so they must stay equal
            scale = scale.max(keepdims=True)
        return np.where(scale == 0, np.float32(1), scale)

    @property
    def _zero_point(self) -> int:
        relabelled = self.stored.dtype != self.tensor.dtype
        return (
            0 if relabelled or not self.tensor.quantization else self.tensor.quantization.zero_point
        )


_to_float16 = straight_through(
    lambda w: w.astype(jnp.float16).astype(jnp.float32), like=lambda w: w
)


def find_weights(file: File) -> dict[str, Weight]:
    """By name. Tensors that have the same name get `#2`, `#3` and so on after it."""
    setup = {called(op)[0] for g in file.graphs for op in g.operators if op.kind == "CALL_ONCE"}
    weights: dict[str, Weight] = {}
    seen = collections.Counter[str]()
    for g, graph in enumerate(file.graphs):
        for index, tensor in enumerate(graph.tensors if g not in setup else ()):
            if tensor.data is None or not tensor.shape or tensor.name.endswith(CHANNEL_SCALES):
                continue
            if not (kinds := set(_uses(file, (g, index)))) - {"other"}:
                continue
            hybrid = _is_hybrid(tensor, kinds)
            widened = hybrid or (tensor.type == "float16" and "half" not in kinds)
            # Older files label a hybrid operator's int8 bytes as uint8.
            stored = tensor.data.view(np.int8) if hybrid and "product" in kinds else tensor.data
            name = stem = tensor.name or f"tensor {index}"
            while name in weights:
                seen[stem] += 1
                name = f"{stem}#{seen[stem] + 1}"
            weights[name] = Weight(
                (g, index), tensor, stored, hybrid, widened, factors=_factors(graph, index)
            )
    return weights


def _factors(graph: FileGraph, index: int) -> Any:
    """The channel scales of the dense layer whose weights or bias this is, or else 1."""
    shape = graph.tensors[index].shape
    for dense, _ in graph.readers.get(index, ()):
        is_dense = dense.kind == "FULLY_CONNECTED" and dense.outputs
        for op, _ in graph.readers.get(dense.outputs[0], ()) if is_dense else ():
            vector = graph.tensors[op.inputs[-1]]
            is_stored = vector.data is not None and vector.shape == shape[:1]
            if is_stored and vector.name.endswith(CHANNEL_SCALES):
                return floats.real(vector, vector.data).reshape(-1, *[1] * len(shape[1:]))
    return np.float32(1)


def _is_hybrid(tensor: FileTensor, uses: set[str]) -> bool:
    """Whether all its uses take its codes for the same floats."""
    alike = tensor.type == "int8" or len(uses) == 1  # a product reads uint8 as int8
    return tensor.quantization is not None and uses <= {"product", "float"} and alike


def places(file: File, key: Key) -> list[Key]:
    """A constant, and every tensor that its codes reach unchanged: all must have its scale."""
    return _reach(file, key, "GATHER")


def _reach(file: File, key: Key, through: str | None) -> list[Key]:
    """Follows a tensor into subgraphs, and as the first input of one more kind of operator."""
    found, seen = [key], {key}
    for g, index in found:
        for op, position in file.graphs[g].readers.get(index, ()):
            passed = passed_to(file, g, op, position)
            if op.kind == through and position == 0:
                passed = [(g, output) for output in op.outputs]
            found += [place for place in passed if place not in seen]
            seen.update(passed)
    return found


def _uses(file: File, key: Key) -> Iterator[str]:
    """Yields each way that a constant is used.

    As a weight it is read as "float", as "half", as the codes of a hybrid "product" or as an
    "integer". Any "other" use needs the values as they are stored.
    """
    tensor = file.tensor(key)
    through = "DEQUANTIZE" if tensor.type == "float16" else None
    for g, index in _reach(file, key, through):
        graph = file.graphs[g]
        if g == key[0] and index in graph.outputs:
            yield "other"
        for op, position in graph.readers.get(index, ()):
            if op.kind == through or passed_to(file, g, op, position):
                continue
            spec = SPECS.get(op.kind)
            to_floats = bool(op.outputs) and graph.tensors[op.outputs[0]].type.startswith("float")
            scalar = op.kind in _WITH_SCALARS and math.prod(tensor.shape) == 1
            if spec is None or position in spec.reads or scalar:
                yield "other"
            elif tensor.type.startswith("float"):
                yield "half" if graph.tensors[index].type == "float16" else "float"
            elif tensor.quantization is not None and to_floats and tensor.dtype.itemsize == 1:
                dequantizes = op.kind in ("DEQUANTIZE", "GATHER")
                yield "product" if spec.hybrid else "float" if dequantizes else "integer"
            elif tensor.quantization is not None and tensor.dtype.itemsize <= 2:
                yield "integer"
            else:
                yield "integer" if spec.hybrid and op.kind != "EMBEDDING_LOOKUP" else "other"
