"""Which constants are weights, and their way from the file to parameters and back."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.codes import scales
from nnjax._numerics.quantized import QuantizedWeights, float_codes, symmetric
from nnjax._numerics.tangents import straight_through
from nnjax.tflite._file import File, FileGraph, FileOperator, FileTensor, Key, at
from nnjax.tflite._operators import ROWS, table_of

_WITH_BIAS = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "LSTM"


class Weight(NamedTuple):
    """A constant that is a parameter. If it is hybrid, 8-bit codes in the file stand for floats."""

    key: Key
    tensor: FileTensor
    stored: np.ndarray
    hybrid: bool

    @property
    def is_float(self) -> bool:
        return self.hybrid or self.stored.dtype.kind == "f"

    def parameter(self) -> np.ndarray:
        if not self.hybrid:
            return self.stored.astype(np.float32) if self.is_float else self.stored
        return (self.stored.astype(np.float32) - self._zero_point) * self._scale

    def operand(self, parameter: Array) -> Any:
        """What the operators get: the parameter, rounded as the file would round it."""
        if not self.hybrid:
            return _to_float16(parameter) if self.stored.dtype == np.float16 else parameter
        codes, scale = self.quantize(lax.stop_gradient(parameter))
        codes = float_codes(codes - self._zero_point, parameter, scale)
        if self._zero_point or self.stored.dtype != np.int8 or scale.size != len(scale):
            return codes * scale
        return QuantizedWeights(codes, scale.ravel())

    def quantize(self, parameter: Array) -> tuple[Array, Array]:
        """Returns codes and scales. A tensor, or a channel, that has not changed keeps its own."""
        axes = tuple(axis for axis, size in enumerate(self._scale.shape) if size == 1)
        info = np.iinfo(self.stored.dtype)
        codes = lax.round(parameter / self._scale) + self._zero_point
        codes = codes.clip(info.min, info.max)
        if self._zero_point or info.min == 0:  # the operators that follow may assume this scale
            return codes, jnp.asarray(self._scale)
        same = (codes * self._scale == parameter).all(axes, keepdims=True)
        reach = jnp.abs(parameter).max(axes, keepdims=True, initial=0)
        # Each value beside its channel's extreme makes a row that has the channel's scale.
        new = symmetric(jnp.stack(jnp.broadcast_arrays(parameter, reach), -1)).values[..., 0]
        scale = symmetric(reach[..., None]).scale[..., 0]
        return jnp.where(same, codes, new.astype(codes.dtype)), jnp.where(same, self._scale, scale)

    @property
    def _scale(self) -> np.ndarray:
        assert self.tensor.quantization is not None
        scale = scales(self.tensor.quantization, self.stored.ndim)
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


def find(file: File) -> dict[str, Weight]:
    """By name. Tensors that have the same name get `#2`, `#3` and so on after it."""
    setup = {
        table_of(op, "CallOnce").initSubgraphIndex
        for graph in file.graphs
        for op in graph.operators
        if op.kind == "CALL_ONCE"
    }
    weights: dict[str, Weight] = {}
    seen = collections.Counter[str]()
    for g, graph in enumerate(file.graphs):
        uses = collections.defaultdict[int, list[str]](list)
        for op in graph.operators if g not in setup else ():
            for position, index in enumerate(op.inputs):
                if index >= 0 and (data := graph.tensors[index].data) is not None and data.ndim:
                    uses[index] += _uses(file, graph, op, position, graph.tensors[index])
        for index, kinds in sorted(uses.items()):
            tensor = graph.tensors[index]
            if not kinds or tensor.data is None:
                continue
            hybrid = tensor.quantization is not None and "integer" not in kinds
            # Older files label a hybrid operator's int8 bytes as uint8.
            stored = tensor.data.view(np.int8) if hybrid and "product" in kinds else tensor.data
            name = stem = tensor.name or f"tensor {index}"
            while name in weights:
                seen[stem] += 1
                name = f"{stem}#{seen[stem] + 1}"
            weights[name] = Weight((g, index), tensor, stored, hybrid)
    return weights


def _uses(
    file: File,
    graph: FileGraph,
    op: FileOperator,
    position: int,
    tensor: FileTensor,
    depth: int = 0,
) -> Iterator[str]:
    """Yields how an operator uses a constant as a weight: "float", "product" or "integer"."""
    if op.kind in ("WHILE", "IF"):
        for inner, index in _passed_to(file, op, position) if depth < 4 else ():
            for user in inner.operators:
                for i in (i for i, given in enumerate(user.inputs) if given == index):
                    yield from _uses(file, inner, user, i, tensor, depth + 1)
        return
    roles = ROWS[op.kind].inputs.split() if op.kind in ROWS else []
    if op.kind == "ASSIGN_VARIABLE" or roles[position : position + 1] not in ([], ["_"]):
        return
    to_floats = bool(op.outputs) and graph.tensors[op.outputs[0]].type.startswith("float")
    product = op.kind.endswith((*_WITH_BIAS, "RNN", "SVDF"))
    if tensor.type.startswith("float"):
        yield "float"
    elif tensor.quantization is not None and to_floats and tensor.dtype.itemsize == 1:
        yield "product" if product else "float"
    elif (tensor.quantization is not None and tensor.dtype.itemsize <= 2) or product:
        yield "integer"


def _passed_to(file: File, op: FileOperator, position: int) -> Iterator[tuple[FileGraph, int]]:
    """The subgraphs and tensors that an input arrives in, unless it is a loop's initial value."""
    subgraph = functools.partial(at, file.graphs, where=op.kind, what="subgraph")
    if op.kind == "IF":
        table = table_of(op, "If")
        for inner in map(subgraph, (table.thenSubgraphIndex, table.elseSubgraphIndex)):
            yield from ((inner, index) for index in inner.inputs[position - 1 : position])
    else:
        body = subgraph(table_of(op, "While").bodySubgraphIndex)
        if (index := body.inputs[position : position + 1]) == body.outputs[position : position + 1]:
            yield from ((body, i) for i in index)
