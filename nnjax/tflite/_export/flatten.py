"""Converting the nodes that lowering made into a `File`, with numbered and named tensors."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nnjax._base.source import Source
from nnjax._graph.graph import Quantization
from nnjax.tflite._export import sizes
from nnjax.tflite._export.builtin import Named
from nnjax.tflite._export.nodes import Node, Operand, Region, Value
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.links import groups, keys, operators_of


def to_file(main: Region, names: Sequence[str]) -> tuple[File, dict[int, Source]]:
    """Returns the file, and the source of each of its operators by the operator's `id`.

    `names` has the names of the main region's inputs, and then those of its outputs.
    """
    flattener = _Flattener()
    flattener.names |= zip(main.inputs + main.outputs, names, strict=True)
    flattener.add(main)
    file = File(tuple(graph for _, graph in sorted(flattener.graphs.items())), {})
    return _with_declared_sizes(_with_scales_on_copies(file)), flattener.sources


class _Flattener:
    def __init__(self) -> None:
        self.graphs: dict[int, FileGraph] = {}
        self.names: dict[Value, str] = {}
        self.sources: dict[int, Source] = {}
        self.counts = collections.Counter[str]()

    def number(self, kind: str) -> int:
        """Returns 0 the first time that it is called for a kind, then 1, and so on."""
        self.counts[kind] += 1
        return self.counts[kind] - 1

    def add(self, region: Region) -> int:
        """Adds a region and the regions that it calls as subgraphs. Returns the region's index."""
        index = self.number("subgraph")
        tensors: list[FileTensor] = []
        indices: dict[Hashable, int] = {}  # of the tensor for each `Value` and each constant

        def new(value: Operand, name: str, **fields: Any) -> int:
            if isinstance(value, Value):
                indices[value] = len(tensors)
                name = self.names.get(value, name)
            tensors.append(FileTensor(name, value.dtype.name, value.shape, **fields))
            return len(tensors) - 1

        def scaled(index: int, quantization: Quantization | None) -> int:
            """Returns a tensor with these codes and the quantization that their reader expects.

            The first reader sets the tensor's own quantization. A reader that expects another gets
            a copy.
            """
            tensor = tensors[index]
            if quantization is None or tensor.quantization in (None, quantization):
                tensors[index] = tensor._replace(quantization=tensor.quantization or quantization)
                return index
            tensors.append(tensor._replace(name=f"{tensor.name}/copy", quantization=quantization))
            shape = np.array([-1 if sizes.is_open(n) else n for n in tensor.shape], np.int32)
            inputs = index, new(shape, f"{tensor.name}/shape", data=shape)
            operators.append(FileOperator("RESHAPE", inputs, (len(tensors) - 2,)))
            return len(tensors) - 2

        def operator(node: Node) -> FileOperator:
            call, operands = node.call, iter(node.operands)
            name = f"{call.kind.lower()}_{self.number(call.kind)}"

            def read(position: int, label: Named | None) -> int:
                if label is None:
                    return -1
                if isinstance(value := next(operands), Value):
                    return scaled(indices[value], label.quantization)
                if (key := (label.share_key or node, position)) not in indices:
                    fields = {"variable": True} if label.variable else {"data": value}
                    own_name = f"{name}/{label.name or position}"
                    indices[key] = new(value, own_name, quantization=label.quantization, **fields)
                return indices[key]

            inputs = tuple(read(*item) for item in enumerate(call.inputs))
            result_scale, others = next(iter(call.scales), None), call.scales[1:]
            intermediates = tuple(
                new(
                    np.zeros(0, np.int8 if i == 4 else np.int16),
                    f"{name}/intermediate_{i}",
                    quantization=scale,
                )
                for i, scale in enumerate(others)
            )
            outputs = tuple(
                new(value, f"{name}:{i}", variable=call.variable, quantization=result_scale)
                for i, value in enumerate(node.results)
            )
            fields = {
                k: self.add(v) if isinstance(v, Region) else v for k, v in call.options.items()
            }
            result = FileOperator(
                call.kind, inputs, outputs, options.table(call.kind, **fields), intermediates
            )
            self.sources[id(result)] = node.source
            return result

        inputs = tuple(new(value, "input") for value in region.inputs)
        operators: list[FileOperator] = []
        for node in region.nodes():
            operators.append(operator(node))
        outputs = tuple(indices[value] for value in region.outputs)
        self.graphs[index] = FileGraph(
            tuple(tensors), tuple(operators), inputs, outputs, "main" * (not index)
        )
        return index


def _with_scales_on_copies(file: File) -> File:
    """Copies each quantization across RESHAPEs, so that it reaches the inputs and outputs."""
    copies = (
        keys(g, (op.inputs[0], *op.outputs)) for g, op in operators_of(file) if op.kind == "RESHAPE"
    )
    changed = {}
    for key, group in groups(copies).items():
        if len(found := {file.tensor(other).quantization for other in group} - {None}) == 1:
            changed[key] = file.tensor(key)._replace(quantization=found.pop())
    return file.with_tensors(changed)


def _with_declared_sizes(file: File) -> File:
    """Replaces each symbolic size by a number, and marks its axis as open.

    A file needs a number for every size. LiteRT uses it until the caller resizes an input.
    """
    tensors = {
        (g, i): tensor
        for g, graph in enumerate(file.graphs)
        for i, tensor in enumerate(graph.tensors)
        if sizes.is_open(*tensor.shape)
    }
    values = sizes.smallest(n for t in tensors.values() for n in t.shape if sizes.is_open(n))
    return file.with_tensors(
        {
            key: tensor._replace(
                shape=tuple(sizes.evaluate(size, values) for size in tensor.shape),
                open_axes=frozenset(i for i, n in enumerate(tensor.shape) if sizes.is_open(n)),
            )
            for key, tensor in tensors.items()
        }
    )
