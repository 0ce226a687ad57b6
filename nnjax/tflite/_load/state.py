"""A model's state: its variable tensors and resource variables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File, FileGraph, FileTensor, Key
from nnjax.tflite._format.links import accesses
from nnjax.tflite._load import floats
from nnjax.tflite._load.operators import states_of


class Variable(NamedTuple):
    """One array of a model's state."""

    tensor: FileTensor  # for its type and shape
    key: Key | None  # None for a resource variable
    start: float | None = None  # the initial value, if `in_floats` has dequantized it

    def zeros(self) -> np.ndarray:
        """Returns a fresh interpreter's value: the zero point for int8, and 0 for other types."""
        quantization = self.tensor.quantization if self.tensor.type == "int8" else None
        value = np.array(quantization.zero_point if quantization else 0, self.tensor.dtype)
        return np.broadcast_to(
            value if self.start is None else np.float32(self.start), self.tensor.shape
        )

    def in_floats(self) -> "Variable":
        """Returns the variable as float32, starting at the value that its first code stands for."""
        if not floats.has_scale(self.tensor):
            return self
        start = floats.real(self.tensor, self.zeros().ravel()[:1]).sum()
        return Variable(self.tensor._replace(type="float32", quantization=None), self.key, start)


def find_variables(file: File) -> dict[str, Variable]:
    """Returns the resource variables and then the variable tensors, by unique names."""
    variables: dict[str, Variable] = {}
    for name, g, op in accesses(file):
        value = file.tensor((g, (*op.inputs, *op.outputs)[-1]))
        variables.setdefault(name, Variable(value, None))
    for g, graph in enumerate(file.graphs):
        for index in sorted(set(_variable_tensors(graph))):
            name = graph.tensors[index].name
            while not name or name in variables:
                name += f"#{g}.{index}"
            variables[name] = Variable(graph.tensors[index], (g, index))
    return variables


def never_filled(file: File) -> list[str]:
    """Describes each resource variable that the file reads and never writes."""
    found = list(accesses(file))
    filled = {name for name, _, op in found if op.kind == "ASSIGN_VARIABLE"}
    return [
        f"the variable '{printable(name)}', which the file reads but never fills"
        for name in dict.fromkeys(name for name, _, _ in found if name not in filled)
    ]


def _variable_tensors(graph: FileGraph) -> Iterator[int]:
    """Yields the index of each tensor that holds a state, perhaps more than once.

    Older files do not mark states as variable. There, a state is an input of a recurrent operator
    that has no data and that nothing writes.
    """
    written = {*graph.inputs, *(i for op in graph.operators for i in op.outputs)}
    for op in graph.operators:
        recurrent = bool(states_of(op))
        for index in op.inputs:
            if index >= 0 and index not in written:
                tensor = graph.tensors[index]
                unwritten = recurrent and tensor.data is None and tensor.shape and all(tensor.shape)
                if tensor.variable or unwritten:
                    yield index
