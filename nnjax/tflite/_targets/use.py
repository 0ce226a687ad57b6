"""An operator together with its tensors, as the rules for a runtime look at it."""

from typing import Any

from nnjax.tflite._format.graph import FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.kinds import main_input
from nnjax.tflite._format.options import table_of


class Use:
    """The operator must have its main input and an output."""

    def __init__(self, op: FileOperator, graph: FileGraph) -> None:
        self.op, self.graph = op, graph
        self.inputs = {p: graph.tensors[i] if i >= 0 else None for p, i in enumerate(op.inputs)}
        self.main: FileTensor = graph.tensors[op.inputs[main_input(op)]]
        self.output = graph.tensors[op.outputs[0]]

    @property
    def options(self) -> Any:
        return table_of(self.op)

    def type(self, position: int) -> str | None:
        return tensor.type if (tensor := self.inputs.get(position)) else None

    def data(self, position: int) -> Any:
        return tensor.data if (tensor := self.inputs.get(position)) else None
