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
    tensor: FileTensor  # for its type and shape
    key: Key | None  # None for a resource
    start: float | None = None  # if not that of its type

    def zeros(self) -> np.ndarray:
        """As in a fresh interpreter, where only int8 starts at its zero point."""
        quantization = self.tensor.quantization if self.tensor.type == "int8" else None
        value = np.array(quantization.zero_point if quantization else 0, self.tensor.dtype)
        return np.broadcast_to(
            value if self.start is None else np.float32(self.start), self.tensor.shape
        )

    def in_floats(self) -> "Variable":
        if not floats.has_scale(self.tensor):
            return self
        start = floats.real(self.tensor, self.zeros().ravel()[:1]).sum()
        return Variable(self.tensor._replace(type="float32", quantization=None), self.key, start)


def find_variables(file: File) -> dict[str, Variable]:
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
    """Older files do not mark a state as variable. They leave it unwritten."""
    written = {*graph.inputs, *(i for op in graph.operators for i in op.outputs)}
    for op in graph.operators:
        recurrent = bool(states_of(op))
        for index in op.inputs:
            if index >= 0 and index not in written:
                tensor = graph.tensors[index]
                unwritten = recurrent and tensor.data is None and tensor.shape and all(tensor.shape)
                if tensor.variable or unwritten:
                    yield index
