"""The float model that a quantized file stands for."""

import dataclasses
from typing import Any

import numpy as np

from nnjax._graph.operators.codes import scales
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.options import table, table_of


def in_floats(file: File) -> File:
    """Tensors and operators keep their indices."""

    def converted(graph: FileGraph) -> FileGraph:
        operators = tuple(_operator(op, graph) for op in graph.operators)
        return dataclasses.replace(
            graph, tensors=tuple(map(_tensor, graph.tensors)), operators=operators
        )

    return file._replace(graphs=tuple(map(converted, file.graphs)))


def has_scale(tensor: FileTensor) -> bool:
    return tensor.quantization is not None and bool(np.any(tensor.quantization.scale))


def real(tensor: FileTensor, codes: Any) -> Any:
    """The float32 that a tensor's values stand for."""
    if tensor.quantization is None or codes.dtype.kind == "f":
        return codes.astype(np.float32)
    steps = codes.astype(np.float32) - tensor.quantization.zero_point
    return steps * scales(tensor.quantization, codes.ndim)


def codes(type: str, quantization: Any, values: Any) -> Any:
    """The opposite of `real`. The codes are rounded and clamped, but still floats."""
    info, steps = np.iinfo(type), (values / scales(quantization, values.ndim)).round()
    return (steps + quantization.zero_point).clip(float(info.min), float(info.max))


def _tensor(tensor: FileTensor) -> FileTensor:
    if tensor.type != "float16" and not has_scale(tensor):
        return tensor
    data = None if tensor.data is None else np.asarray(real(tensor, tensor.data))
    return tensor._replace(type="float32", quantization=None, data=data, stored=None)


def _operator(op: FileOperator, graph: FileGraph) -> FileOperator:
    if op.kind in ("QUANTIZE", "DEQUANTIZE"):
        return FileOperator("CAST", op.inputs, op.outputs)
    if op.kind == "SVDF" and has_scale(graph.tensors[op.inputs[0]]):  # it ignores its activation
        return op._replace(options=table("SVDF", rank=table_of(op).rank), version=None)
    return op._replace(intermediates=(), version=None)
