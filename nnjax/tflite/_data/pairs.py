"""Guesses which output feeds which input, in a model that hands its state out."""

import functools
import math
import re
from collections.abc import Collection, Iterable

from nnjax.tflite._data.flow import Flow
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.links import keys
from nnjax.tflite._load.runner import Runner

Pairs = dict[str, str]  # an output's name, by the name of the input that it feeds

# Words that are ignored when names are compared, so that `h_in` matches `new_h`.
_DIRECTIONS = set(
    """default final in init initial input last new next old out output prev previous
    serving""".split()  # noqa: SIM905
)
# Words that mark a name as a state's.
_STATES = {"c", "cache", "carry", "h", "hidden", "state", "states"}


class Pairing:
    """Infers the pairs, which a file does not record, from shapes, names, dataflow and order."""

    def __init__(self, runner: Runner) -> None:
        self._file, self._inputs, self._outputs = runner.file, runner.inputs, runner.outputs
        graph = runner.file.graphs[runner.index]
        self.input_keys = dict(zip(self._inputs, keys(runner.index, graph.inputs), strict=True))
        self.output_keys = dict(zip(self._outputs, keys(runner.index, graph.outputs), strict=True))
        # The output whose name sorts first is most likely the model's result, and not a state.
        self._first_output = min(self._outputs, default="")
        self._found: dict[frozenset[str], Pairs] = {}
        forms = {_form(tensor) for tensor in self._outputs.values() if len(self._inputs) > 1}
        # The inputs that could be states, since some output has their type and shape.
        self.candidates = {name for name, tensor in self._inputs.items() if _form(tensor) in forms}
        # The candidates with a name such as `h` or `cache`.
        self.named = {name for name in self.candidates if _STATES.intersection(_words(name))}

    def pairs(self, states: Collection[str]) -> Pairs:
        """Pairs as many of the inputs in `states` with outputs as is plausible.

        At least one of the model's inputs is left unpaired, to take the data.
        """
        if len(states) == len(self._inputs):
            first = min(self._inputs, key=self.named.__contains__)
            states = [name for name in states if name != first]
        found = self.closest(states)
        if len(found) < len(self._outputs):
            return found
        # Every output would be a state, which needs more evidence than a matching shape: `a + b` is
        # more likely a plain sum than a step with the state b.
        others = [_form(tensor) for name, tensor in self._inputs.items() if name not in found]
        return {
            i: o
            for i, o in found.items()
            if _form(self._inputs[i]) not in others or _match(i, o) or i in self.named
        }

    def closest(self, states: Collection[str]) -> Pairs:
        """Returns the best output for each input in `states`, assuming that all are states."""
        if (key := frozenset(self.candidates.intersection(states))) not in self._found:
            found: Pairs = {}
            for form in {_form(self._inputs[name]) for name in key}:
                inputs = [n for n, t in self._inputs.items() if n in key and _form(t) == form]
                outputs = [n for n, t in self._outputs.items() if _form(t) == form]
                found |= self._of_one_form(inputs, outputs)
            self._found[key] = {name: found[name] for name in self._inputs if name in found}
        return self._found[key]

    def looks_like_a_state(self, name: str) -> bool:
        """Whether an input is named like a state, or is a vector that a cell maps to its output."""
        if name in self.named or name not in self.candidates:
            return name in self.named
        output = self.closest([name]).get(name)
        is_vector = math.prod(self._inputs[name].shape) > 1
        return is_vector and output is not None and self._distance(name, output, True) < math.inf

    def _of_one_form(self, inputs: list[str], outputs: list[str]) -> Pairs:
        """Pairs inputs and outputs of one type and shape, trying the most reliable rules first.

        Each rule sees only the names that the earlier rules left unpaired.
        """
        found: Pairs = {}
        rules = self._by_name, self._by_cell, self._by_cache, self._by_cell, self._by_order
        for rule in *rules, self._by_distance:
            if inputs and outputs:
                found |= rule(inputs, outputs)
                inputs = [name for name in inputs if name not in found]
                outputs = [name for name in outputs if name not in found.values()]
        return found

    def _by_name(self, inputs: list[str], outputs: list[str]) -> Pairs:
        matches = ((i, o) for i in inputs for o in outputs if _match(i, o))
        return _greedily(sorted(matches, key=lambda pair: len(pair[1])))

    def _by_cell(self, inputs: list[str], outputs: list[str]) -> Pairs:
        """Pairs by the shortest path through a cell.

        That tells an LSTM's states apart: two operators lead from c to the new c, and four from c
        to the new h.
        """
        return self._by_distance(inputs, outputs, through_a_cell=True)

    def _by_distance(
        self, inputs: list[str], outputs: list[str], through_a_cell: bool = False
    ) -> Pairs:
        """Pairs all the inputs or none, each with the nearest output that is computed from it."""
        distances = {(i, o): self._distance(i, o, through_a_cell) for i in inputs for o in outputs}
        reached = (pair for pair, distance in distances.items() if distance < math.inf)
        found = _greedily(sorted(reached, key=lambda p: (distances[p], p[1] == self._first_output)))
        # In a delay line the next state does not depend on the old one, but the model's result
        # does. So a pair with that result is doubtful if a spare output is independent of the
        # input.
        spare = [name for name in outputs if name not in found.values()]
        is_doubtful = any(
            o == self._first_output and self._distance(i, other) == math.inf
            for i, o in found.items()
            for other in spare
        )
        return found if len(found) == len(inputs) and not is_doubtful else {}

    def _by_cache(self, inputs: list[str], outputs: list[str]) -> Pairs:
        """Pairs the caches of streaming convolutions.

        Such a cache is concatenated with the new frames, and the next cache is sliced from the same
        tensors.
        """
        sources = {name: self._flow.sources(self.output_keys[name]) for name in outputs}
        found: Pairs = {}
        for name in inputs:
            joined = self._flow.joined_with(key := self.input_keys[name])
            cut = [o for o, s in sources.items() if s - {key} and any(s <= j for j in joined)]
            found |= {name: cut[0]} if len(cut) == 1 else {}
        taken = list(found.values())
        return {i: o for i, o in found.items() if taken.count(o) == 1}

    def _by_order(self, inputs: list[str], outputs: list[str]) -> Pairs:
        """Pairs by position.

        nnjax's export keeps the function's order, in which states usually come back in the order
        they went in. Otherwise only a single remaining input is paired, if one output is left for
        it.
        """
        is_ordered = all(name.startswith("output_") for name in outputs)
        if self._file.description == "nnjax" and is_ordered and len(inputs) <= len(outputs):
            comes_first = inputs[0] == next(iter(self._inputs))
            return dict(
                zip(inputs, outputs if comes_first else outputs[-len(inputs) :], strict=False)
            )
        later = [name for name in outputs if name != self._first_output] or outputs
        return {inputs[0]: later[0]} if len(inputs) == len(later) == 1 else {}

    def _distance(self, name: str, output: str, through_a_cell: bool = False) -> float:
        ends = self.input_keys[name], self.output_keys[output]
        return self._flow.distance(*ends, through_a_cell=through_a_cell)

    @functools.cached_property
    def _flow(self) -> Flow:
        return Flow(self._file)


