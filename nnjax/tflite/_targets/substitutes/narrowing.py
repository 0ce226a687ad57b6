"""Narrowing counters and indices from int64, which TFLite Micro mostly lacks, to int32.

The int64 tensors that meet in an operator, or that are passed to a subgraph, must keep the same
type. They form a "family", which is narrowed as a whole or not at all. That needs an estimate of
the largest magnitude of each member, which rests on the limits assumed below.
"""

import collections
import copy
import dataclasses
import math
from collections.abc import Set

import numpy as np

from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import groups, keys, links, operators_of
from nnjax.tflite._format.options import called
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets import micro
from nnjax.tflite._targets.operators import COMPARISONS, MOVING

# The operators whose results can be bounded. Apart from sums and products, a result is no larger
# than one of the inputs, or than the size of an axis.
_KNOWN = MOVING | COMPARISONS | {"IF", "WHILE", "FILL", "RANGE", "ARG_MAX", "ARG_MIN"}
_KNOWN |= {"ADD", "SUB", "MUL", "CAST", "ABS", "NEG", "FLOOR_DIV", "FLOOR_MOD"}
# The position from which an operator's inputs are indices.
_FIRST_INDEX = {"GATHER": 1, "GATHER_ND": 1, "SLICE": 1, "DYNAMIC_UPDATE_SLICE": 2}
_OUTSIDE = 2**30  # the assumed bound on a file's input, an axis's size or an index
_MOST_TRIPS = 2**22  # the assumed bound on the iterations of a loop
_DEEPEST = 100  # the longest chain of operators that is followed to find a bound


def with_narrow_integers(file: File, fixed: Set[Key]) -> File:
    """Narrows the int64 tensors of operators that Micro cannot run, unless one could overflow.

    The tensors in `fixed` keep their type.
    """

    def wide(g: int, op: FileOperator) -> list[Key]:
        return [k for k in keys(g, op.inputs + op.outputs) if file.tensor(k).type == "int64"]

    uses = [(g, op, tensors) for g, op in operators_of(file) if (tensors := wide(g, op))]
    if not uses:
        return file
    bounds = _Bounds(file)
    passed = (group for group in links(file) if not any(isinstance(k, str) for k in group))
    meeting = (tensors for _, op, tensors in uses if op.kind not in ("WHILE", "IF"))
    families = groups([*passed, *meeting])
    operators = collections.defaultdict[Key, list[tuple[int, FileOperator]]](list)
    for g, op, tensors in uses:
        for first in {families[key][0] for key in tensors}:
            operators[first].append((g, op))

    def fits(key: Key) -> bool:
        """An index may overflow on the way: sums and products are still right modulo 2**32."""
        is_small = bounds.of(key) < 2**31 or _only_indexes(file.graphs[key[0]], key[1])
        return is_small and file.tensor(key).quantization is None

    changed: dict[Key, FileTensor] = {}
    for first, found in operators.items():
        tensors = families[first]
        if (
            any(any(micro.problems(op, file.graphs[g])) for g, op in found)
            and fixed.isdisjoint(tensors)
            and all(op.kind in _KNOWN for _, op in found)
            and all(map(fits, tensors))
        ):
            changed |= {key: _narrowed(file.tensor(key)) for key in tensors}

    def with_options(g: int, graph: FileGraph) -> FileGraph:
        touched = (not changed.keys().isdisjoint(wide(g, op)) for op in graph.operators)
        found = (_in_int32(op) if t else op for op, t in zip(graph.operators, touched, strict=True))
        return dataclasses.replace(graph, operators=tuple(found))

    graphs = tuple(with_options(*item) for item in enumerate(file.graphs))
    return file._replace(graphs=graphs).with_tensors(changed)


class _Bounds:
    """Bounds on the magnitudes of int64 tensors. Linked tensors, as in a loop, share a bound."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._carried = groups(links(file))
        self._found: dict[Key, float] = {}
        self._conditions = {called(op)[0] for _, op in operators_of(file) if op.kind == "WHILE"}

    def of(self, key: Key, depth: int = 0) -> float:
        members = [k for k in self._carried.get(key, [key]) if not isinstance(k, str)]
        if (first := members[0]) not in self._found:
            self._found[first] = math.inf  # for a value that is computed from itself
            if depth < _DEEPEST:
                self._found[first] = self._of_group(members, depth + 1)
        return self._found[first]

    def _of_group(self, members: list[Key], depth: int) -> float:
        """Returns the bound for tensors that hold one value, which may be a loop's counter.

        A counter begins within `start`, and moves by at most `step` in each iteration. It ends
        after `_MOST_TRIPS` of them, or within one step of the limit that the loop's condition
        compares it with.
        """
        start, step = 0.0, 0.0
        for g, index in members:
            data, op = self._file.tensor((g, index)).data, self._file.graphs[g].writers.get(index)
            if data is not None:
                start = max(start, abs(data.astype(np.float64)).max(initial=0))
            elif op is None:
                start = max(start, _OUTSIDE * (g == 0))
            elif op.kind in ("ADD", "SUB") and (g, op.inputs[0]) in members:  # it is a counter
                step += self.of((g, op.inputs[1]), depth)
            elif op.kind not in ("WHILE", "IF"):
                start = max(start, self._of_result(g, op, depth))
        limits = [
            self.of((g, op.inputs[1 - position]), depth)
            for g, index in (members if step else ())
            for op, position in self._file.graphs[g].readers.get(index, ())
            if g in self._conditions and op.kind in COMPARISONS - {"EQUAL"}
            if op.outputs == self._file.graphs[g].outputs
        ]
        return min([start + step * _MOST_TRIPS, *(max(start, end) + step for end in limits)])

    def _of_result(self, g: int, op: FileOperator, depth: int) -> float:
        wide = [key for key in keys(g, op.inputs) if self._file.tensor(key).type == "int64"]
        if op.kind == "CAST" and not wide:
            source = self._file.tensor((g, op.inputs[0])).type
            return {"float32": math.inf, "bool": 1}.get(source, _OUTSIDE)
        sizes = [self.of(key, depth) for key in wide]
        if op.kind in ("ADD", "SUB", "MUL"):
            return math.prod(sizes) if op.kind == "MUL" else sum(sizes)
        return max(sizes, default=_OUTSIDE)


def _only_indexes(graph: FileGraph, start: int) -> bool:
    """Returns whether a tensor is used only to compute indices, by sums, products and reshaping."""
    found, seen = [start], {start}
    for index in found:
        if index in graph.outputs:
            return False
        for op, position in graph.readers.get(index, ()):
            if op.kind in ("ADD", "SUB", "MUL", "CONCATENATION", "PACK", "RESHAPE", "EXPAND_DIMS"):
                found += {*op.outputs} - seen
                seen.update(op.outputs)
            elif position < _FIRST_INDEX.get(op.kind, len(op.inputs)):
                return False
    return True


def _narrowed(tensor: FileTensor) -> FileTensor:
    data = None if tensor.data is None else tensor.data.astype(np.int32)
    return tensor._replace(type="int32", data=data)


def _in_int32(op: FileOperator) -> FileOperator:
    """Changes int64 to int32 in the options that repeat a tensor's type, as CAST's do."""
    table, types = copy.copy(op.options), schema().TensorType
    for field in "inDataType", "outDataType", "outType", "outputType":
        if getattr(table, field, None) == types.INT64:
            setattr(table, field, types.INT32)
    return op._replace(options=table, version=None)
