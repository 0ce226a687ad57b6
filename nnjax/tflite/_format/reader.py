"""Reading a `.tflite` file into the records of `graph.py`, with checks of its indices and sizes."""

import itertools
import math
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnjax._base.checks import printable
from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import (
    CUSTOM,
    MAX_BYTES,
    MAX_TABLES,
    File,
    FileGraph,
    FileOperator,
    FileSignature,
    FileTensor,
    at,
)
from nnjax.tflite._format.schema import SchemaObject, names, schema

_DTYPES = "float32", "float16", "int32", "uint8", "int64", "bool", "int16", "int8"


def read(path: str | os.PathLike[str]) -> File:
    """Reads a file. The message of a `ValueError` calls the file "it", for the caller to name."""
    schema()
    with open(os.fspath(path), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ValueError("it is larger than the limit of 2 GiB.")
        content = file.read(8)
        if content[4:] == b"TFL3":
            content += file.read()
        elif content == b"version ":
            raise ValueError("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
        elif content:
            raise ValueError(
                f"it is not a TFLite model: it starts with {content!r}, without TFL3."
                + " It may be an ONNX file. For those there is nnjax.onnx.load, and the commands "
                "need a name that ends in .onnx." * content.startswith(b"\x08")
            )
        else:
            raise ValueError("it is empty.")
    return parse(content)


def parse(content: bytes) -> File:
    model = unpack(content)
    if not model.subgraphs:
        raise ValueError("it has no subgraph.")
    graphs = tuple(_graph(model, graph, f"subgraph {i}") for i, graph in enumerate(model.subgraphs))
    signatures = {text(s.signatureKey): _signature(s, graphs) for s in model.signatureDefs or ()}
    metadata = tuple(
        (text(entry.name), _bytes(model, entry.buffer)) for entry in model.metadata or ()
    )
    return File(graphs, signatures, text(model.description), metadata, content)


def _bytes(model: SchemaObject, buffer: int) -> bytes:
    data = at(model.buffers, buffer, "its metadata", "buffer").data
    return b"" if data is None else bytes(data)


def unpack(content: bytes) -> SchemaObject:
    """Returns the schema's `ModelT`, with every buffer's data inside it."""
    try:
        root = schema().Model.GetRootAs(content, 0)
        small = all(count <= MAX_TABLES for count in itertools.accumulate(_table_counts(root)))
        model = schema().ModelT.InitFromObj(root) if small else None
    except (
        struct.error,
        ValueError,
        TypeError,
        IndexError,
        OverflowError,
        AttributeError,
    ) as error:
        raise ValueError(f"it is truncated or damaged ({error}).") from None
    if model is None:
        raise ValueError(
            f"it is damaged, or has over {MAX_TABLES:,} tensors, operators and buffers."
        )
    for i, buffer in enumerate(model.buffers or ()):
        if buffer.offset > 1:  # the data lies after the flatbuffer
            if buffer.offset + buffer.size > len(content):
                raise ValueError(f"it is truncated: buffer {i} lies past its end.")
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def _table_counts(root: SchemaObject) -> Iterator[int]:
    """Yields counts whose sum is the number of tables that unpacking the file would create.

    Tables may share their vectors, so a small file can unpack to a huge number of objects.
    """
    yield root.SubgraphsLength() + root.BuffersLength() + root.OperatorCodesLength()
    yield root.SignatureDefsLength() + root.MetadataLength()
    for signature in map(root.SignatureDefs, range(root.SignatureDefsLength())):
        yield signature.InputsLength() + signature.OutputsLength()
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        yield graph.TensorsLength() + graph.OperatorsLength()
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            sparsity = tensor.Sparsity()
            yield tensor.VariantTensorsLength() + (sparsity.DimMetadataLength() if sparsity else 0)


def text(raw: bytes | str | None) -> str:
    return raw.decode(errors="backslashreplace") if isinstance(raw, bytes) else raw or ""


def listed(vector: ArrayLike | None) -> list[Any]:
    """Returns one of the schema's vectors as a list. An absent vector gives an empty list."""
    return [] if vector is None else np.asarray(vector).tolist()


def _graph(model: SchemaObject, graph: SchemaObject, where: str) -> FileGraph:
    tensors = tuple(
        _tensor(model, tensor, f"tensor {i} of {where}")
        for i, tensor in enumerate(graph.tensors or ())
    )

    def indices(vector: ArrayLike | None, where: str, optional: bool = False) -> tuple[int, ...]:
        for index in listed(vector):
            if not (optional and index == -1):
                at(tensors, index, where, "tensor")
        return tuple(listed(vector))

    def operator(op: SchemaObject, where: str) -> FileOperator:
        code = at(model.operatorCodes, op.opcodeIndex, where, "operator code")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = names("BuiltinOperator").get(number, f"operator code {number}")
        return FileOperator(
            CUSTOM + printable(text(code.customCode)) if kind == "CUSTOM" else kind,
            indices(op.inputs, where, optional=True),
            indices(op.outputs, where),
            op.builtinOptions,
            indices(op.intermediates, where),
            code.version,
            op,
        )

    operators = (
        operator(op, f"operator {i} of {where}") for i, op in enumerate(graph.operators or ())
    )
    sides = indices(graph.inputs, where), indices(graph.outputs, where)
    return FileGraph(tensors, tuple(operators), *sides, text(graph.name))


def _tensor(model: SchemaObject, tensor: SchemaObject, where: str) -> FileTensor:
    kind = names("TensorType").get(tensor.type, "unknown").lower()
    shape = tuple(listed(tensor.shape))
    itemsize = np.dtype(kind).itemsize if kind in _DTYPES else 1
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise ValueError(f"{where} has the shape {list(shape[:33])}, which is not valid.")
    if math.prod(filter(None, shape)) * itemsize > MAX_BYTES:
        raise ValueError(f"{where} has the shape {list(shape)}, over the limit of 2 GiB.")

    problem, data = None, None
    raw = at(model.buffers, tensor.buffer, where, "buffer").data if tensor.buffer else None
    if kind not in (*_DTYPES, "resource"):
        problem = f"{kind} tensors"
    elif tensor.sparsity is not None or getattr(tensor, "externalBuffer", None):
        problem = "sparse or external tensors"
    elif raw is not None and len(raw) and kind != "resource" and not tensor.isVariable:
        if len(raw) != math.prod(shape) * itemsize:
            raise ValueError(
                f"{where} is {kind}{list(shape)}, but its buffer has {len(raw)} bytes."
            )
        data = np.frombuffer(raw, kind).reshape(shape)

    quantization, q = None, tensor.quantization
    if kind in ("int8", "uint8", "int16", "int32", "int64") and q and (scales := listed(q.scale)):
        zero_points = set(listed(q.zeroPoint)) or {0}
        zero_point, info = min(zero_points), np.iinfo(kind)
        if (
            not all(0 <= scale < math.inf for scale in scales)
            or not info.min <= zero_point <= info.max
        ):
            raise ValueError(f"{where} has a scale or a zero point that is out of range.")
        if len(zero_points) > 1 or q.detailsType:
            problem = "block quantization, or a zero point for each channel"
        axis = None if len(scales) == 1 else q.quantizedDimension if len(shape) > 1 else 0
        if axis is not None and at(shape, axis, where, "axis") != len(scales):
            raise ValueError(f"{where} has {len(scales)} scales, for an axis of {shape[axis]}.")
        quantization = Quantization(scales[0] if axis is None else tuple(scales), zero_point, axis)
    open_axes = frozenset(i for i, size in enumerate(listed(tensor.shapeSignature)) if size < 0)
    return FileTensor(
        text(tensor.name),
        kind,
        shape,
        quantization,
        data,
        tensor.isVariable,
        open_axes,
        problem,
        tensor,
    )


def _signature(signature: SchemaObject, graphs: Sequence[FileGraph]) -> FileSignature:
    at(graphs, signature.subgraphIndex, "a signature", "subgraph")
    inputs, outputs = (
        {text(entry.name): entry.tensorIndex for entry in entries or ()}
        for entries in (signature.inputs, signature.outputs)
    )
    return FileSignature(signature.subgraphIndex, inputs, outputs)
