"""Which of an integer file's operators are wrapped for training, and with what."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.kinds import MOVING
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._load import operators
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.floats import has_scale
from nnjax.tflite._load.training import Operator, StraightThrough, over_time
from nnjax.tflite._targets.micro import Target


class Trained(NamedTuple):
    operator: Operator
    scales: list[Key]  # the constants that it takes after the operator's own inputs


class TrainedOperators:
    def __init__(self, file: File, target: Target, scales: Mapping[Key, Key]) -> None:
        """`scales` gives the constant that holds a tensor's scale, if that is learned."""
        self._file, self._constants = file, Constants(file)
        self._target, self._scales = target, scales
        self._rounded = set[Key]()  # the tensors whose values stand for codes exactly
        self._wrapped = set[Key]()  # operators, by their first outputs
        for g, op in operators_of(file):
            if op.kind not in operators.STRUCTURAL and op.outputs:
                self._visit(g, op)

    def _visit(self, g: int, op: FileOperator) -> None:
        graph = self._file.graphs[g]
        inputs, outputs = (_coded(graph, indices) for indices in (op.inputs, op.outputs))
        if not (inputs or outputs) or operators.SPECS[op.kind].shapes_only:
            return
        grids = {graph.tensors[index].quantization for index in inputs + outputs}
        are_rounded = all((g, index) in self._rounded for index in inputs)
        # Moving values and rounding them can be done in either order, so a reader may round them.
        if op.kind in MOVING and len(grids) == 1 and not are_rounded:
            are_computed = all(self._stored(g, index).data is None for index in inputs)
            if are_computed and not any(_leaves(graph, index) for index in outputs):
                return
        if op.kind not in MOVING or len(grids) > 1 or not are_rounded:
            self._wrapped.add((g, op.outputs[0]))
        self._rounded.update((g, i) for i in outputs if graph.tensors[i].dtype.itemsize <= 2)

    def _stored(self, g: int, index: int) -> FileTensor:
        """The tensor, with its data also if that is handed into a subgraph."""
        data = self._file.tensor(self._constants.origin((g, index))).data
        return self._file.tensor((g, index))._replace(data=data)

    def at(
        self, g: int, place: int, smooth: Operator, options: dict[str, Any], positions: list[int]
    ) -> Trained | None:
        """The integer operator at this place, with the derivative of the smooth one.

        `positions` are those of the inputs that it takes as tensors. None is returned if the
        smooth operator gives the same values.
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
    """Whether a tensor goes to the caller, to a variable or to another subgraph."""
    readers = graph.readers.get(index, ())
    return index in graph.outputs or any(op.kind in operators.STRUCTURAL for op, _ in readers)


def _for_one_step(operator: Operator, options: Mapping[str, Any]) -> Operator:
    return functools.partial(operator, **{k: v for k, v in options.items() if k != "time_major"})
