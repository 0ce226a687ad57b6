"""Counters and indices in int32 where a file has them in int64, which TFLite Micro mostly lacks."""

import collections
import copy
import dataclasses
from collections.abc import Set

import numpy as np

from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.kinds import COMPARISONS, MOVING
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import micro

# These make no integer that is larger than one they read, or than the size of a tensor.
_BOUNDED = MOVING | COMPARISONS | {"IF", "WHILE", "FILL", "RANGE", "ARG_MAX", "ARG_MIN"}
_BOUNDED |= {"ABS", "NEG", "FLOOR_DIV", "FLOOR_MOD"}
_LARGEST = 2**30  # of a constant
_LARGEST_STEP = 2**8  # of a counter, which then stays within int32 for 2**22 trips


def with_narrow_integers(file: File, fixed: Set[Key]) -> File:
    """Narrows the int64 tensors that keep an operator off Micro, unless a value could overflow.

    Those in `fixed` keep their type.
    """

    def wide(g: int, op: FileOperator) -> list[Key]:
        return [k for k in keys(g, op.inputs + op.outputs) if file.tensor(k).type == "int64"]

    uses = [(g, op, tensors) for g, op in operators_of(file) if (tensors := wide(g, op))]
    carried = groups(links(file))
    passed = (group for group in links(file) if not any(isinstance(k, str) for k in group))
    meeting = (tensors for _, op, tensors in uses if op.kind not in ("WHILE", "IF"))
    families = groups([*passed, *meeting])
    operators = collections.defaultdict[Key, list[tuple[int, FileOperator]]](list)
    for g, op, tensors in uses:
        for first in {families[key][0] for key in tensors}:
            operators[first].append((g, op))

    changed: dict[Key, FileTensor] = {}
    for first, found in operators.items():
        tensors = families[first]
        if (
            any(any(micro.problems(op, file.graphs[g])) for g, op in found)
            and fixed.isdisjoint(tensors)
            and all(_is_small(file.tensor(key)) for key in tensors)
            and all(_stays_small(g, op, file.graphs[g], carried) for g, op in found)
        ):
            changed |= {key: _narrowed(file.tensor(key)) for key in tensors}

    def with_options(g: int, graph: FileGraph) -> FileGraph:
        touched = (not changed.keys().isdisjoint(wide(g, op)) for op in graph.operators)
        found = (_in_int32(op) if t else op for op, t in zip(graph.operators, touched, strict=True))
        return dataclasses.replace(graph, operators=tuple(found))

    graphs = tuple(with_options(*item) for item in enumerate(file.graphs))
    return file._replace(graphs=graphs).with_tensors(changed)


def _is_small(tensor: FileTensor) -> bool:
    data = np.zeros(1) if tensor.data is None else tensor.data.astype(np.float64)
    return tensor.quantization is None and bool((abs(data) < _LARGEST).all())


def _stays_small(g: int, op: FileOperator, graph: FileGraph, carried: dict[Key, list[Key]]) -> bool:
    inputs = [graph.tensors[i] for i in op.inputs if i >= 0]
    if op.kind == "CAST":  # a float can be of any size, unless it is an index
        readers = graph.readers.get(op.outputs[0], ())
        return inputs[0].type != "float32" or all(r.kind == "GATHER" and p for r, p in readers)
    if op.kind not in ("ADD", "SUB", "MUL"):
        return op.kind in _BOUNDED
    if not (sizes := [abs(t.data).max(initial=0) for t in inputs if t.data is not None]):
        return False
    is_counter = (g, op.outputs[0]) in carried
    return min(sizes) <= (1 if op.kind == "MUL" else _LARGEST_STEP if is_counter else _LARGEST)


def _narrowed(tensor: FileTensor) -> FileTensor:
    data = None if tensor.data is None else tensor.data.astype(np.int32)
    return tensor._replace(type="int32", data=data)


def _in_int32(op: FileOperator) -> FileOperator:
    """Some operators repeat their tensors' types among their options."""
    table, types = copy.copy(op.options), schema().TensorType
    for field in "inDataType", "outDataType", "outType", "outputType":
        if getattr(table, field, None) == types.INT64:
            setattr(table, field, types.INT32)
    return op._replace(options=table, version=None)
