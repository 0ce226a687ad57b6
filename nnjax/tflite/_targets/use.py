"""A view of an operator together with its tensors, for the checks and substitutes to read."""

from typing import Any

from nnjax.tflite._format.graph import FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.options import table_of
from nnjax.tflite._format.schema import SchemaObject
from nnjax.tflite._targets.operators import main_input


class Use:
    """One operator in a graph. It must have its main input and an output.

    `inputs` has the input tensors by position, with None for an omitted one. `main` is the input
    whose type selects the kernel, and `output` is the first output.
    """

    def __init__(self, op: FileOperator, graph: FileGraph) -> None:
        self.op, self.graph = op, graph
        self.inputs = {p: graph.tensors[i] if i >= 0 else None for p, i in enumerate(op.inputs)}
        self.main: FileTensor = graph.tensors[op.inputs[main_input(op)]]
        self.output = graph.tensors[op.outputs[0]]

    @property
    def options(self) -> SchemaObject:
        return table_of(self.op)

    def type(self, position: int) -> str | None:
        return tensor.type if (tensor := self.inputs.get(position)) else None

    def data(self, position: int) -> Any:
        """Returns the NumPy array of a constant input, or None if it is computed or omitted."""
        return tensor.data if (tensor := self.inputs.get(position)) else None
