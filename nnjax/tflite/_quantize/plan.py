"""Chooses the type, scale and zero point of each float tensor."""

import collections
import copy
import math
from collections.abc import Mapping
from typing import Self

import numpy as np

from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import FileOperator, Key
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import table_of
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Calibration
from nnjax.tflite._quantize.groups import Computation, Group, Groups, state_pairs
from nnjax.tflite._quantize.histogram import BINS, Histogram
from nnjax.tflite._quantize.rounding import FLOAT, TYPES, Encoding
from nnjax.tflite._quantize.spans import FINEST, Span, limited, spans
from nnjax.tflite._targets import Target
from nnjax.tflite._targets.fused_lstm import LSTMVariant
from nnjax.tflite._targets.operators import STRUCTURAL, record_of

# An int16 activation covers this many times its calibrated range, since it has bits to spare for
# values that the data did not show.
HEADROOM = 2


class Plan:
    """The encoding of every tensor, and the type of every operator.

    A plan is not changed once it is made. `with_limits` and `with_types` return variants of it, for
    clipping and for widening.
    """

    def __init__(
        self, calibration: Calibration, activation_type: str, target: Target, float_io: bool
    ) -> None:
        self.calibration, self.target, self.float_io = calibration, target, float_io
        self.activation_type = activation_type  # of most tensors: some are int16 in any mode
        self.file = calibration.runner.file
        self.ranges = calibration.ranges
        pairing = calibration.feeding.ports.pairing
        self.state_pairs = state_pairs(calibration.feeding, self.ranges)
        paired = [
            [pairing.input_keys[i], pairing.output_keys[o]] for i, o in self.state_pairs.items()
        ]
        self.groups = Groups(self.file, paired, self.ranges)
        self._logits = self._wide_logits()
        self._float_only = self._between_floats()
        self.full_spans = spans(self.file, self.groups, self.ranges)
        counts = collections.defaultdict[Group, np.ndarray](lambda: np.zeros(BINS))
        for key, histogram in calibration.histograms.items():
            counts[self.groups.of[key]] += histogram.counts
        self.histograms = {group: Histogram(total) for group, total in counts.items()}
        self.limits: Mapping[Group, float] = {}  # the magnitudes at which spans are clipped
        self.widened: Mapping[Group, str] = {}  # the types that `max_error` has widened groups to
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
        """Recomputes all that depends on the limits and the widened types."""
        self._spans = limited(self.file, self.groups, self.full_spans, self.limits)
        self._dictated: dict[tuple[Group, str], Encoding] = {}
        self._states: dict[Group, Encoding] = {}
        for computation in self.groups.computations:
            self._adopt_dictated_scale(computation)
        for computation in self.groups.computations:
            self._settle_states(computation.graph, computation.op)

    def type_of(self, g: int, op: FileOperator) -> str:
        """Returns the type that an operator runs in: its result's type, if the target allows it."""
        graph = self.file.graphs[g]
        possible = forms.types(op, graph, self.target)
        last = forms.floats(op, graph)[-1]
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
        usual = "float32" if group in self._float_only else "int16" if is_wide else "int8"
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
        # Micro resets a resource variable to the code 0, so a state needs a zero point of 0.
        return self._of_span(group, self.span(key), type, group in self.groups.carried)

    def for_reader(self, key: Key, type: str) -> Encoding:
        """Returns the encoding in which to read a tensor as `type`.

        If the tensor is stored in another type, it must be converted anyway. The copy then covers
        only the tensor's own range, which may be narrower than its group's.
        """
        if self.stored(key).type == type or key not in self.ranges:
            return self.for_group(key, type)
        low, high = self.ranges[key]
        lowest, highest = self.span(key)
        span = max(min(low, FINEST * lowest), lowest), min(max(high, FINEST * highest), highest)
        return self._of_span(key, span, type)

    def span(self, key: Key) -> Span:
        return self._spans[self.groups.of[key]]

    def _wide_logits(self) -> set[Group]:
        """Returns the inputs of softmaxes that are written by an operator that runs only in int16.

        Rounding such logits to int8 on the way would be the largest error in a classifier.
        """
        everything = self.groups.computations
        read = {c.inputs[0] for c in everything if c.op.kind == "SOFTMAX"}
        return {
            output
            for g, op, _, output in everything
            if output in read and forms.types(op, self.file.graphs[g], self.target) == ["int16"]
        }

    def _between_floats(self) -> set[Group]:
        """Returns the groups that are written and read only by operators with no integer form."""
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
        """Gives a group the fixed output scale of its writer, if that covers the group's span.

        For example, the runtimes demand a scale of 1/256 for the output of an int8 LOGISTIC.
        Adopting it saves a requantization.
        """
        g, op, _, group = computation
        low, high = self._spans[group]
        types = {self.type_of(g, op)}
        if op.kind == "SOFTMAX":  # the fixed int8 scale suits its result even if it runs in int16
            types.add(self.activation_type)
        for type in types if op.kind != "CAST" else ():
            if not (fixed := record_of(op.kind).fixed_output.get(type)):
                continue
            first, last = Encoding(type, fixed).bounds
            covers = (op.kind == "LOG_SOFTMAX" or first <= low) and high <= last + fixed.scale
            if covers and not (fixed.zero_point and group in self.groups.carried):
                self._dictated[group, type] = Encoding(type, fixed)

    def _settle_states(self, g: int, op: FileOperator) -> None:
        """Fixes the encodings of a fused operator's states.

        The operator updates them in place, so no conversion can be inserted around them.
        """
        output = g, op.outputs[0]
        if op.kind == "SVDF":
            state = g, op.inputs[-1]
            self._states[self.groups.of[state]] = self.for_group(state, "int16")
        elif op.kind == forms.LSTM:
            h, c = (self.groups.of[g, op.inputs[i]] for i in operands.states(operands.LSTM))
            reach = HEADROOM * self.ranges.get((output, "c"), (0, 0))[1]
            power = min(math.ceil(math.log2(max(reach, 1))), 6)  # LiteRT allows at most ±64
            self._states[c] = Encoding("int16", Quantization(2.0 ** (power - 15)))
            self._states.setdefault(h, self._lstm_output(output, op))

    def _lstm_output(self, key: Key, op: FileOperator) -> Encoding:
        """Returns h's encoding, which is its group's unless that is much coarser than h needs."""
        # LiteRT clips a projection symmetrically around the code 0, so the zero point must be 0.
        has_projection = LSTMVariant.of(op, self.file.graphs[key[0]]).has_projection
        clipped = has_projection and bool(table_of(op).projClip)
        own = self._of_span(key, self.ranges.get(key, (0, 0)), self.activation_type, clipped)
        shared = self.for_group(key, self.activation_type)
        return own if clipped or shared.scale > 1.5 * own.scale else shared
