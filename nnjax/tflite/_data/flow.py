"""How values flow from a model's inputs to its outputs."""

import collections
import math

from nnjax.tflite._format.graph import File, FileGraph, FileOperator, Key
from nnjax.tflite._format.kinds import MOVING, PRODUCTS
from nnjax.tflite._format.links import keys, links, operators_of
from nnjax.tflite._load.operators import STRUCTURAL, states_of

_COPYING = {*MOVING, "QUANTIZE", "DEQUANTIZE"}
_OF_CELLS = {*PRODUCTS, "BATCH_MATMUL", "LOGISTIC", "TANH"}


class Flow:
    def __init__(self, file: File) -> None:
        self._file = file
        # For each tensor: one that follows, whether it is computed, and whether as in a cell.
        self._edges = collections.defaultdict[Key, list[tuple[Key, bool, bool]]](list)
        self._distances: dict[Key, dict[tuple[Key, bool], int]] = {}
        for linked in links(file):
            for key in linked:
                self._edges[key] += ((other, False, False) for other in linked)
        for g, op in operators_of(file):
            kind = op.kind not in _COPYING, _is_of_a_cell(op, file.graphs[g])
            for key in keys(g, () if op.kind in STRUCTURAL else op.inputs):
                self._edges[key] += ((result, *kind) for result in keys(g, op.outputs))

    def distance(self, start: Key, end: Key, *, through_a_cell: bool = False) -> float:
        """The fewest operators that compute one tensor from another, or infinity.

        A way `through_a_cell` has a product with weights, a gate or its activation on it.
        """
        if start not in self._distances:
            self._distances[start] = self._search(start)
        ways = (True,) if through_a_cell else (True, False)
        return min(self._distances[start].get((end, way), math.inf) for way in ways)

    def joined_with(self, start: Key) -> list[set[Key]]:
        """The `sources` of each concatenation that copies a tensor."""
        graph = self._file.graphs[start[0]]
        joined = ((start[0], op.outputs[0]) for op in graph.operators if op.kind == "CONCATENATION")
        return [self.sources(key) for key in joined if self.distance(start, key) == 0]

    def sources(self, key: Key) -> set[Key]:
        """The inputs and the computed tensors whose values a tensor copies."""
        graph, found, pending = self._file.graphs[key[0]], set[int](), [key[1]]
        seen = set(pending)
        while pending:
            op = graph.writers.get(index := pending.pop())
            if op is None or op.kind not in _COPYING:
                found.add(index)
                continue
            copied = {i for i in op.inputs if i >= 0 and graph.tensors[i].data is None} - seen
            seen |= copied
            pending += copied
        return {*keys(key[0], found)}

    def _search(self, start: Key) -> dict[tuple[Key, bool], int]:
        found, pending = dict[tuple[Key, bool], int](), collections.deque([(start, False, 0)])
        while pending:
            key, in_a_cell, distance = pending.popleft()
            if (key, in_a_cell) not in found:
                found[key, in_a_cell] = distance
                for other, computes, of_a_cell in self._edges.get(key, ()):
                    add = pending.append if computes else pending.appendleft
                    add((other, in_a_cell or of_a_cell, distance + computes))
        return found


def _is_of_a_cell(op: FileOperator, graph: FileGraph) -> bool:
    is_gate = op.kind == "MUL" and all(graph.tensors[i].data is None for i in op.inputs)
    return is_gate or op.kind in _OF_CELLS or bool(states_of(op))