class NoPairing:
    """Stands in for `Pairing` where the user has named all the states, so none is guessed."""

    candidates = named = frozenset[str]()

    def pairs(self, states: Collection[str]) -> Pairs:
        return {}

    def looks_like_a_state(self, name: str) -> bool:
        return False


def _greedily(ranked: Iterable[tuple[str, str]]) -> Pairs:
    """Takes (input, output) pairs in order, skipping any whose input or output is taken."""
    found, taken = Pairs(), set[str]()
    for i, o in ranked:
        if i not in found and o not in taken:
            found[i] = o
            taken.add(o)
    return found


def _form(tensor: FileTensor) -> tuple[str, tuple[int, ...]]:
    """Returns the type, and the shape without open axes and axes of size 1."""
    sizes = (n for axis, n in enumerate(tensor.shape) if axis not in tensor.open_axes)
    return tensor.type, tuple(size for size in sizes if size != 1)


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> list[str]:
    """Returns the words and numbers that identify a tensor: ["h", "1"] for "new_h_1:0"."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r":\d+$", "", name).lower())
    return [word for word in words if word not in _DIRECTIONS]


def _match(before: str, after: str) -> bool:
    """Whether an input's and an output's names refer to one state, as `h_in` and `h_out` do.

    `state_0_h` also matches `output_1_0_h`, since export names an input after its parameter and an
    output after its position.
    """
    a, b = _words(before), _words(after)
    tails = (words for words in (a, a[1:]) if any(map(str.isalpha, words)))
    return before == after or any(b[-len(tail) :] == tail for tail in tails)
