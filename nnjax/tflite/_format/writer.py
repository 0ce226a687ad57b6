"""From a file's graphs to its bytes."""

import copy
import hashlib
from typing import Any

import numpy as np

from nnjax.tflite._format import metadata, reader
from nnjax.tflite._format.archive import with_archive_of
from nnjax.tflite._format.graph import CUSTOM, MAX_BYTES, File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.schema import pack, schema
from nnjax.tflite._format.versions import version

_SCHEMA_VERSION = 3


def reread(file: File) -> File:
    """What reading a rewritten file would give, once it is saved with its metadata refreshed."""
    return reader.parse(serialize(metadata.refreshed(file)))


def serialize(file: File) -> bytes:
    writer = _Writer()
    model = schema().ModelT(_SCHEMA_VERSION, writer.codes, [], file.description, writer.buffers)
    model.subgraphs = [writer.graph(graph) for graph in file.graphs]
    model.metadata = [schema().MetadataT(name, writer.buffer(data)) for name, data in file.metadata]
    model.signatureDefs = [
        schema().SignatureDefT(*map(_by_name, sides), key, subgraphIndex=graph)
        for key, (graph, *sides) in file.signatures.items()
    ]
    if (size := sum(len(buffer.data) for buffer in writer.buffers[1:])) > MAX_BYTES:
        raise ValueError(f"The weights take {size:,} bytes, but a .tflite file holds 2 GiB.")
    return with_archive_of(file.content, pack(model))


def _by_name(tensors: dict[str, int]) -> list[Any]:
    return [schema().TensorMapT(*item) for item in tensors.items()]


class _Writer:
    def __init__(self) -> None:
        self.codes: list[Any] = []
        self.buffers = [schema().BufferT()]
        self._code_indices: dict[tuple[str, int], int] = {}
        self._buffer_indices: dict[bytes, int] = {}

    def graph(self, graph: FileGraph) -> Any:
        tensors = [self.tensor(tensor) for tensor in graph.tensors]
        operators = [self.operator(op, graph) for op in graph.operators]
        return schema().SubGraphT(
            tensors, graph.inputs, graph.outputs, operators, graph.name or None
        )

    def operator(self, op: FileOperator, graph: FileGraph) -> Any:
        result = copy.copy(op.stored) or schema().OperatorT()
        result.opcodeIndex = self.code(op.kind, op.version or version(op, graph))
        result.inputs, result.outputs = op.inputs, op.outputs
        result.intermediates, result.builtinOptions = op.intermediates or None, op.options
        table = "NONE" if op.options is None else type(op.options).__name__.removesuffix("T")
        result.builtinOptionsType = getattr(schema().BuiltinOptions, table)
        return result

    def code(self, kind: str, version: int) -> int:
        if (kind, version) not in self._code_indices:
            name = kind.removeprefix(CUSTOM) if kind.startswith(CUSTOM) else None
            number = getattr(schema().BuiltinOperator, "CUSTOM" if name else kind)
            self._code_indices[kind, version] = len(self.codes)
            # The older field is one byte, in which 127 points to the newer one.
            self.codes.append(schema().OperatorCodeT(min(number, 127), name, version, number))
        return self._code_indices[kind, version]

    def tensor(self, tensor: FileTensor) -> Any:
        result = copy.copy(tensor.stored) or schema().TensorT(hasRank=True)
        result.name, result.shape, result.isVariable = tensor.name, tensor.shape, tensor.variable
        result.type = getattr(schema().TensorType, tensor.type.upper(), result.type)
        result.buffer = 0 if tensor.data is None else self.buffer(tensor.data.tobytes())
        sizes = [-1 if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
        result.shapeSignature = sizes if tensor.open_axes else None
        if tensor.quantization is not None:
            scale, zero_point, axis = tensor.quantization
            q = copy.copy(result.quantization) or schema().QuantizationParametersT()
            q.scale = np.array(scale, np.float32, ndmin=1)
            q.zeroPoint, q.quantizedDimension = np.full(len(q.scale), zero_point), axis or 0
            result.quantization = q
        return result

    def buffer(self, data: bytes) -> int:
        """Equal constants share their bytes, but stay separate tensors, to be tuned apart."""
        key = hashlib.sha256(data).digest()
        if key not in self._buffer_indices:
            self._buffer_indices[key] = len(self.buffers)
            self.buffers.append(schema().BufferT(np.frombuffer(data, np.uint8)))
        return self._buffer_indices[key]
