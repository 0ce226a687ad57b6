"""From the exported graph to a file's bytes."""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax.tflite._export.builtin import Weight
from nnjax.tflite._export.graph import Operator, Subgraph, Tensor
from nnjax.tflite._file import MAX_BYTES
from nnjax.tflite._operators import ROWS
from nnjax.tflite._schema import field_name, pack, schema

_SCHEMA_VERSION = 3


def serialize(main: Subgraph, input_names: Sequence[str], output_names: Sequence[str]) -> bytes:
    writer = _Writer()
    graph = writer.model.subgraphs[writer.subgraph(main)]
    graph.name = "main"
    signature = schema().SignatureDefT(signatureKey="serving_default")
    signature.inputs = [*map(schema().TensorMapT, input_names, graph.inputs)]
    signature.outputs = [*map(schema().TensorMapT, output_names, graph.outputs)]
    for entry in (*signature.inputs, *signature.outputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    writer.model.signatureDefs = [signature]
    if (size := sum(len(buffer.data) for buffer in writer.model.buffers[1:])) > MAX_BYTES:
        raise ValueError(f"The weights take {size:,} bytes, but a .tflite file holds 2 GiB.")
    return pack(writer.model)


class _Writer:
    def __init__(self) -> None:
        self.model = schema().ModelT(_SCHEMA_VERSION, [], [], "nnjax", [schema().BufferT()])
        self.codes: dict[tuple[str, int], int] = {}
        self.buffers: dict[bytes, int] = {}
        self.counts = collections.Counter[str]()

    def subgraph(self, source: Subgraph) -> int:
        index, graph = len(self.model.subgraphs), schema().SubGraphT(tensors=[])
        self.model.subgraphs.append(graph)
        indices = {tensor: self.tensor(graph, tensor, "input") for tensor in source.inputs}
        graph.operators = [self.operator(graph, op, indices) for op in source.operators()]
        graph.inputs = [indices[tensor] for tensor in source.inputs]
        graph.outputs = [indices[tensor] for tensor in source.outputs]
        return index

    def operator(self, graph: Any, source: Operator, indices: dict[Tensor, int]) -> Any:
        call, operands = source.call, iter(source.operands)
        name = f"{call.kind.lower()}_{self.counts[call.kind]}"
        self.counts[call.kind] += 1

        def read(position: int, weight: Weight | None) -> int:
            if weight is None:
                return -1
            if isinstance(value := next(operands), Tensor):
                return indices[value]
            return self.tensor(graph, value, f"{name}/{weight.name or position}", weight.scales)

        operator = schema().OperatorT(self.code(call.kind, call.version))
        operator.inputs = [read(*item) for item in enumerate(call.inputs)]
        for position, tensor in enumerate(source.results):
            indices[tensor] = self.tensor(graph, tensor, f"{name}:{position}")
            graph.tensors[-1].isVariable = call.variable
        operator.outputs = [indices[tensor] for tensor in source.results]

        table = ROWS[call.kind].table if call.kind in ROWS else None
        if table or call.options:
            table = f"{table or call.kind.title().replace('_', '')}Options"
            fields = {
                field_name(option): self.subgraph(value) if isinstance(value, Subgraph) else value
                for option, value in call.options.items()
            }
            operator.builtinOptionsType = getattr(schema().BuiltinOptions, table)
            operator.builtinOptions = getattr(schema(), f"{table}T")(**fields)
        return operator

    def code(self, kind: str, version: int) -> int:
        if (kind, version) not in self.codes:
            number = getattr(schema().BuiltinOperator, kind)
            self.codes[kind, version] = len(self.codes)
            # The older field is one byte, in which 127 points to the newer one.
            code = schema().OperatorCodeT(min(number, 127), version=version, builtinCode=number)
            self.model.operatorCodes.append(code)
        return self.codes[kind, version]

    def tensor(self, graph: Any, value: Any, name: str, scales: Any = None) -> int:
        kind = getattr(schema().TensorType, value.dtype.name.upper())
        tensor = schema().TensorT(list(value.shape), kind, name=name, hasRank=True)
        if isinstance(value, np.ndarray):
            tensor.buffer = self.buffer(value.tobytes())
        if scales is not None:
            tensor.quantization = schema().QuantizationParametersT(
                scale=np.asarray(scales, np.float32), zeroPoint=np.zeros(len(scales), np.int64)
            )
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def buffer(self, data: bytes) -> int:
        """Equal constants share their bytes, but stay separate tensors, to be tuned apart."""
        key = hashlib.sha256(data).digest()
        if key not in self.buffers:
            self.buffers[key] = len(self.model.buffers)
            self.model.buffers.append(schema().BufferT(np.frombuffer(data, np.uint8)))
        return self.buffers[key]
