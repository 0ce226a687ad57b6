"""Gives each part of a packed state its own variable, and so its own scale.

Many models keep h and c, or the caches of several layers, in one tensor. They slice it at the start
of a step, and concatenate the new parts at the end. To find the parts, each element of the variable
gets a numeric label, which is followed through those operators.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from nnjax.tflite._format import variables
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import File, FileOperator
from nnjax.tflite._format.links import accesses
from nnjax.tflite._format.options import called
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._quantize.rearranging import moved, rearranged

_MOST_LABELS = 2**24  # float32 holds whole numbers exactly up to here


class _Packed(NamedTuple):
    """A variable that is initialized once, and read once and written once in each invocation."""

    name: str
    read: FileOperator
    write: FileOperator
    setup: int  # the subgraph that initializes it
    first: FileOperator  # the assignment in that subgraph


class _Part(NamedTuple):
    places: np.ndarray  # the positions of its elements in the flattened variable
    after: int  # the tensor that holds its next value
    before: list[int]  # the tensors that hold its present value


def with_unpacked_states(file: File) -> File:
    for name in dict.fromkeys(name for name, _, _ in accesses(file)):
        if (packed := _packed(file, name)) and len(parts := _parts(file, packed)) > 1:
            file = pruned(_unpacked(file, packed, parts))
    return file


def _packed(file: File, name: str) -> _Packed | None:
    """Returns a variable's accesses, or None unless its next value comes from a rearrangement."""
    found = [(g, op) for other, g, op in accesses(file) if other == name]
    main = file.graphs[0]
    setups = {i for op in main.operators for i in _setups(op)}
    if [op.kind for _, op in found] != ["READ_VARIABLE", "ASSIGN_VARIABLE", "ASSIGN_VARIABLE"]:
        return None
    (_, read), (g, write), (setup, first) = found
    initial = file.tensor((setup, first.inputs[1]))
    writer = main.writers.get(write.inputs[1])
    is_plain = not g and setup in setups and initial.data is not None and initial.type == "float32"
    is_packed = is_plain and writer is not None and moved(writer, main)
    return _Packed(name, read, write, setup, first) if is_packed else None


def _setups(op: FileOperator) -> list[int]:
    return called(op) if op.kind == "CALL_ONCE" else []


class _Labels:
    """Labels the elements of the tensors that are cut from the state or joined into the next.

    The variable's own elements are numbered from 0, and those of other tensors follow.
    """

    def __init__(self, file: File, packed: _Packed) -> None:
        self.of = dict[int, np.ndarray]()  # by tensor
        self._count = 0
        graph, constants = file.graphs[0], Constants(file)
        self._start(packed.read.outputs[0], graph.tensors[packed.read.outputs[0]].shape)
        self.size = self._count  # of the variable

        joined = {packed.write.inputs[1]}  # the tensors whose elements may become the next state
        for op in reversed(graph.operators):
            joined.update(() if joined.isdisjoint(op.outputs) else moved(op, graph))
        for op in graph.operators:
            inputs = moved(op, graph)
            if inputs and (not joined.isdisjoint(op.outputs) or all(map(self.is_state, inputs))):
                for index in (index for index in inputs if index not in self.of):
                    self._start(index, graph.tensors[index].shape)
                results = rearranged(constants, 0, op, {index: self.of[index] for index in inputs})
                self.of |= zip(op.outputs, results, strict=True)
        self.are_exact = self._count <= _MOST_LABELS

    def _start(self, index: int, shape: tuple[int, ...]) -> None:
        start, self._count = self._count, self._count + math.prod(shape)
        self.of[index] = np.arange(start, self._count).astype(np.float32).reshape(shape)

    def is_state(self, index: int) -> bool:
        """Whether all of a tensor's elements are copied from the variable's present value."""
        return index in self.of and bool((self.of[index] < self.size).all())


def _parts(file: File, packed: _Packed) -> list[_Part]:
    """Returns the parts into which the variable can be split.

    This walks back from the model's outputs and side effects. It stops at each piece of the state
    whose next value is a tensor of its own. If the walk reaches the whole variable, there are no
    parts.
    """
    graph = file.graphs[0]
    labels = _Labels(file, packed)
    # For each sequence of labels, the first tensor that holds it.
    holders = {a.tobytes(): index for index, a in reversed(labels.of.items())}
    following = labels.of[packed.write.inputs[1]].ravel()  # the labels of the next state
    parts = dict[bytes, _Part]()
    has_effects = (op for op in graph.operators if not op.outputs or called(op))
    pending = [
        *graph.outputs,
        *(i for op in has_effects if op is not packed.write for i in op.inputs),
    ]
    seen = set[int]()
    while pending:
        if (index := pending.pop()) == packed.read.outputs[0] or not labels.are_exact:
            return []
        if index in seen or index not in graph.writers:
            continue
        seen.add(index)
        places = (
            labels.of[index].astype(int).ravel() if labels.is_state(index) else np.zeros(0, int)
        )
        if places.size and (after := holders.get(following[places].tobytes())) is not None:
            parts.setdefault(places.tobytes(), _Part(places, after, [])).before.append(index)
            pending.append(after)
        else:
            pending += graph.writers[index].inputs
    return sorted(parts.values(), key=lambda part: part.places[0])


def _unpacked(file: File, packed: _Packed, parts: list[_Part]) -> File:
    """Returns the file with one variable for each part, in place of the packed variable."""
    main, setup = Draft(0, file.graphs[0]), Draft(packed.setup, file.graphs[packed.setup])
    setup.operators = [op for op in setup.old.operators if op is not packed.first]
    values = np.asarray(setup.tensors[packed.first.inputs[1]].data).ravel()
    replaced = {index for part in parts for index in part.before}
    shapes = [main.tensors[part.before[0]].shape for part in parts]
    handles = []
    for op in main.old.operators:
        if op is packed.read:
            for number, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
                name, data = f"{packed.name}/{number}", values[part.places]
                first = setup.constant(data.reshape(shape), np.float32, f"{name}/initial")
                variables.assign(setup, variables.handle(setup, name), first)
                handles.append(variables.handle(main, name))
                value = main.emit("READ_VARIABLE", handles[-1:], part.before[0])
                main.tensors[value] = main.tensors[value]._replace(name=name)
                for index in part.before[1:]:
                    main.reshape(value, index)
        elif op is packed.write:
            for handle, part, shape in zip(handles, parts, shapes, strict=True):
                variables.assign(main, handle, main.reshaped(part.after, shape))
        else:
            unused = functools.partial(main.like, suffix="packed")
            outputs = tuple(unused(i) if i in replaced else i for i in op.outputs)
            main.operators.append(op._replace(outputs=outputs))
    graphs = {0: main.finish(), packed.setup: setup.finish()}
    return file._replace(graphs=tuple(graphs.get(*item) for item in enumerate(file.graphs)))
