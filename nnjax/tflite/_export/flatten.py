"""From the nodes that lowering made to the graphs of a file."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from nnjax._base.source import Source
from nnjax._graph.graph import Quantization
from nnjax.tflite._export import sizes
from nnjax.tflite._export.builtin import Named
from nnjax.tflite._export.nodes import Node, Region, Value
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.links import groups, keys, operators_of


def to_file(main: Region, names: Sequence[str]) -> tuple[File, dict[int, Source]]:
    """`names` are those of the inputs, then of the outputs. Each operator's id has its source."""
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
        self.counts[kind] += 1
        return self.counts[kind] - 1

    def add(self, region: Region) -> int:
        index, tensors, indices = self.number("subgraph"), list[FileTensor](), dict[Hashable, int]()

        def new(value: Any, name: str, **fields: Any) -> int:
            if isinstance(value, Value):
                indices[value], name = len(tensors), self.names.get(value, name)
            tensors.append(FileTensor(name, value.dtype.name, value.shape, **fields))
            return len(tensors) - 1

        def scaled(index: int, quantization: Quantization | None) -> int:
            """Codes get the scale of the operator that reads them. A second one needs a copy."""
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
    """Spreads scales across RESHAPEs, so that the file's inputs and outputs have them."""
    copies = (
        keys(g, (op.inputs[0], *op.outputs)) for g, op in operators_of(file) if op.kind == "RESHAPE"
    )
    changed = {}
    for key, group in groups(copies).items():
        if len(found := {file.tensor(other).quantization for other in group} - {None}) == 1:
            changed[key] = file.tensor(key)._replace(quantization=found.pop())
    return file.with_tensors(changed)


def _with_declared_sizes(file: File) -> File:
    """A file has a number for each open size too, which holds until an input is resized."""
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
