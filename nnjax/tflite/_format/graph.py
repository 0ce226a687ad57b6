"""The records that represent a `.tflite` file in memory.

The reader and export both produce a `File`, and each pass maps one `File` to another. A tensor or
an operator that was read from a file keeps the schema's object as `stored`, so that the fields that
nnjax does not use survive when it is written again.

Throughout `nnjax.tflite`, `g` is the index of a subgraph, an operator's "kind" is its name in the
schema, such as "ADD", and a "position" is a place among an operator's or a graph's inputs or
outputs.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.schema import SchemaObject

MAX_BYTES = 2**31 - 1  # the limit of a flatbuffer, and so of a file and of one tensor
MAX_TABLES = 200_000  # the limit on a file's subgraphs, tensors, operators and buffers in all

NARROW = "int8", "uint8", "int16"  # the types that most operators take for quantized numbers
CUSTOM = "custom operator "  # a custom operator's kind is this prefix and then its name

Key = tuple[int, int]  # identifies a tensor: its subgraph's index, and its index in that subgraph

T = TypeVar("T")


class FileTensor(NamedTuple):
    name: str
    type: str  # the schema's name, in lower case
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # None unless the tensor is a constant
    variable: bool = False
    open_axes: frozenset[int] = frozenset()  # the axes whose size the caller may choose
    problem: str | None = None  # why nnjax cannot use the tensor, such as "string tensors"
    stored: SchemaObject = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type)


class FileOperator(NamedTuple):
    kind: str
    inputs: tuple[int, ...]  # the indices of tensors, with -1 for an omitted input
    outputs: tuple[int, ...]
    options: SchemaObject = None  # the table of options, if the operator has one
    intermediates: tuple[int, ...] = ()
    version: int | None = None  # None means the lowest that LiteRT allows
    stored: SchemaObject = None


@dataclasses.dataclass(frozen=True)
class FileGraph:
    tensors: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""

    @functools.cached_property
    def readers(self) -> dict[int, list[tuple[FileOperator, int]]]:
        """For each tensor's index, the operators that read it, each with the input's position."""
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
    inputs: dict[str, int]  # each tensor's index, by its name in the signature
    outputs: dict[str, int]


class File(NamedTuple):
    graphs: tuple[FileGraph, ...]
    signatures: dict[str, FileSignature]
    description: str = "nnjax"
    metadata: tuple[tuple[str, bytes], ...] = ()
    content: bytes = b""  # the bytes that were read, which may end in a zip archive

    def tensor(self, key: Key) -> FileTensor:
        return self.graphs[key[0]].tensors[key[1]]

    def with_tensors(self, changed: Mapping[Key, FileTensor]) -> "File":
        def updated(g: int, graph: FileGraph) -> FileGraph:
            tensors = (changed.get((g, i), tensor) for i, tensor in enumerate(graph.tensors))
            return dataclasses.replace(graph, tensors=tuple(tensors))

        return self._replace(graphs=tuple(updated(*item) for item in enumerate(self.graphs)))


def at(items: Sequence[T] | None, index: int, where: str, what: str) -> T:
    """Returns `items[index]`, for an index that a file supplies and that may be out of range.

    In the error, `where` names the part of the file that holds the index, and `what` names an item.
    """
    if not 0 <= index < len(items or ()):
        raise ValueError(f"{where} refers to {what} {index}, but there are {len(items or ())}.")
    return (items or ())[index]
