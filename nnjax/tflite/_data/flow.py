"""Dataflow queries on a model's graph, which help to guess which output feeds which input."""

import collections
import math

from nnjax.tflite._format.graph import File, FileGraph, FileOperator, Key
from nnjax.tflite._format.links import keys, links, operators_of
from nnjax.tflite._load.operators import states_of
from nnjax.tflite._targets.operators import MOVING, PRODUCTS, STRUCTURAL

_COPYING = {*MOVING, "QUANTIZE", "DEQUANTIZE"}
# Operators that are typical of a recurrent cell.
_OF_CELLS = {*PRODUCTS, "BATCH_MATMUL", "LOGISTIC", "TANH"}


class Flow:
    def __init__(self, file: File) -> None:
        self._file = file
        # The edges out of each tensor. An edge is the next tensor, whether the operator between
        # them computes (as opposed to copying), and whether that operator is typical of a cell.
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
        """Returns the length of the shortest path from `start` to `end`, or infinity if none.

        Operators that only copy values do not count. With `through_a_cell`, the path must include a
        matrix product or convolution, a MUL of two computed tensors, a sigmoid or tanh, or a fused
        recurrent operator.
        """
        if start not in self._distances:
            self._distances[start] = self._search(start)
        ways = (True,) if through_a_cell else (True, False)
        return min(self._distances[start].get((end, way), math.inf) for way in ways)

    def joined_with(self, start: Key) -> list[set[Key]]:
        """Returns the `sources` of each CONCATENATION whose result holds a copy of `start`."""
        graph = self._file.graphs[start[0]]
        joined = ((start[0], op.outputs[0]) for op in graph.operators if op.kind == "CONCATENATION")
        return [self.sources(key) for key in joined if self.distance(start, key) == 0]

    def sources(self, key: Key) -> set[Key]:
        """Returns the model inputs and computed tensors from which a tensor's values are copied."""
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
        """Returns the distance to each reachable tensor, by (key, whether the path met a cell).

        This is a 0-1 breadth-first search, in which a copy costs nothing.
        """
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
