"""Pairing the inputs of a step that hands its state out with the outputs that feed them."""

import collections
import functools
import math
import re
from collections.abc import Collection

from nnjax.tflite._format.graph import FileTensor, Key
from nnjax.tflite._format.kinds import MOVING
from nnjax.tflite._format.links import keys, links, operators_of
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._load.program import Program

Pairs = dict[str, str]  # an output's name, by the name of the input that it feeds

_DIRECTIONS = set(
    """default final in init initial input last new next old out output prev previous
    serving""".split()  # noqa: SIM905
)
_STATES = {"cache", "carry", "state", "states"}
_SYMBOLS = {"c", "h", "hidden"}  # which name a state more often than not


class Pairing:
    """Ranks the outputs that could feed each input: first by name, then by the shortest way there.

    In an LSTM, for example, two operators lead from c to the new c, and four from c to the new h.
    """

    def __init__(self, program: Program) -> None:
        self._file, self._inputs, self._outputs = program.file, program.inputs, program.outputs
        graph = program.file.graphs[program.index]
        self.input_keys = dict(zip(self._inputs, keys(program.index, graph.inputs), strict=True))
        self.output_keys = dict(zip(self._outputs, keys(program.index, graph.outputs), strict=True))
        self._possible = [
            (i, o)
            for i, before in self._inputs.items()
            for o, after in self._outputs.items()
            if len(self._inputs) > 1 and _form(before) == _form(after)
        ]
        self.candidates = {i for i, _ in self._possible}
        # The inputs that are states by their names, whatever the data holds for them.
        self.named = {
            i
            for i, o in self._possible
            if (_match(i, o) and i != next(iter(self._inputs)))
            or (_STATES.intersection(_words(i)) and len(self._outputs) > 1)
        }

    def pairs(self, states: Collection[str]) -> Pairs:
        """Pairs as many of these inputs as it can. At least one input is no state."""
        if len(states) == len(self._inputs):
            first = min(self._inputs, key=self.named.__contains__)
            states = [name for name in states if name != first]
        found = self.closest(states)
        if len(found) < len(self._outputs):
            return found
        # With no other output, `a + b` is more likely a sum than a step with the state b.
        others = [_form(tensor) for name, tensor in self._inputs.items() if name not in found]
        return {
            i: o
            for i, o in found.items()
            if _form(self._inputs[i]) not in others
            or _match(i, o)
            or (_STATES | _SYMBOLS).intersection(_words(i))
        }

    def closest(self, states: Collection[str]) -> Pairs:
        found: Pairs = {}
        for i, o in self._ranked if states else ():
            if i in states and i not in found and o not in found.values():
                found[i] = o
        return found

    @functools.cached_property
    def _ranked(self) -> list[tuple[str, str]]:
        edges = self._edges()
        steps = {name: _distances(key, edges) for name, key in self.input_keys.items()}
        # An output that only copies an input has no other use than as a state.
        copies = {o for i, o in self._possible if steps[i].get(self.output_keys[o]) == 0}
        first = min(self._outputs)

        def rank(pair: tuple[str, str]) -> tuple[float, ...]:
            i, o = pair
            distance = steps[i].get(self.output_keys[o], math.inf)
            spare_copy = any((i, other) in self._possible for other in copies - {o})
            if distance == math.inf:
                tier = 1 if o in copies else 3
            else:
                tier = 2 if o == first and spare_copy else 0
            reshaped = self._inputs[i].shape != self._outputs[o].shape
            return not _match(i, o), reshaped, tier, distance, o == first

        return sorted(self._possible, key=rank)

    def _edges(self) -> dict[Key, list[tuple[Key, int]]]:
        """For each tensor, those that follow from it, with 1 where an operator computes them."""
        found = collections.defaultdict[Key, list[tuple[Key, int]]](list)
        for linked in links(self._file):
            for key in linked:
                found[key] += ((other, 0) for other in linked)
        for g, op in operators_of(self._file):
            cost = op.kind not in MOVING and op.kind not in ("QUANTIZE", "DEQUANTIZE")
            for key in keys(g, () if op.kind in STRUCTURAL else op.inputs):
                found[key] += ((result, cost) for result in keys(g, op.outputs))
        return found


def _distances(start: Key, edges: dict[Key, list[tuple[Key, int]]]) -> dict[Key, int]:
    found, pending = dict[Key, int](), collections.deque([(start, 0)])
    while pending:
        key, distance = pending.popleft()
        if key not in found:
            found[key] = distance
            for other, cost in edges.get(key, ()):
                (pending.append if cost else pending.appendleft)((other, distance + cost))
    return found


def _form(tensor: FileTensor) -> tuple[str, list[int]]:
    sizes = (n for axis, n in enumerate(tensor.shape) if axis not in tensor.open_axes)
    return tensor.type, [size for size in sizes if size != 1]


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z]+|\d+", re.sub(r":\d+$", "", name).lower())
    return [word for word in words if word not in _DIRECTIONS]


def _match(before: str, after: str) -> bool:
    """Whether they name one state, as `h_in` and `h_out` do, or `state_0_h` and `output_1_0_h`."""
    a, b = _words(before), _words(after)
    if before == after or (a and b[-len(a) :] == a and any(map(str.isalpha, a))):
        return True
    path = a[1:]  # export names an input after its parameter, and an output after its position
    is_telling = any(map(str.isalpha, path)) or not _STATES.isdisjoint(a)
    return is_telling and 0 < len(path) < len(b) and b[-len(path) :] == path
