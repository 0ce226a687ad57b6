"""The one form of a file's graphs. Reading and exporting make it, and passes map it to another.

A record that was read keeps the schema's object as `stored`, so that writing it again loses no
field that nnjax has no use for.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax._graph.graph import Quantization

MAX_BYTES = 2**31 - 1  # of a file, as of any flatbuffer, and of one tensor
MAX_TABLES = 200_000  # subgraphs, tensors, operators and buffers together

NARROW = "int8", "uint8", "int16"  # the types that most operators take for quantized numbers
CUSTOM = "custom operator "  # with its name, the kind of one that is not built in

Key = tuple[int, int]  # a subgraph's index, and a tensor's within it


class FileTensor(NamedTuple):
    name: str
    type: str  # the schema's name, in lower case
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # of a constant
    variable: bool = False
    open_axes: frozenset[int] = frozenset()  # those whose size the file leaves to the caller
    problem: str | None = None  # why nnjax cannot take it
    stored: Any = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type)


class FileOperator(NamedTuple):
    kind: str
    inputs: tuple[int, ...]  # -1 where omitted
    outputs: tuple[int, ...]
    options: Any = None  # the schema's object
    intermediates: tuple[int, ...] = ()
    version: int | None = None  # by default, the lowest that LiteRT allows
    stored: Any = None


@dataclasses.dataclass(frozen=True)
class FileGraph:
    tensors: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""

    @functools.cached_property
    def readers(self) -> dict[int, list[tuple[FileOperator, int]]]:
        """For each tensor, the operators that read it, and as which input."""
        found: dict[int, list[tuple[FileOperator, int]]] = {}
        for op in self.operators:
            for position, index in enumerate(op.inputs):
                found.setdefault(index, []).append((op, position))
        return found

    @functools.cached_property
    def writers(self) -> dict[int, FileOperator]:
        return {index: op for op in self.operators for index in op.outputs}


class FileSignature(NamedTuple):
    graph: int
    inputs: dict[str, int]  # tensors by name
    outputs: dict[str, int]


class File(NamedTuple):
    graphs: tuple[FileGraph, ...]
    signatures: dict[str, FileSignature]
    description: str = "nnjax"
    metadata: tuple[tuple[str, bytes], ...] = ()
    content: bytes = b""  # that it was read from, which may end in a zip archive

    def tensor(self, key: Key) -> FileTensor:
        return self.graphs[key[0]].tensors[key[1]]

    def with_tensors(self, changed: Mapping[Key, FileTensor]) -> "File":
        def updated(g: int, graph: FileGraph) -> FileGraph:
            tensors = (changed.get((g, i), tensor) for i, tensor in enumerate(graph.tensors))
            return dataclasses.replace(graph, tensors=tuple(tensors))

        return self._replace(graphs=tuple(updated(*item) for item in enumerate(self.graphs)))


def at(items: Sequence[Any] | None, index: int, where: str, what: str) -> Any:
    if not 0 <= index < len(items or ()):
        raise ValueError(f"{where} refers to {what} {index}, but there are {len(items or ())}.")
    return (items or ())[index]
