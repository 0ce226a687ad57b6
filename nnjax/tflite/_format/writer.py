"""Serializing a `File` to the bytes of a `.tflite` file."""

import copy
import hashlib

import numpy as np

from nnjax.tflite._format.archive import with_archive_of
from nnjax.tflite._format.graph import CUSTOM, MAX_BYTES, File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.schema import SchemaObject, pack, schema

_SCHEMA_VERSION = 3


def serialize(file: File) -> bytes:
    """Returns the file's bytes. Every operator needs a version: see `_targets/writing.py`."""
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


def _by_name(tensors: dict[str, int]) -> list[SchemaObject]:
    return [schema().TensorMapT(*item) for item in tensors.items()]


class _Writer:
    """Converts records to the schema's objects, and collects the operator codes and buffers."""

    def __init__(self) -> None:
        self.codes: list[SchemaObject] = []
        self.buffers = [schema().BufferT()]
        self._code_indices: dict[tuple[str, int], int] = {}
        self._buffer_indices: dict[bytes, int] = {}

    def graph(self, graph: FileGraph) -> SchemaObject:
        tensors = [self.tensor(tensor) for tensor in graph.tensors]
        operators = [self.operator(op) for op in graph.operators]
        return schema().SubGraphT(
            tensors, graph.inputs, graph.outputs, operators, graph.name or None
        )

    def operator(self, op: FileOperator) -> SchemaObject:
        assert op.version is not None
        result = copy.copy(op.stored) or schema().OperatorT()
        result.opcodeIndex = self.code(op.kind, op.version)
        result.inputs, result.outputs = op.inputs, op.outputs
        result.intermediates, result.builtinOptions = op.intermediates or None, op.options
        table = "NONE" if op.options is None else type(op.options).__name__.removesuffix("T")
        result.builtinOptionsType = getattr(schema().BuiltinOptions, table)
        return result

    def code(self, kind: str, version: int) -> int:
        """Returns the index of the operator code for this kind and version, and adds it if new."""
        if (kind, version) not in self._code_indices:
            name = kind.removeprefix(CUSTOM) if kind.startswith(CUSTOM) else None
            number = getattr(schema().BuiltinOperator, "CUSTOM" if name else kind)
            self._code_indices[kind, version] = len(self.codes)
            # `deprecated_builtin_code` is one byte, in which 127 means "see `builtin_code`".
            self.codes.append(schema().OperatorCodeT(min(number, 127), name, version, number))
        return self._code_indices[kind, version]

    def tensor(self, tensor: FileTensor) -> SchemaObject:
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
        """Returns the index of a buffer that holds `data`, and adds one if there is none.

        Equal constants share a buffer, but remain separate tensors so that they can be fine-tuned
        separately.
        """
        key = hashlib.sha256(data).digest()
        if key not in self._buffer_indices:
            self._buffer_indices[key] = len(self.buffers)
            self.buffers.append(schema().BufferT(np.frombuffer(data, np.uint8)))
        return self._buffer_indices[key]
