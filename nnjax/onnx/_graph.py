"""A graph's messages, decoded once: the nodes that its outputs need, in running order."""

import dataclasses
import functools
import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nnjax._jaxpr.dead_code import live_nodes
from nnjax.onnx._messages import damaged, package
from nnjax.onnx._support import decoded


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An initializer, or the tensor of a Constant node."""

    name: str
    array: np.ndarray
    message: Any  # the `TensorProto`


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
        """Its inputs, and what its subgraphs take from the graphs around them."""
        captured = (name for graph in self.subgraphs.values() for name in graph.captured)
        return [name for name in (*self.inputs, *captured) if name]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    stored: dict[str, Stored]
    nodes: list[Node]

    @functools.cached_property
    def writers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def captured(self) -> list[str]:
        """The names that it reads from the graphs around it."""
        own = {*self.inputs, *self.stored, *self.writers}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def only(self, outputs: Iterable[str]) -> "Graph":
        """The part of it that computes these values."""
        live = set(outputs := list(outputs))
        nodes = live_nodes(self.nodes, live, lambda node: node.outputs, lambda node: node.reads)
        return Graph(
            self.inputs, outputs, {n: s for n, s in self.stored.items() if n in live}, nodes
        )

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        """Whether an output is an input that has gone only through Identity and this operator."""
        if given >= len(self.inputs) or returned >= len(self.outputs):
            raise damaged("a loop's body has too few inputs or outputs")
        name = self.outputs[returned]
        while (node := self.writers.get(name)) and node.kind in ("Identity", through):
            name = node.inputs[0]
        return name == self.inputs[given]

    def nested(self) -> Iterator["Graph"]:
        """Itself, and the subgraphs at every depth."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs.values():
                yield from graph.nested()


def main_graph(model: Any) -> Graph:
    graph = _graph(model.graph)
    if graph.captured:
        raise damaged(f"nothing gives the value {graph.captured[0]!r}")
    if not graph.outputs:
        raise damaged("it has no output")
    return graph


def _graph(message: Any) -> Graph:
    stored = [Stored(t.name, _array(t), t) for t in message.initializer]
    # Older files list their initializers among the inputs too.
    initialized = {tensor.name for tensor in stored}
    inputs, nodes = [port.name for port in message.input if port.name not in initialized], []
    for node in message.node:
        if node.op_type == "Constant" and [a.name for a in node.attribute] == ["value"]:
            stored.append(Stored(node.output[0], _array(node.attribute[0].t), node.attribute[0].t))
        else:
            nodes.append(_node(node))
    outputs, seen = [port.name for port in message.output], set()
    for name in *inputs, *(s.name for s in stored), *(n for e in nodes for n in e.outputs if n):
        if name in seen or not isinstance(name, str):  # protobuf gives bytes for broken UTF-8
            raise damaged(f"the name {name!r} is given twice, or is no text")
        seen.add(name)
    return Graph(inputs, outputs, {s.name: s for s in stored}, _in_order(nodes)).only(outputs)


def _node(message: Any) -> Node:
    attributes, subgraphs = {}, {}
    for a in message.attribute:
        if a.type == a.GRAPH:
            subgraphs[a.name] = _graph(a.g)
        else:
            attributes[a.name] = _array(a.t) if a.type == a.TENSOR else decoded(a)
    name = message.name or next(filter(None, message.output), "")
    return Node(message.op_type, name, [*message.input], [*message.output], attributes, subgraphs)


def _array(tensor: Any) -> np.ndarray:
    try:
        array = package().numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        array = None
    if array is None or list(array.shape) != list(tensor.dims):
        raise damaged(f"the data of the tensor {tensor.name!r} does not fill {list(tensor.dims)}")
    return array


def _in_order(nodes: list[Node]) -> list[Node]:
    """The format asks for sorted nodes, but ONNX Runtime does not, so some files are not."""
    places = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    before = {i: {places[n] for n in node.reads if n in places} for i, node in enumerate(nodes)}
    if all(j < i for i, earlier in before.items() for j in earlier):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise damaged(f"{nodes[error.args[1][0]]} depends on its own output") from None
