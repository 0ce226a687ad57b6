"""Turns a float input that holds token ids, as for Keras's `Embedding`, into an int32 input."""

import numpy as np

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._targets.operators import COMPARISONS

_REARRANGING = set(
    """EXPAND_DIMS GATHER RESHAPE REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE
    UNPACK""".split()  # noqa: SIM905
)


def with_integer_ids(file: File) -> tuple[File, list[int]]:
    """Retypes each float input that is cast to integers, and otherwise needs no float values.

    Such an input may also be rearranged, or compared with constants. Returns the new file, and the
    positions of those inputs.
    """
    graph = file.graphs[0]
    found = {p: ids for p, index in enumerate(graph.inputs) if (ids := _ids(graph, index))}
    draft = Draft(0, graph)
    changed = set[int]().union(*found.values())
    for index in changed:
        draft.tensors[index] = draft.tensors[index]._replace(type="int32", stored=None)
    for op in graph.operators:
        if not changed.isdisjoint(op.inputs):
            inputs = tuple(
                _integer_bound(draft, op, position) if draft.tensors[i].type == "float32" else i
                for position, i in enumerate(op.inputs)
            )
            table = None if op.kind == "CAST" else op.options
            op = op._replace(inputs=inputs, options=table, version=None)
        draft.operators.append(op)
    return file._replace(graphs=(draft.finish(), *file.graphs[1:])), list(found)


def _integer_bound(draft: Draft, op: FileOperator, position: int) -> int:
    """Returns an int32 constant to replace the float one that a comparison has at `position`.

    For whole numbers, `ids > 0.5` is `ids > 0`, and `ids >= 0.5` is `ids >= 1`.
    """
    is_down = (op.kind in ("GREATER", "LESS_EQUAL")) == bool(position)
    values = np.asarray(draft.tensors[op.inputs[position]].data)
    return draft.constant(np.floor(values) if is_down else np.ceil(values))


def _ids(graph: FileGraph, start: int) -> list[int]:
    """Returns the input `start` and its rearranged copies if it holds ids, or else nothing."""
    found = [start]
    is_cast = False
    for index in found:
        if graph.tensors[index].type != "float32" or index in graph.outputs:
            return []
        for op, _ in graph.readers.get(index, ()):
            if op.kind in _REARRANGING:
                found += op.outputs
            elif op.kind == "CAST" and graph.tensors[op.outputs[0]].type in ("int32", "int64"):
                is_cast = True
            elif not _is_indifferent(
                op, [graph.tensors[i] for i in op.inputs if i != index], graph
            ):
                return []
    return found if is_cast else []


def _is_indifferent(op: FileOperator, others: list[FileTensor], graph: FileGraph) -> bool:
    """Whether an operator gives the same result for whole numbers in int32 as in float32."""
    if op.kind in COMPARISONS:
        return all(t.data is not None and _can_compare(op, t.data) for t in others)
    return op.kind == "SHAPE" or (op.kind, graph.tensors[op.outputs[0]].type) == ("CAST", "bool")


def _can_compare(op: FileOperator, values: np.ndarray) -> bool:
    is_order = op.kind not in ("EQUAL", "NOT_EQUAL")
    return bool(((is_order | (values == values.round())) & (abs(values) < 2**31)).all())
