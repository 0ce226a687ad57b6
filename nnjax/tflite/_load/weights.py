"""Finds the constants that are weights, and converts them between their three forms.

A weight is `stored` in the file, is a `parameter` in `Model.params`, and is an `operand` when an
operator receives it. For example, a hybrid weight is stored as int8 codes, is a float32 parameter,
and is quantized again to make the operand.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.codes import scales
from nnjax._numerics.quantized import QuantizedWeights, Weights, float_codes, symmetric
from nnjax._numerics.rounding import nearest_steps
from nnjax._numerics.tangents import straight_through
from nnjax.tflite._format.graph import File, FileGraph, FileTensor, Key
from nnjax.tflite._format.links import passed_to
from nnjax.tflite._format.options import called
from nnjax.tflite._load import floats
from nnjax.tflite._load.operators import SPECS

# For these operators, a constant with one element is a setting, such as an exponent, not a weight.
_WITH_SCALARS = "FILL", "ONE_HOT", "PADV2", "POW"
# In place of per-channel scales, `quantize` may multiply a dense layer's result by a vector whose
# name has this suffix. That vector is not a weight. In a trainable model, it is multiplied into the
# layer's float parameters.
CHANNEL_SCALES = "/channel_scales"


class Weight(NamedTuple):
    """A constant tensor of the file that becomes an entry of `Model.params`."""

    key: Key
    tensor: FileTensor
    stored: np.ndarray
    hybrid: bool  # whether it has 8-bit codes that float operators read
    widened: bool  # whether operators take it as float32
    trained: bool = False  # whether it is an integer operator's, with a float32 parameter
    factors: np.ndarray | np.float32 = np.float32(1)  # for each row: see CHANNEL_SCALES

    def parameter(self) -> np.ndarray:
        """Returns the weight's initial value in `Model.params`."""
        if self.trained:
            return floats.real(self.tensor, self.stored) * self.factors
        if not self.hybrid:
            return self.stored.astype(np.float32) if self.stored.dtype.kind == "f" else self.stored
        return (self.stored.astype(np.float32) - self._zero_point) * self._scale

    def stored_operand(self) -> np.ndarray | QuantizedWeights:
        """Returns the operand for the file's own values, which need no rounding."""
        if self._stays_coded:
            return QuantizedWeights(self.stored, self._scale.ravel())
        return floats.real(self.tensor, self.stored) if self.trained else self.parameter()

    def operand(self, parameter: Array) -> Weights:
        """Returns the value that operators receive for this parameter.

        Float16 and hybrid weights are rounded as a saved file would round them, with a
        straight-through gradient. An integer operator rounds its own weights.
        """
        if self.trained and np.ndim(self.factors):
            # Only the change is divided, so that a value which has not changed keeps its code.
            change = lax.optimization_barrier((parameter - self.parameter()) * (1 / self.factors))
            return floats.real(self.tensor, self.stored) + change
        if self.stored.dtype == np.float16:
            return _to_float16(parameter).astype(jnp.float32 if self.widened else jnp.float16)
        if not self.hybrid:
            return parameter
        codes, scale = self.quantize(lax.stop_gradient(parameter))
        codes = float_codes(codes - self._zero_point, parameter, scale)
        return QuantizedWeights(codes, scale.ravel()) if self._stays_coded else codes * scale

    def quantize(self, parameter: Array) -> tuple[Array, Array]:
        """Returns the codes and the scales of a hybrid parameter.

        A scale is replaced only if the values that it covers no longer lie on its grid. A
        tensor with a zero point, or in uint8, always keeps its scale, and its values are clamped.
        """
        axes = tuple(axis for axis, size in enumerate(self._scale.shape) if size == 1)
        info = np.iinfo(self.stored.dtype)
        low, high = info.min - self._zero_point, info.max - self._zero_point
        codes = nearest_steps(parameter, self._scale, low, high) + self._zero_point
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
        """Whether the operand is `QuantizedWeights`: symmetric int8, scaled per tensor or row."""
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
        relabelled = self.stored.dtype != self.tensor.dtype  # int8 bytes in a uint8 tensor
        return (
            0 if relabelled or not self.tensor.quantization else self.tensor.quantization.zero_point
        )


_to_float16 = straight_through(
    lambda w: w.astype(jnp.float16).astype(jnp.float32), like=lambda w: w
)


def find_weights(file: File) -> dict[str, Weight]:
    """Returns the file's weights by tensor name. A repeated name gets `#2`, `#3` and so on."""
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


def _factors(graph: FileGraph, index: int) -> np.ndarray | np.float32:
    """Returns the channel scales of the dense layer that has this weight or bias, or else 1."""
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
    """Returns whether every use dequantizes the tensor's codes, and all to the same floats."""
    alike = tensor.type == "int8" or len(uses) == 1  # a product reads uint8 as int8
    return tensor.quantization is not None and uses <= {"product", "float"} and alike


def places(file: File, key: Key) -> list[Key]:
    """Returns the constant and every tensor that its codes reach unchanged. All share its scale."""
    return _reach(file, key, "GATHER")


def _reach(file: File, key: Key, through: str | None) -> list[Key]:
    """Returns `key` and the tensors that its value is passed on to.

    The value is followed through WHILE and IF, and from the first input to the outputs of any
    operator of the kind `through`.
    """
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

    - "float": an operator reads it as float32, perhaps by dequantizing it.
    - "half": an operator reads it as float16.
    - "product": it holds the codes of a hybrid product.
    - "integer": it is a weight or a bias of an integer operator.
    - "other": the use is not a weight's, and needs the stored values. A shape is one example.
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
