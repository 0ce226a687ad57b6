"""The type and the scale of each float tensor."""

import math

import numpy as np

from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.ports import FilePorts
from nnjax.tflite._format.graph import FileOperator, Key
from nnjax.tflite._format.options import table_of
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Ranges
from nnjax.tflite._quantize.groups import Computation, Group, Groups, state_pairs
from nnjax.tflite._quantize.rounding import Encoding
from nnjax.tflite._quantize.spans import FINEST, Span, spans
from nnjax.tflite._targets.micro import Target, lstm_extras

HEADROOM = 2  # of int16, which has bits to spare for what the data did not show


class Plan:
    def __init__(
        self,
        program: Program,
        feeding: Feeding[FilePorts],
        ranges: Ranges,
        activation_type: str,
        target: Target,
    ) -> None:
        self.program, self.ranges, self.target = program, ranges, target
        self.activation_type = activation_type  # of most tensors: some are int16 in any mode
        self.feeding, self.state_pairs = feeding, state_pairs(feeding, ranges)
        before, after = feeding.ports.pairing.input_keys, feeding.ports.pairing.output_keys
        paired = [[before[i], after[o]] for i, o in self.state_pairs.items()]
        self.file, self.groups = program.file, Groups(program.file, paired)
        self._logits = self._wide_logits()
        self._spans = spans(self.file, self.groups, ranges)
        self._dictated: dict[tuple[Group, str], Encoding] = {}
        self._states: dict[Group, Encoding] = {}
        for computation in self.groups.computations:
            self._adopt_dictated_scale(computation)
        for computation in self.groups.computations:
            self._settle_states(computation.graph, computation.op)

    def type_of(self, g: int, op: FileOperator) -> str:
        """Returns the type that an operator runs in, which is its result's if possible."""
        graph = self.file.graphs[g]
        possible, last = forms.types(op, graph, self.target), forms.floats(op, graph)[-1]
        wanted = self.activation_type if op.kind == forms.LSTM else self.stored((g, last)).type
        if op.kind == "SOFTMAX" and self.groups.of[g, op.inputs[0]] in self._logits:
            wanted = "int16"
        return wanted if wanted in possible else possible[0]

    def stored(self, key: Key) -> Encoding:
        """Returns the tensor's encoding in the file. A reader that needs another converts it."""
        group = self.groups.of[key]
        type = (
            "int16" if group in self.groups.wide or group in self._logits else self.activation_type
        )
        return self._states.get(group) or self.for_group(key, type)

    def for_group(self, key: Key, type: str) -> Encoding:
        """Returns an encoding of the given type that spans the tensor's whole group."""
        group = self.groups.of[key]
        for given in self._states.get(group), self._dictated.get((group, type)):
            if given and given.type == type:
                return given
        # Micro resets a resource variable to the code 0, which must therefore stand for zero.
        return self._of_span(group, self.span(key), type, group in self.groups.carried)

    def for_reader(self, key: Key, type: str) -> Encoding:
        """Returns the encoding to read it in. One that needs converting gets its own range."""
        if self.stored(key).type == type or key not in self.ranges:
            return self.for_group(key, type)
        (low, high), (lowest, highest) = self.ranges[key], self.span(key)
        span = max(min(low, FINEST * lowest), lowest), min(max(high, FINEST * highest), highest)
        return self._of_span(key, span, type)

    def span(self, key: Key) -> Span:
        return self._spans[self.groups.of[key]]

    def _wide_logits(self) -> set[Group]:
        """The inputs of softmaxes that come from an operator which runs only in int16.

        Rounding them to int8 on the way would lose more than all else in a classifier.
        """
        everything = self.groups.computations
        read = {c.inputs[0] for c in everything if c.op.kind == "SOFTMAX"}
        return {
            output
            for g, op, _, output in everything
            if output in read and forms.types(op, self.file.graphs[g], self.target) == ["int16"]
        }

    def _of_span(self, key: Key, span: Span, type: str, symmetric: bool = False) -> Encoding:
        room = HEADROOM if type == "int16" and self.file.tensor(key).data is None else 1
        return Encoding.of_range(room * span[0], room * span[1], type, symmetric)

    def _adopt_dictated_scale(self, computation: Computation) -> None:
        """Gives a group the scale that its writer must use, if that covers the group's span."""
        g, op, _, group = computation
        (low, high), types = self._spans[group], {self.type_of(g, op)}
        if op.kind == "SOFTMAX":  # whose int8 scale suits it also if it runs in int16
            types.add(self.activation_type)
        for type in types if op.kind != "CAST" else ():
            if not (fixed := forms.FIXED.get((op.kind, type))):
                continue
            info = np.iinfo(type)
            first, last = (fixed.scale * (q - fixed.zero_point) for q in (info.min, info.max + 1))
            covers = (op.kind == "LOG_SOFTMAX" or first <= low) and high <= last
            if covers and not (fixed.zero_point and group in self.groups.carried):
                self._dictated[group, type] = Encoding(type, fixed)

    def _settle_states(self, g: int, op: FileOperator) -> None:
        """A fused operator changes its state in place, so nothing can convert that."""
        output = g, op.outputs[0]
        if op.kind == "SVDF":
            state = g, op.inputs[-1]
            self._states[self.groups.of[state]] = self.for_group(state, "int16")
        elif op.kind == forms.LSTM:
            h, c = (self.groups.of[g, op.inputs[i]] for i in operands.states(operands.LSTM))
            reach = HEADROOM * self.ranges.get((output, "c"), (0, 0))[1]
            power = min(math.ceil(math.log2(max(reach, 1))), 6)  # as far as LiteRT goes
            self._states[c] = Encoding("int16", Quantization(2.0 ** (power - 15)))
            self._states.setdefault(h, self._lstm_output(output, op))

    def _lstm_output(self, key: Key, op: FileOperator) -> Encoding:
        """Returns h's encoding, which is its group's unless that is much coarser than h needs."""
        # LiteRT clips a projection around the code 0.
        clipped = "a projection" in lstm_extras(op) and bool(table_of(op).projClip)
        own = self._of_span(key, self.ranges.get(key, (0, 0)), self.activation_type, clipped)
        shared = self.for_group(key, self.activation_type)
        return own if clipped or shared.scale > 1.5 * own.scale else shared
