"""Decodes a `GraphProto` into dataclasses, with dead nodes removed and the rest sorted."""

import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nnjax._jaxpr.dead_code import live_nodes
from nnjax.onnx._messages import Message, damaged, package
from nnjax.onnx._support import decoded


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An initializer, or the tensor of a Constant node."""

    name: str
    array: np.ndarray
    message: Message  # the `TensorProto`, which `Model.save` overwrites in a copy of the model


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    kind: str
    name: str
    inputs: list[str]  # an optional input that is absent has the name ""
    outputs: list[str]
    attributes: dict[str, Any]
    subgraphs: dict[str, "Graph"]  # by the attribute's name

    def __str__(self) -> str:
        return f"the {self.kind} node {self.name!r}"

    @functools.cached_property
    def reads(self) -> list[str]:
        """The names of the node's inputs, and of the outer values that its subgraphs capture."""
        captured = (name for graph in self.subgraphs.values() for name in graph.captured)
        return [name for name in (*self.inputs, *captured) if name]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A graph or subgraph. Values are referred to by name, and `nodes` is in execution order."""

    inputs: list[str]
    outputs: list[str]
    stored: dict[str, Stored]
    nodes: list[Node]

    @functools.cached_property
    def writers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def captured(self) -> list[str]:
        """The names that this graph reads from the graphs that enclose it."""
        own = {*self.inputs, *self.stored, *self.writers}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def only(self, outputs: Iterable[str]) -> "Graph":
        """Returns a graph with these `outputs`, and only the nodes and tensors that they need."""
        live = set(outputs := list(outputs))
        nodes = live_nodes(self.nodes, live, lambda node: node.outputs, lambda node: node.reads)
        stored = {name: tensor for name, tensor in self.stored.items() if name in live}
        return Graph(self.inputs, outputs, stored, nodes)

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        """Whether output number `returned` is input number `given`, passed through unchanged.

        The value may also pass through nodes of the kind `through`, as their first input. With
        "SequenceInsert", this finds a sequence that a loop's body only adds to.
        """
        if given >= len(self.inputs) or returned >= len(self.outputs):
            raise damaged("a loop's body has too few inputs or outputs")
        name = self.outputs[returned]
        while (node := self.writers.get(name)) and node.kind in ("Identity", through):
            name = node.inputs[0]
        return name == self.inputs[given]

    def nested(self) -> Iterator["Graph"]:
        """Yields this graph and its subgraphs at every depth."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs.values():
                yield from graph.nested()


def main_graph(model: Message) -> Graph:
    graph = _graph(model.graph)
    if graph.captured:
        raise damaged(f"nothing gives the value {graph.captured[0]!r}")
    if not graph.outputs:
        raise damaged("it has no output")
    return graph


def _graph(message: Message) -> Graph:
    stored = [Stored(t.name, _array(t), t) for t in message.initializer]
    # Older files list their initializers among the inputs too.
    initialized = {tensor.name for tensor in stored}
    inputs = [port.name for port in message.input if port.name not in initialized]
    nodes = []
    for node in message.node:
        if node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]:
            stored.append(Stored(node.output[0], _array(node.attribute[0].t), node.attribute[0].t))
        else:
            nodes.append(_node(node))
    outputs = [port.name for port in message.output]
    seen = set()
    for name in *inputs, *(s.name for s in stored), *(n for e in nodes for n in e.outputs if n):
        if name in seen or not isinstance(name, str):  # protobuf gives bytes for broken UTF-8
            raise damaged(f"the name {name!r} is given twice, or is no text")
        seen.add(name)
    return Graph(inputs, outputs, {s.name: s for s in stored}, _in_order(nodes)).only(outputs)


def _node(message: Message) -> Node:
    attributes, subgraphs = {}, {}
    for a in message.attribute:
        if a.type == a.GRAPH:
            subgraphs[a.name] = _graph(a.g)
        else:
            attributes[a.name] = _array(a.t) if a.type == a.TENSOR else decoded(a)
    name = message.name or next(filter(None, message.output), "")
    return Node(message.op_type, name, [*message.input], [*message.output], attributes, subgraphs)


def _array(tensor: Message) -> np.ndarray:
    try:
        array = package().numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        array = None
    if array is None or list(array.shape) != list(tensor.dims):
        raise damaged(f"the data of the tensor {tensor.name!r} does not fill {list(tensor.dims)}")
    return array


def _in_order(nodes: list[Node]) -> list[Node]:
    """Sorts nodes topologically.

    ONNX requires sorted nodes, but ONNX Runtime does not check that, so some files are unsorted.
    """
    places = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    before = {i: {places[n] for n in node.reads if n in places} for i, node in enumerate(nodes)}
    if all(j < i for i, earlier in before.items() for j in earlier):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise damaged(f"{nodes[error.args[1][0]]} depends on its own output") from None
