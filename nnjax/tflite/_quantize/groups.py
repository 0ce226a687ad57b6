"""Finds the groups of tensors that must share a scale, and which are int16 in an int8 model.

The operands of an operator that only moves codes are in one group. So are the tensors that a state
passes through on its way round a loop, or from one invocation to the next.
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
from nnjax.tflite._quantize import forms, squares
from nnjax.tflite._quantize.calibration import Ranges, reach_of
from nnjax.tflite._targets.operators import PRODUCTS, STRUCTURAL

Group = Key  # a group is identified by the key of its first tensor

_JOINING = "CONCATENATION", "PACK"
# An input of a joining operator shares the output's scale if the output's reach is at most this
# many times its own.
_SMALLEST_PART = 2


class Computation(NamedTuple):
    """An operator, seen as an edge from the groups that it reads to the group that it writes."""

    graph: int
    op: FileOperator
    inputs: list[Group]
    output: Group


class Groups:
    """The groups of a file's tensors, and the dataflow between those groups.

    Attributes:
        state_pairs: The keys of the input and the output of each handed-out state.
        of: The group of each tensor.
        computations: The float operators whose output has a scale of its own.
        joins: An edge for each input of a CONCATENATION or PACK that keeps its own scale, and is
            therefore requantized to the output's.
        with_one_source: The groups whose values come from one operator, input or constant.
        carried: The groups that hold a state, of a loop or between invocations.
        fine_readers: The outputs of the operators that read a sum of squares or its terms, up to
            and including the root or logarithm. `powers` gives those inputs finer scales.
        wide: The groups that are int16 even in an int8 model.
        growing: The groups that grow with the model's inputs, since no bounded function such as
            tanh comes between.
    """

    def __init__(self, file: File, state_pairs: list[list[Key]], ranges: Ranges) -> None:
        self.state_pairs = state_pairs
        floats = [
            (g, op, keys(g, forms.floats(op, file.graphs[g]))) for g, op in operators_of(file)
        ]
        moving = [(g, op, operands) for g, op, operands in floats if op.kind in forms.OF_ONE_SCALE]
        computing = [
            (g, op, operands)
            for g, op, operands in floats
            if operands and op.kind not in (*forms.OF_ONE_SCALE, *STRUCTURAL)
        ]
        tensors = [(g, i) for g, graph in enumerate(file.graphs) for i in range(len(graph.tensors))]
        linked = [*links(file), *self.state_pairs, *([key] for key in tensors)]
        linked += (operands for _, op, operands in moving if op.kind not in _JOINING)
        unjoined = groups(linked)

        # An input of a join keeps its own scale if its range is much smaller than the output's, and
        # it is also computed with or returned.
        used = {*keys(0, file.graphs[0].outputs), *(k for *_, o in computing for k in o[:-1])}
        apart = []
        for g, op, operands in moving:
            for part, whole in ((k, operands[-1]) for k in operands[:-1] if op.kind in _JOINING):
                is_small = _SMALLEST_PART * _reach(ranges, part) < _reach(ranges, whole)
                if part in ranges and is_small and not used.isdisjoint(unjoined[part]):
                    apart.append((g, op, [part, whole]))
                else:
                    linked.append([part, whole])
        members = groups(linked)
        self.of: dict[Key, Group] = {}
        for key in tensors:
            self.of[key] = self.of.setdefault(members[key][0], key)
        self.computations = [
            Computation(g, op, [self.of[key] for key in operands[:-1]], self.of[operands[-1]])
            for g, op, operands in computing
        ]
        self.joins = [Computation(g, op, [self.of[a]], self.of[b]) for g, op, (a, b) in apart]
        sources = collections.Counter(c.output for c in self.computations + self.joins)
        sources.update(self.of[key] for key in keys(0, file.graphs[0].inputs))
        sources.update(self.of[key] for key in tensors if file.tensor(key).data is not None)
        self.with_one_source = {group for group, count in sources.items() if count == 1}
        self.carried = {self.of[key] for key in itertools.chain(_carried(file), *self.state_pairs)}
        self._squares = set[Key]()  # the outputs of the squares under a root or a logarithm
        self.fine_readers = set[Key]()
        for g, op, *_ in self.computations:
            graph = file.graphs[g]
            is_function = op.kind in squares.FUNCTIONS
            chain = squares.chain(graph.tensors, graph.writers, op.inputs[0]) if is_function else []
            for link in [*chain, op] if chain else ():
                found = self._squares if squares.is_square(link) else self.fine_readers
                found.add((g, link.outputs[0]))
        self.wide = self._wide()
        states = {key for pair in state_pairs for key in pair}
        inputs = {self.of[key] for key in keys(0, file.graphs[0].inputs) if key not in states}
        unbounded = (c for c in self.computations + self.joins if c.op.kind not in forms.BOUNDED)
        self.growing = inputs | _reached(inputs, _edges(unbounded, forward=True))

    def _wide(self) -> set[Group]:
        """Returns the groups that are int16 in an int8 model, since 8 bits would lose too much."""
        everything = self.computations + self.joins
        sources, results = _edges(everything), _edges(everything, forward=True)
        # Groups on a cycle through a state: rounding errors there accumulate over time.
        found = set[Group]().union(
            *(_reached([s], sources) & _reached([s], results) for s in self.carried)
        )
        # SUM(state * weights) is a dot product in two operators, whose terms must not be rounded to
        # 8 bits.
        factors = [c for c in everything if c.op.kind == "MUL"]
        filters = {c.output for c in factors if self.carried.intersection(c.inputs)}
        found |= {c.output for c in everything if c.op.kind == "SUM" and filters & {*c.inputs}}
        # The result of a steep function spans many octaves, until it has been multiplied back into
        # a normal range, as in x * rsqrt(variance).
        steep = {c.output for c in everything if c.op.kind in forms.STEEP}
        plain = [c for c in everything if c.op.kind not in forms.WITH_WEIGHTS]
        found |= steep | _reached(steep, _edges(factors, forward=True))
        found |= {c.output for c in plain if steep.intersection(c.inputs)}
        found |= {self.of[key] for key in self._squares | self.fine_readers}
        # Most of a spectrum's magnitudes would round to zero if a product read them in int8.
        roots = (c for c in everything if c.op.kind == "SQRT")
        magnitudes = {c.output for c in roots if (c.graph, c.op.outputs[0]) in self.fine_readers}
        products = (c for c in everything if c.op.kind in PRODUCTS)
        found |= {c.output for c in products if magnitudes.intersection(c.inputs)}
        # Whatever leads to a wide group is wide too, back to the nearest operator with weights.
        return found | _reached(found, _edges(plain))


def _reach(ranges: Ranges, key: Key) -> float:
    return reach_of(ranges.get(key, (0, 0)))


def _edges(computations: Iterable[Computation], forward: bool = False) -> dict[Group, set[Group]]:
    """Maps each group to those that it is computed from, or with `forward` to those it feeds."""
    found = collections.defaultdict[Group, set[Group]](set)
    for _, _, inputs, output in computations:
        for group in inputs:
            found[group if forward else output].add(output if forward else group)
    return found


def _reached(starts: Iterable[Group], edges: Mapping[Group, set[Group]]) -> set[Group]:
    """Returns the groups that can be reached from `starts` along at least one edge."""
    found, pending = set[Group](), list(starts)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _carried(file: File) -> Iterator[Key]:
    """Yields the tensors that are assigned to a variable, and the WHILE outputs that change."""
    for g, op in operators_of(file):
        if op.kind == "ASSIGN_VARIABLE":
            yield g, op.inputs[1]
        elif op.kind == "WHILE":
            body = file.graphs[called(op)[1]]
            triples = zip(op.outputs, body.inputs, body.outputs, strict=True)
            yield from ((g, index) for index, before, after in triples if before != after)


def state_pairs(feeding: Feeding[FilePorts], ranges: Ranges) -> Pairs:
    """Returns the float inputs that a caller may feed from outputs, each with its output.

    Both get one scale, so that a device can copy the codes. Besides the pairs that calibration fed
    back, any input after the first may be a state whose values were recorded in the data. That is
    ruled out if its reach is over 8 times the output's.
    """
    pairing, inputs = feeding.ports.pairing, feeding.ports.inputs

    likely = {
        i: o
        for i, o in pairing.closest({*feeding.pairs, *list(inputs)[1:]}).items()
        if _reach(ranges, pairing.input_keys[i]) <= 8 * _reach(ranges, pairing.output_keys[o])
        and o not in feeding.pairs.values()
    }
    same = {name: name for name in inputs if name in feeding.ports.outputs}
    return {
        i: o
        for i, o in (likely | same | feeding.pairs).items()
        if inputs[i].type == feeding.ports.outputs[o].type == "float32"
    }
