"""From the nodes that lowering made to the graphs of a file."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._export.builtin import Named
from nnjax.tflite._export.nodes import Node, Region, Value
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileSignature, FileTensor


def to_file(main: Region, input_names: Sequence[str], output_names: Sequence[str]) -> File:
    flattener = _Flattener()
    flattener.names |= zip(main.inputs + main.outputs, (*input_names, *output_names), strict=True)
    graph = flattener.graphs[flattener.add(main)]
    inputs = dict(zip(input_names, graph.inputs, strict=True))
    outputs = dict(zip(output_names, graph.outputs, strict=True))
    graphs = tuple(graph for _, graph in sorted(flattener.graphs.items()))
    return File(graphs, {"serving_default": FileSignature(0, inputs, outputs)})


class _Flattener:
    def __init__(self) -> None:
        self.graphs: dict[int, FileGraph] = {}
        self.names: dict[Value, str] = {}
        self.counts = collections.Counter[str]()

    def number(self, kind: str) -> int:
        self.counts[kind] += 1
        return self.counts[kind] - 1

    def add(self, region: Region) -> int:
        index, tensors, indices = self.number("subgraph"), list[FileTensor](), dict[Value, int]()

        def new(value: Any, name: str, **fields: Any) -> int:
            if isinstance(value, Value):
                indices[value], name = len(tensors), self.names.get(value, name)
            tensors.append(FileTensor(name, value.dtype.name, value.shape, **fields))
            return len(tensors) - 1

        def operator(node: Node) -> FileOperator:
            call, operands = node.call, iter(node.operands)
            name = f"{call.kind.lower()}_{self.number(call.kind)}"

            def read(position: int, label: Named | None) -> int:
                if label is None:
                    return -1
                if isinstance(value := next(operands), Value):
                    return indices[value]
                scales = _quantization(label.scales)
                return new(
                    value, f"{name}/{label.name or position}", data=value, quantization=scales
                )

            inputs = tuple(read(*item) for item in enumerate(call.inputs))
            outputs = tuple(
                new(value, f"{name}:{i}", variable=call.variable)
                for i, value in enumerate(node.results)
            )
            fields = {
                k: self.add(v) if isinstance(v, Region) else v for k, v in call.options.items()
            }
            return FileOperator(call.kind, inputs, outputs, options.table(call.kind, **fields))

        inputs = tuple(new(value, "input") for value in region.inputs)
        operators = tuple(map(operator, region.nodes()))
        outputs = tuple(indices[value] for value in region.outputs)
        self.graphs[index] = FileGraph(
            tuple(tensors), operators, inputs, outputs, "main" * (not index)
        )
        return index


def _quantization(scales: Any) -> Quantization | None:
    if scales is None:
        return None
    values = tuple(np.asarray(scales, np.float32).tolist())
    return Quantization(values, axis=0) if len(values) > 1 else Quantization(values[0])
