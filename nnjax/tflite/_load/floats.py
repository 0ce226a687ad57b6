"""Dequantizes a file or a tensor, and quantizes real values back to codes."""

import dataclasses
from typing import Any

import numpy as np

from nnjax._graph.operators.codes import scales
from nnjax._numerics.rounding import nearest_steps
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.options import table, table_of


def in_floats(file: File) -> File:
    """Returns the file with all quantized and float16 tensors as float32.

    Tensors and operators keep their indices, so the two files can be used side by side.
    """

    def converted(graph: FileGraph) -> FileGraph:
        operators = tuple(_operator(op, graph) for op in graph.operators)
        return dataclasses.replace(
            graph, tensors=tuple(map(_tensor, graph.tensors)), operators=operators
        )

    return file._replace(graphs=tuple(map(converted, file.graphs)))


def has_scale(tensor: FileTensor) -> bool:
    """Returns whether the tensor is quantized with a scale that is not all zeros."""
    return tensor.quantization is not None and bool(np.any(tensor.quantization.scale))


def real(tensor: FileTensor, codes: Any) -> Any:
    """Returns the float32 values that the tensor's `codes` stand for. Floats are only cast."""
    if tensor.quantization is None or codes.dtype.kind == "f":
        return codes.astype(np.float32)
    steps = codes.astype(np.float32) - tensor.quantization.zero_point
    return steps * scales(tensor.quantization, codes.ndim)


def codes(type: str, quantization: Any, values: Any) -> Any:
    """Returns the codes of this type for real `values`: rounded and clamped, but still floats."""
    info = np.iinfo(type)
    zero_point = quantization.zero_point
    low, high = float(info.min - zero_point), float(info.max - zero_point)
    return nearest_steps(values, scales(quantization, values.ndim), low, high) + zero_point


def _tensor(tensor: FileTensor) -> FileTensor:
    if tensor.type != "float16" and not has_scale(tensor):
        return tensor
    data = None if tensor.data is None else np.asarray(real(tensor, tensor.data))
    return tensor._replace(type="float32", quantization=None, data=data, stored=None)


def _operator(op: FileOperator, graph: FileGraph) -> FileOperator:
    if op.kind in ("QUANTIZE", "DEQUANTIZE"):
        return FileOperator("CAST", op.inputs, op.outputs)
    if op.kind == "SVDF" and has_scale(graph.tensors[op.inputs[0]]):
        # The integer SVDF ignores its activation, so the float one must have none.
        return op._replace(options=table("SVDF", rank=table_of(op).rank), version=None)
    return op._replace(intermediates=(), version=None)
