"""The type and the scale of each float tensor."""

import collections
import copy
import math
from collections.abc import Mapping
from typing import Any, Self

from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import FileOperator, Key
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import table_of
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Calibration
from nnjax.tflite._quantize.groups import Computation, Group, Groups, state_pairs
from nnjax.tflite._quantize.histogram import Histogram
from nnjax.tflite._quantize.rounding import FLOAT, TYPES, Encoding
from nnjax.tflite._quantize.spans import FINEST, Span, limited, spans
from nnjax.tflite._targets.micro import Target, lstm_extras

HEADROOM = 2  # of int16, which has bits to spare for what the data did not show


class Plan:
    def __init__(
        self, calibration: Calibration, activation_type: str, target: Target, float_io: bool
    ) -> None:
        self.calibration, self.ranges, self.target = calibration, calibration.ranges, target
        self.activation_type = activation_type  # of most tensors: some are int16 in any mode
        self.float_io, self.file = float_io, calibration.program.file
        pairing = calibration.feeding.ports.pairing
        self.state_pairs = state_pairs(calibration.feeding, self.ranges)
        paired = [
            [pairing.input_keys[i], pairing.output_keys[o]] for i, o in self.state_pairs.items()
        ]
        self.groups = Groups(self.file, paired, self.ranges)
        self._logits = self._wide_logits()
        self._formless = self._between_floats()
        self.full_spans = spans(self.file, self.groups, self.ranges)
        counts = collections.defaultdict[Group, Any](float)
        for key, histogram in calibration.histograms.items():
            counts[self.groups.of[key]] += histogram.counts
        self.histograms = {group: Histogram(total) for group, total in counts.items()}
        self.limits: Mapping[Group, float] = {}  # the sizes at which spans are cut off
        self.widened: Mapping[Group, str] = {}  # types that are wider than usual
        self.widened_ports: Mapping[Key, str] = {}  # likewise, for inputs and outputs
        self._settle()

    def with_limits(self, limits: Mapping[Group, float]) -> Self:
        plan = copy.copy(self)
        plan.limits = limits
        plan._settle()
        return plan

    def with_types(self, groups: Mapping[Group, str], ports: Mapping[Key, str]) -> Self:
        plan = copy.copy(self)
        plan.widened, plan.widened_ports = groups, ports
        plan._settle()
        return plan

    def _settle(self) -> None:
        self._spans = limited(self.file, self.groups, self.full_spans, self.limits)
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
        if wanted == "float32" or not possible:
            return "float32"
        if op.kind == "SOFTMAX" and self.groups.of[g, op.inputs[0]] in self._logits:
            wanted = "int16"
        return wanted if wanted in possible else possible[0]

    def stored(self, key: Key) -> Encoding:
        """Returns the tensor's encoding in the file. A reader that needs another converts it."""
        group = self.groups.of[key]
        is_wide = group in self.groups.wide or group in self._logits
        usual = "float32" if group in self._formless else "int16" if is_wide else "int8"
        type = max(self.activation_type, usual, self.widened.get(group, usual), key=TYPES.index)
        return self._states.get(group) or self.for_group(key, type)

    def read_as(self, g: int, op: FileOperator, index: int) -> Encoding:
        """Returns the encoding in which an operator takes one of its float inputs."""
        type = self.type_of(g, op)
        if op.kind in forms.OF_ONE_SCALE:
            return self.for_group((g, forms.floats(op, self.file.graphs[g])[-1]), type)
        return self.for_reader((g, index), type)

    def port(self, key: Key) -> Encoding:
        """Returns the encoding in which the caller passes an input, or gets an output."""
        if self.float_io:
            return FLOAT
        if any(key in pair for pair in self.groups.state_pairs):
            return self.stored(key)
        return self.for_reader(key, self.widened_ports.get(key, self.activation_type))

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

    def _between_floats(self) -> set[Group]:
        """The groups that only operators without an integer form write and read."""
        touched: dict[bool, set[Group]] = {True: set(), False: set()}
        for g, op in operators_of(self.file):
            graph = self.file.graphs[g]
            operands = (self.groups.of[g, index] for index in forms.floats(op, graph))
            if forms.floats(op, graph):
                is_float = op.kind not in STRUCTURAL and not forms.types(op, graph, self.target)
                touched[is_float].update(operands)
        return touched[True] - touched[False]

    def _of_span(self, key: Key, span: Span, type: str, symmetric: bool = False) -> Encoding:
        if type == "float32":
            return FLOAT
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
            first, last = Encoding(type, fixed).bounds
            covers = (op.kind == "LOG_SOFTMAX" or first <= low) and high <= last + fixed.scale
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
