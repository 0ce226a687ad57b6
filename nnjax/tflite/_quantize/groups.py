"""The groups of tensors that must have one scale, and which of them are int16 in an int8 model.

A group holds the operands of an operator that only moves codes, and a state on its way round a
loop or from one invocation to the next.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.ports import FilePorts
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._format.options import called
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Ranges

Group = Key  # its first tensor


class Computation(NamedTuple):
    """An operator from some groups to another."""

    graph: int
    op: FileOperator
    inputs: list[Group]
    output: Group


class Groups:
    def __init__(self, file: File, state_pairs: list[list[Key]]) -> None:
        self.state_pairs = state_pairs
        floats = [
            (g, op, keys(g, forms.floats(op, file.graphs[g]))) for g, op in operators_of(file)
        ]
        moved = (operands for _, op, operands in floats if op.kind in forms.OF_ONE_SCALE)
        tensors = [(g, i) for g, graph in enumerate(file.graphs) for i in range(len(graph.tensors))]
        members = groups([*links(file), *moved, *self.state_pairs, *([key] for key in tensors)])
        self.of: dict[Key, Group] = {}
        for key in tensors:
            self.of[key] = self.of.setdefault(members[key][0], key)
        self.computations = [
            Computation(g, op, [self.of[key] for key in operands[:-1]], self.of[operands[-1]])
            for g, op, operands in floats
            if operands and op.kind not in (*forms.OF_ONE_SCALE, *STRUCTURAL)
        ]
        self.carried = {self.of[key] for key in itertools.chain(_carried(file), *self.state_pairs)}
        self.wide = self._wide()

    def _wide(self) -> set[Group]:
        """Returns the groups that are int16 in an int8 model, since 8 bits would lose too much."""
        everything = self.computations
        sources, results = _edges(everything), _edges(everything, forward=True)
        # In a cell, rounding errors go round and add up.
        found = set[Group]().union(
            *(_reached([s], sources) & _reached([s], results) for s in self.carried)
        )
        # A filter over a state is a product too, and must not round each term.
        factors = [c for c in everything if c.op.kind == "MUL"]
        filters = {c.output for c in factors if self.carried.intersection(c.inputs)}
        found |= {c.output for c in everything if c.op.kind == "SUM" and filters & {*c.inputs}}
        # What a steep function gives spans many octaves, until it has been multiplied back.
        steep = {c.output for c in everything if c.op.kind in forms.STEEP}
        plain = [c for c in everything if c.op.kind not in forms.WITH_WEIGHTS]
        found |= steep | _reached(steep, _edges(factors, forward=True))
        found |= {c.output for c in plain if steep.intersection(c.inputs)}
        return found | _reached(found, _edges(plain))


def _edges(computations: Iterable[Computation], forward: bool = False) -> dict[Group, set[Group]]:
    found = collections.defaultdict[Group, set[Group]](set)
    for _, _, inputs, output in computations:
        for group in inputs:
            found[group if forward else output].add(output if forward else group)
    return found


def _reached(starts: Iterable[Group], edges: Mapping[Group, set[Group]]) -> set[Group]:
    """Returns the groups that one edge or more lead to."""
    found, pending = set[Group](), list(starts)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _carried(file: File) -> Iterator[Key]:
    for g, op in operators_of(file):
        if op.kind == "ASSIGN_VARIABLE":
            yield g, op.inputs[1]
        elif op.kind == "WHILE":
            body = file.graphs[called(op)[1]]
            triples = zip(op.outputs, body.inputs, body.outputs, strict=True)
            yield from ((g, index) for index, before, after in triples if before != after)


def state_pairs(feeding: Feeding[FilePorts], ranges: Ranges) -> Pairs:
    """The float inputs that a caller may feed from outputs, and that therefore share their scales.

    Besides those that calibration fed back, an input after the first may be a state for which the
    data held recorded values. It is not, if its values are far larger than the output's.
    """
    pairing, inputs = feeding.ports.pairing, feeding.ports.inputs

    def reach(key: Key) -> float:
        return max(map(abs, ranges.get(key, (0, 0))))

    likely = {
        i: o
        for i, o in pairing.closest({*feeding.pairs, *list(inputs)[1:]}).items()
        if reach(pairing.input_keys[i]) <= 8 * reach(pairing.output_keys[o])
        and o not in feeding.pairs.values()
    }
    same = {name: name for name in inputs if name in feeding.ports.outputs}
    return {
        i: o
        for i, o in (likely | same | feeding.pairs).items()
        if inputs[i].type == feeding.ports.outputs[o].type == "float32"
    }
