"""A mutable graph, in which a pass writes the replacement for one of a file's graphs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.schema import field_name, schema


class Draft:
    """A subgraph under construction, which will be at `index` in the file.

    It starts with no operators, and with all the tensors of the `old` graph at their old indices.
    The methods refer to tensors by index. Those that write an operator with one output return that
    output's index, so that calls can be nested.
    """

    def __init__(self, index: int, old: FileGraph) -> None:
        self.index, self.old = index, old
        self.tensors = list(old.tensors)
        self.operators: list[FileOperator] = []
        self.inputs, self.outputs = list(old.inputs), list(old.outputs)

    @classmethod
    def empty(cls, index: int) -> Self:
        return cls(index, FileGraph((), (), (), ()))

    def add(self, tensor: FileTensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def like(self, index: int, suffix: str, **fields: Any) -> int:
        """Adds a copy of a tensor, with `suffix` after its name and with `fields` replaced.

        The copy is neither a constant nor a variable, unless `fields` make it one.
        """
        tensor = self.tensors[index]
        plain = tensor._replace(name=f"{tensor.name}/{suffix}", data=None, variable=False)
        return self.add(plain._replace(stored=None, **fields))

    def constant(
        self, values: ArrayLike, dtype: DTypeLike = np.int32, name: str = "constant"
    ) -> int:
        data = np.asarray(values, dtype)
        return self.add(FileTensor(name, data.dtype.name, data.shape, data=data))

    def emit(self, kind: str, inputs: Sequence[int], output: int, **fields: Any) -> int:
        """Appends an operator. `fields` are its options, in snake case."""
        table = options.table(kind, **fields)
        self.operators.append(FileOperator(kind, tuple(inputs), (output,), table))
        return output

    def reshape(self, x: int, output: int) -> int:
        """Appends a RESHAPE of x to the output's declared shape, which may have one open axis."""
        tensor = self.tensors[output]
        sizes = [-1 if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
        return self.emit("RESHAPE", [x, self.constant(sizes)], output)

    def reshaped(self, index: int, shape: Sequence[int]) -> int:
        """Returns a tensor with the same values in a fixed `shape`. A constant needs no RESHAPE."""
        tensor = self.tensors[index]
        if tensor.shape == (shape := tuple(shape)):
            return index
        if tensor.data is not None:
            return self.add(tensor._replace(shape=shape, data=tensor.data.reshape(shape)))
        return self.reshape(index, self.like(index, "reshaped", shape=shape))

    def broadcast(self, x: int, output: int) -> int:
        """Appends a BROADCAST_TO of x to the output's declared shape."""
        return self.emit("BROADCAST_TO", [x, self.constant(self.tensors[output].shape)], output)

    def split(self, x: int, axis: int, parts: Sequence[int]) -> None:
        inputs, table = (self.constant(axis), x), options.table("SPLIT", num_splits=len(parts))
        self.operators.append(FileOperator("SPLIT", inputs, tuple(parts), table))

    def again(self, op: FileOperator, inputs: Sequence[int], output: int, **fields: Any) -> int:
        """Appends a copy of `op` with other operands, and with the options in `fields` changed."""
        table = copy.copy(options.table_of(op) if fields else op.options)
        for name, value in fields.items():
            setattr(table, field_name(name), value)
        self.operators.append(FileOperator(op.kind, tuple(inputs), (output,), table))
        return output

    def pointwise_convolution(self, inputs: Sequence[int], output: int, **fields: Any) -> int:
        """Appends a CONV_2D with a 1x1 kernel and a stride of 1."""
        steps = dict.fromkeys(("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"), 1)
        valid = schema().Padding.VALID
        return self.emit("CONV_2D", inputs, output, padding=valid, **steps, **fields)

    def finish(self) -> FileGraph:
        sides = tuple(self.inputs), tuple(self.outputs)
        return FileGraph(tuple(self.tensors), tuple(self.operators), *sides, self.old.name)


def rewritten(file: File, rewrite: Callable[[Draft, FileOperator], object]) -> File:
    """Returns the file with each operator replaced by those that `rewrite` appends to the draft.

    If `rewrite` appends none, the operator is kept.
    """
    graphs = []
    for index, graph in enumerate(file.graphs):
        draft = Draft(index, graph)
        for op in graph.operators:
            count = len(draft.operators)
            rewrite(draft, op)
            if len(draft.operators) == count:
                draft.operators.append(op)
        graphs.append(draft.finish())
    return file._replace(graphs=tuple(graphs))
