"""Rewrites patterns from TensorFlow's converter that cannot be lowered one operator at a time."""

import dataclasses
import functools

import numpy as np

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._load import lists
from nnjax.tflite._load.constants import Constants

_COPYING = "BROADCAST_TO", "EXPAND_DIMS", "RESHAPE"


def for_running(file: File) -> File:
    """Returns the file with all these rewrites applied. Tensors keep their indices."""
    file = with_fixed_shapes_in_loops(file)
    return file._replace(graphs=tuple(map(_float_lookups, file.graphs)))


def with_fixed_shapes_in_loops(file: File) -> File:
    """Returns the file with its lists typed, and its row writes as DYNAMIC_UPDATE_SLICE."""
    file = _typed_lists(file)
    return rewritten(file, functools.partial(_write_row, Constants(file)))


def _typed_lists(file: File) -> File:
    """Gives each TensorList, which has the type "variant" in a file, the type of its items."""
    uses = [(g, op) for g, op in operators_of(file) if op.kind.startswith(lists.PREFIX)]
    if not uses:
        return file
    # The positions, among an operator's inputs and then outputs, of the tensors with the item type.
    with_items = {"SetItem": (0, 2, 3), "GetItem": (0, 3), "Stack": (0, 2), "FromTensor": (0, 2)}
    linked = list(links(file))
    for g, op in uses:
        tensors = op.inputs + op.outputs
        positions = with_items.get(op.kind.removeprefix(lists.PREFIX), ())
        linked.append(keys(g, (i for p, i in enumerate(tensors) if p in positions)))
    changed: dict[Key, FileTensor] = {}
    for key, group in groups(linked).items():
        if not isinstance(key, str) and file.tensor(key).type == "variant":
            tensors_of_group = (file.tensor(k) for k in group if not isinstance(k, str))
            if item := next((t for t in tensors_of_group if not t.problem), None):
                changed[key] = file.tensor(key)._replace(
                    type=item.type, quantization=item.quantization, problem=None, stored=None
                )
    return file.with_tensors(changed)


def _write_row(constants: Constants, draft: Draft, op: FileOperator) -> None:
    """Replaces CONCATENATION(a[:i], row, a[i + 1:]) by a DYNAMIC_UPDATE_SLICE.

    The converter writes one row of a loop's output that way. JAX cannot trace it, since the shapes
    of the two slices change with i.
    """
    if op.kind != "CONCATENATION" or len(op.inputs) != 3 or getattr(op.options, "axis", None):
        return

    def made_by(index: int, *kinds: str) -> tuple[int, ...]:
        """Returns the inputs of the tensor's producer if that is one of `kinds`, or else ()."""
        producer = draft.old.writers.get(index)
        return producer.inputs if producer is not None and producer.kind in kinds else ()

    def all_equal(index: int, value: int, depth: int = 0) -> bool:
        """Returns whether all elements are known to be `value`, even if the length is unknown."""
        if index >= 0 and (known := constants.value((draft.index, index))) is not None:
            return bool(np.all(known == value))
        parts = made_by(index, "CONCATENATION", "PACK") or made_by(index, "FILL")[1:]
        parts = parts or made_by(index, *_COPYING)[:1]
        return bool(parts) and depth < 4 and all(all_equal(p, value, depth + 1) for p in parts)

    def first_entry(index: int, others: int) -> int | None:
        """Returns the tensor for a vector's first entry, or None unless the rest are `others`."""
        parts = made_by(index, "CONCATENATION", "PACK") or (index,)
        if not all(all_equal(part, others) for part in parts[1:]):
            return None
        return (made_by(parts[0], *_COPYING) or parts)[0]

    head, tail = made_by(op.inputs[0], "SLICE"), made_by(op.inputs[2], "SLICE")
    if len(head) != 3 or len(tail) != 3 or head[0] != tail[0] or len(op.outputs) != 1:
        return
    start, after = first_entry(head[2], -1), first_entry(tail[1], 0)
    if start is None or after is None or not (all_equal(head[1], 0) and all_equal(tail[2], -1)):
        return
    terms = made_by(after, "ADD")
    if len(terms) == 2 and start in terms and all_equal(sum(terms) - start, 1):
        # The head's size is [i, -1, ...] and its start is all zeros, so this is [i, 0, ...].
        corner = draft.emit("MAXIMUM", [head[2], head[1]], draft.like(head[2], "corner"))
        draft.emit("DYNAMIC_UPDATE_SLICE", [head[0], op.inputs[1], corner], op.outputs[0])


def _float_lookups(graph: FileGraph) -> FileGraph:
    """Makes the GATHER of each hybrid embedding give float32, so that its table can be trained.

    A file has such an embedding as a GATHER of codes, followed by DEQUANTIZE.
    """
    used_as_codes = set(graph.outputs)
    used_as_codes.update(i for op in graph.operators if op.kind != "DEQUANTIZE" for i in op.inputs)
    tensors = list(graph.tensors)
    for op in graph.operators:
        if op.kind == "GATHER" and op.inputs and len(op.outputs) == 1:
            table = tensors[op.inputs[0]]
            (index,) = op.outputs
            coded = table.quantization and table.quantization == tensors[index].quantization
            if coded and table.data is not None and index not in used_as_codes:
                tensors[index] = tensors[index]._replace(type="float32", quantization=None)
    return dataclasses.replace(graph, tensors=tuple(tensors))
