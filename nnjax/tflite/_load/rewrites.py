"""Patterns that converters write, and that cannot be lowered one operator at a time."""

import dataclasses

import numpy as np

from nnjax.tflite._format.graph import File, FileGraph, FileOperator


def for_running(file: File) -> File:
    """Tensors keep their indices."""
    return file._replace(graphs=tuple(map(_rewrite, file.graphs)))


def _rewrite(graph: FileGraph) -> FileGraph:
    operators = tuple(_put_rows(op, graph) or op for op in graph.operators)
    return _float_lookups(dataclasses.replace(graph, operators=operators))


def _put_rows(op: FileOperator, graph: FileGraph) -> FileOperator | None:
    """A loop writes one row as CONCATENATION(a[:i], row, a[i + 1:]), whose parts change shape."""
    if op.kind != "CONCATENATION" or len(op.inputs) != 3 or getattr(op.options, "axis", None):
        return None

    def made_by(index: int, *kinds: str) -> tuple[int, ...]:
        producer = graph.writers.get(index)
        return producer.inputs if producer is not None and producer.kind in kinds else ()

    def all_equal(index: int, value: int) -> bool:
        data = graph.tensors[index].data
        return data is not None and bool(np.all(data == value))

    def first_entry(index: int, others: int) -> int | None:
        """The scalar at the head of a vector, whose other entries must be `others`."""
        parts = made_by(index, "CONCATENATION", "PACK") or (index,)
        if not all(all_equal(part, others) for part in parts[1:]):
            return None
        return (made_by(parts[0], "RESHAPE", "EXPAND_DIMS") or parts)[0]

    head, tail = made_by(op.inputs[0], "SLICE"), made_by(op.inputs[2], "SLICE")
    if len(head) != 3 or len(tail) != 3 or head[0] != tail[0]:
        return None
    start, after = first_entry(head[2], -1), first_entry(tail[1], 0)
    if start is None or after is None or not (all_equal(head[1], 0) and all_equal(tail[2], -1)):
        return None
    terms = made_by(after, "ADD")
    if len(terms) != 2 or start not in terms or not all_equal(sum(terms) - start, 1):
        return None
    return FileOperator("PUT_ROWS", (head[0], op.inputs[1], start), op.outputs)


def _float_lookups(graph: FileGraph) -> FileGraph:
    """A hybrid embedding is GATHER of codes, then DEQUANTIZE. It trains as a GATHER of floats."""
    used_as_codes = set(graph.outputs)
    used_as_codes.update(i for op in graph.operators if op.kind != "DEQUANTIZE" for i in op.inputs)
    tensors = list(graph.tensors)
    for op in graph.operators:
        if op.kind == "GATHER" and op.inputs and len(op.outputs) == 1:
            table, (index,) = tensors[op.inputs[0]], op.outputs
            coded = table.quantization and table.quantization == tensors[index].quantization
            if coded and table.data is not None and index not in used_as_codes:
                tensors[index] = tensors[index]._replace(type="float32", quantization=None)
    return dataclasses.replace(graph, tensors=tuple(tensors))
