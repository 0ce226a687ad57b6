"""The type and the scale of each float tensor.

Tensors that must have one scale form a group: the operands of an operator that only moves codes,
and a state on its way round a loop or from one invocation to the next.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnjax._base.checks import printable
from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._format.micro import Target, lstm_extras
from nnjax.tflite._format.options import called, table_of
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._load.program import Program, interface
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Ranges
from nnjax.tflite._quantize.rounding import Encoding

_HEADROOM = 2  # of int16, which has bits to spare for what the data did not show
_FINEST = 2**-10  # of a result's range, beside that of what it is computed from

Group = Key  # its first tensor


class Plan:
    def __init__(self, program: Program, ranges: Ranges, narrow: str, target: Target) -> None:
        self.program, self.ranges, self.narrow, self.target = program, ranges, narrow, target
        self.file = file = program.file
        self.state_ports = list(_state_ports(file))
        moved = (
            self._floats(g, op) for g, op in operators_of(file) if op.kind in forms.OF_ONE_SCALE
        )
        tensors = [(g, i) for g, graph in enumerate(file.graphs) for i in range(len(graph.tensors))]
        members = groups([*links(file), *moved, *self.state_ports, *([key] for key in tensors)])
        self._groups: dict[Key, Group] = {}
        for key in tensors:
            self._groups[key] = self._groups.setdefault(members[key][0], key)
        self._computing = [
            (g, op)
            for g, op in operators_of(file)
            if self._floats(g, op) and op.kind not in (*forms.OF_ONE_SCALE, *STRUCTURAL)
        ]
        self._carried = set(map(self._groups.__getitem__, self._carried_tensors()))
        self._wide = self._inside_cells()
        self._interest = self._of_interest()
        self._ranges = self._group_ranges(tensors)
        self._dictated: dict[tuple[Group, str], Encoding] = {}
        self._states: dict[Group, Encoding] = {}
        for g, op in self._computing:
            self._adopt_dictated_scale(g, op)
        for g, op in self._computing:
            self._settle_states(g, op)

    def type_of(self, g: int, op: FileOperator) -> str:
        """In which an operator runs: that of its result if it can."""
        possible = forms.types(op, self.file.graphs[g], self.target)
        wanted = self.narrow if op.kind == forms.LSTM else self.home(self._floats(g, op)[-1]).type
        return wanted if wanted in possible else possible[0]

    def home(self, key: Key) -> Encoding:
        """What the tensor has in the file. An operator may want another, and convert."""
        group = self._groups[key]
        type = "int16" if group in self._wide else self.narrow
        return self._states.get(group) or self.encoding(key, type)

    def encoding(self, key: Key, type: str) -> Encoding:
        group = self._groups[key]
        for given in self._states.get(group), self._dictated.get((group, type)):
            if given and given.type == type:
                return given
        room = _HEADROOM if type == "int16" and self.file.tensor(group).data is None else 1
        low, high = self._ranges[group]
        # Micro resets a resource variable to the code 0, which must therefore stand for zero.
        return Encoding.of_range(room * low, room * high, type, group in self._carried)

    def of_interest(self, key: Key) -> tuple[float, float]:
        """Beyond these bounds, nothing that reads the tensor can tell values apart."""
        return self._interest.get(self._groups[key], (-math.inf, math.inf))

    def is_source(self, key: Key) -> bool:
        """Whether values are rounded into it, and not just moved there."""
        writer = self.file.graphs[key[0]].writers.get(key[1])
        return writer is None or writer.kind not in (*forms.MOVING, *STRUCTURAL)

    def _lstm_output(self, key: Key, op: FileOperator) -> Encoding:
        """LiteRT clips a projection around the code 0."""
        if "a projection" in lstm_extras(op) and table_of(op).projClip:
            return Encoding.of_range(*self.ranges[key], self.narrow, symmetric=True)
        encoding = self.encoding(key, self.narrow)
        own = Encoding.of_range(*self.ranges.get(key, (0, 0)), self.narrow)
        return own if encoding.scale > 2 * _HEADROOM * own.scale else encoding

    def _floats(self, g: int, op: FileOperator) -> list[Key]:
        return keys(g, forms.floats(op, self.file.graphs[g]))

    def _sides(self, g: int, op: FileOperator) -> tuple[list[Group], Group]:
        """The groups that a computing operator reads, and the one that it writes."""
        *inputs, output = (self._groups[key] for key in self._floats(g, op))
        return inputs, output

    def _carried_tensors(self) -> Iterator[Key]:
        yield from (ports[0] for ports in self.state_ports)
        for g, op in operators_of(self.file):
            if op.kind == "ASSIGN_VARIABLE":
                yield g, op.inputs[1]
            elif op.kind == "WHILE":
                body = self.file.graphs[called(op)[1]]
                triples = zip(op.outputs, body.inputs, body.outputs, strict=True)
                yield from ((g, index) for index, before, after in triples if before != after)

    def _inside_cells(self) -> set[Group]:
        """Where rounding errors go round and add up, and the sums that enter there."""
        sources, results = (collections.defaultdict[Group, set[Group]](set) for _ in range(2))
        terms = collections.defaultdict[Group, set[Group]](set)
        for g, op in self._computing:
            inputs, output = self._sides(g, op)
            sources[output].update(inputs)
            if op.kind not in (*forms.PRODUCTS, "BATCH_MATMUL", forms.LSTM, "SVDF"):
                terms[output].update(inputs)
            for group in inputs:
                results[group].add(output)
        cycles = (_reached([s], sources) & _reached([s], results) for s in self._carried)
        inside = set().union(*cycles)
        # A filter over a state is a product too, and must not round each term to 8 bits.
        weighted = (self._sides(g, op) for g, op in self._computing if op.kind == "MUL")
        filters = {output for inputs, output in weighted if self._carried.intersection(inputs)}
        sums = (self._sides(g, op) for g, op in self._computing if op.kind == "SUM")
        inside.update(output for inputs, output in sums if filters.intersection(inputs))
        return inside | _reached(inside, terms)

    def _group_ranges(self, tensors: Sequence[Key]) -> dict[Group, tuple[float, float]]:
        found = dict.fromkeys(self._groups.values(), (0.0, 0.0))

        def widen(group: Group, low: float, high: float) -> None:
            found[group] = min(found[group][0], low), max(found[group][1], high)

        for key in tensors:
            tensor, graph = self.file.tensor(key), self.file.graphs[key[0]]
            widen(self._groups[key], *self.ranges.get(key, (0, 0)))
            kinds = {op.kind for op, _ in graph.readers.get(key[1], ())}
            # What is moved counts only as far as it arrives. A bound of a clip may never do.
            if tensor.data is not None and tensor.type == "float32" and kinds - forms.MOVING:
                if not np.isfinite(tensor.data).all():
                    raise ValueError(f"its constant '{printable(tensor.name)}' is not finite.")
                widen(self._groups[key], float(tensor.data.min()), float(tensor.data.max()))
        for group, (low, high) in self._interest.items():
            found[group] = max(found[group][0], low), min(found[group][1], high)
        # A runtime may abort, or compute noise, where a scale is far finer than its neighbours.
        for g, op in self._computing:
            inputs, output = self._sides(g, op)
            if op.kind in ("LOGISTIC", "LOG_SOFTMAX", "SOFTMAX", "TANH"):
                widen(inputs[0], -_FINEST, _FINEST)
            reaches = [max(-found[group][0], found[group][1]) or 1 for group in inputs]
            linear = op.kind in ("ADD", "SUB", "MEAN", "SUM", "RELU", "ABS", "LEAKY_RELU")
            if linear or op.kind in (*forms.PRODUCTS, "BATCH_MATMUL", "MUL"):
                least = _FINEST * (max(reaches) if linear else math.prod(reaches[:2]))
                if found[output][1] - found[output][0] < least:
                    widen(output, -least, least)
        return found

    def _of_interest(self) -> dict[Group, tuple[float, float]]:
        everything, found = (-math.inf, math.inf), dict[Group, tuple[float, float]]()
        uses = [(key, everything) for key in keys(0, self.file.graphs[0].outputs)]
        for g, op in operators_of(self.file):
            if op.kind not in forms.MOVING:
                tensors = op.inputs + op.outputs * (op.kind == forms.LSTM)
                uses += [
                    (key, forms.SATURATION.get(op.kind, everything)) for key in keys(g, tensors)
                ]
        for key, (low, high) in uses:
            before = found.get(group := self._groups[key], (0, 0))
            found[group] = min(before[0], low), max(before[1], high)
        return found

    def _adopt_dictated_scale(self, g: int, op: FileOperator) -> None:
        """It saves a conversion, if it covers all that the group holds."""
        _, group = self._sides(g, op)
        type, (low, high) = self.type_of(g, op), self._ranges[group]
        if (fixed := forms.FIXED.get((op.kind, type))) and op.kind != "CAST":
            info = np.iinfo(type)
            first, last = (
                fixed.scale * (code - fixed.zero_point) for code in (info.min, info.max + 1)
            )
            symmetric = group not in self._carried or not fixed.zero_point
            if symmetric and (op.kind == "LOG_SOFTMAX" or first <= low) and high <= last:
                self._dictated[group, type] = Encoding(type, fixed)

    def _settle_states(self, g: int, op: FileOperator) -> None:
        """A fused operator changes its state in place, so nothing can convert that."""
        output = g, op.outputs[0]
        if op.kind == "SVDF":
            state = g, op.inputs[-1]
            self._states[self._groups[state]] = self.encoding(state, "int16")
        elif op.kind == forms.LSTM:
            h, c = (self._groups[g, op.inputs[i]] for i in operands.states(operands.LSTM))
            reach = _HEADROOM * self.ranges.get((output, "c"), (0, 0))[1]
            power = min(max(math.ceil(math.log2(max(reach, 1))), 0), 6)  # what LiteRT takes
            self._states[c] = Encoding("int16", Quantization(2.0 ** (power - 15)))
            self._states.setdefault(h, self._lstm_output(output, op))


def _reached(starts: Iterable[Group], edges: Mapping[Group, set[Group]]) -> set[Group]:
    """By one edge or more."""
    found, pending = set[Group](), list(starts)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _state_ports(file: File) -> Iterator[list[Key]]:
    """Inputs with the outputs that may come back as them, in a step that hands its state out.

    Those are the outputs of the same name, or else all of the same shape. The first input is data,
    and so is the first output if there are more outputs than inputs of its shape.
    """
    _, (inputs, outputs) = interface(file, None)
    ports: list[dict[str, Any]] = [
        {
            name: (0, i)
            for (name, t), i in zip(side.items(), indices, strict=True)
            if t.type == "float32"
        }
        for side, indices in ((inputs, file.graphs[0].inputs), (outputs, file.graphs[0].outputs))
    ]
    named = [name for name in ports[0] if name in ports[1]]
    yield from ([ports[0][name], ports[1][name]] for name in named)
    for shape in {inputs[name].shape for name in ports[0]} if not named else ():
        later = [
            ports[0][n] for n in list(inputs)[1:] if n in ports[0] and inputs[n].shape == shape
        ]
        results = [key for name, key in ports[1].items() if outputs[name].shape == shape]
        if len(results) > len(later) and results[0] == (0, file.graphs[0].outputs[0]):
            del results[0]
        if later and results:
            yield later + results
