"""Decides which operators of an integer file need a `StraightThrough` wrapper for training.

A trainable model runs the file's float form. An operator that computes on codes is wrapped, so that
it gives the device's values. One that only moves values, such as RESHAPE, can often stay as it is.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnjax._graph.graph import Operator
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._load import operators
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.floats import has_scale
from nnjax.tflite._load.training import StraightThrough, over_time
from nnjax.tflite._targets import Target
from nnjax.tflite._targets.operators import MOVING, STRUCTURAL


class Trained(NamedTuple):
    operator: Operator
    scales: list[Key]  # the constants with learned scales, which follow the operator's own inputs


class TrainedOperators:
    def __init__(self, file: File, target: Target, scales: Mapping[Key, Key]) -> None:
        """`scales` maps each tensor with a learned scale to the constant that holds that scale."""
        self._file = file
        self._constants = Constants(file)
        self._target = target
        self._scales = scales
        self._rounded = set[Key]()  # the tensors whose float values are already on their grids
        self._wrapped = set[Key]()  # the operators to wrap, each by the key of its first output
        for g, op in operators_of(file):
            if op.kind not in STRUCTURAL and op.outputs:
                self._visit(g, op)

    def _visit(self, g: int, op: FileOperator) -> None:
        """Records whether the operator needs a wrapper, and which of its outputs are rounded."""
        graph = self._file.graphs[g]
        inputs, outputs = (_coded(graph, indices) for indices in (op.inputs, op.outputs))
        if not (inputs or outputs) or operators.SPECS[op.kind].shapes_only:
            return
        grids = {graph.tensors[index].quantization for index in inputs + outputs}
        are_rounded = all((g, index) in self._rounded for index in inputs)
        # Moving values commutes with rounding them, so a later operator can do the rounding.
        if op.kind in MOVING and len(grids) == 1 and not are_rounded:
            are_computed = all(self._stored(g, index).data is None for index in inputs)
            if are_computed and not any(_leaves(graph, index) for index in outputs):
                return
        if op.kind not in MOVING or len(grids) > 1 or not are_rounded:
            self._wrapped.add((g, op.outputs[0]))
        self._rounded.update((g, i) for i in outputs if graph.tensors[i].dtype.itemsize <= 2)

    def _stored(self, g: int, index: int) -> FileTensor:
        """Returns the tensor, with its data even if it is a constant passed into a subgraph."""
        data = self._file.tensor(self._constants.origin((g, index))).data
        return self._file.tensor((g, index))._replace(data=data)

    def at(
        self, g: int, place: int, smooth: Operator, options: Mapping[str, Any], positions: list[int]
    ) -> Trained | None:
        """Returns the integer operator at `place` in subgraph `g`, with the derivative of `smooth`.

        `smooth` is its float form, which takes `options`. `positions` are those of the inputs that
        are passed as tensors. Returns None if the operator needs no wrapper.
        """
        graph = self._file.graphs[g]
        op = graph.operators[place]
        if not op.outputs or (g, op.outputs[0]) not in self._wrapped:
            return None
        spec, exact_options = operators.translate(op, graph, self._target)
        inputs = [op.inputs[position] for position in positions]
        indices = [*inputs, *op.outputs, *(op.inputs[position] for position in spec.states)]
        learned = {p: self._scales[g, i] for p, i in enumerate(indices) if (g, i) in self._scales}
        step = StraightThrough(
            op.kind,
            _for_one_step(spec.operator, exact_options),
            _for_one_step(smooth, options),
            tensors=[None if index < 0 else self._stored(g, index) for index in indices],
            rounded={p for p, index in enumerate(inputs) if (g, index) in self._rounded},
            learned=[*learned],
        )
        operator = over_time(step, options["time_major"]) if "time_major" in options else step
        return Trained(operator, [*learned.values()])


def _coded(graph: FileGraph, indices: Sequence[int]) -> list[int]:
    return [index for index in indices if index >= 0 and has_scale(graph.tensors[index])]


def _leaves(graph: FileGraph, index: int) -> bool:
    """Returns whether a tensor leaves its subgraph: for the caller, a variable or a subgraph."""
    readers = graph.readers.get(index, ())
    return index in graph.outputs or any(op.kind in STRUCTURAL for op, _ in readers)


def _for_one_step(operator: Operator, options: Mapping[str, object]) -> Operator:
    """Binds the options except `time_major`, so that a sequence operator takes a single step."""
    return functools.partial(operator, **{k: v for k, v in options.items() if k != "time_major"})
