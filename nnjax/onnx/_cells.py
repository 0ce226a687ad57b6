"""Finds a model's `LSTM`, `GRU` and `RNN` nodes and converts them to parameter classes.

A node's weights need not be stored tensors, since exporters often slice, concatenate or transpose
them in the graph. So the part of the graph that computes each weight is run on its own.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nnjax._cells.base import Parameters
from nnjax.onnx._graph import Graph, Node, Stored
from nnjax.onnx._interpreter import Interpreter
from nnjax.onnx._operators import recurrent
from nnjax.onnx._operators.values import Tensor, Value, narrowed

Scopes = Sequence[Graph]  # a graph, followed by the graphs that enclose it, innermost first


class _DependsOnInput(Exception):
    pass


class Layers:
    def __init__(self, graph: Graph, opset: int, constants: Mapping[str, np.ndarray]) -> None:
        self._graph, self._opset, self._constants = graph, opset, constants

    def find(self, weights: Mapping[Stored, Tensor]) -> list[Any]:
        """Returns the parameters of each recurrent node, with `weights` for the stored tensors.

        A layer that the file repeats, as in the two branches of an If, is listed once. Two nodes
        are the same layer if their options and values are equal and come from the same weights.
        """
        found: dict[Hashable, tuple[Node, Scopes]] = {}
        for node, scopes in self._nodes([self._graph]):
            sources: set[Stored] = set()
            leaves, structure = jax.tree.flatten(self._layer(node, scopes, {}, sources))
            values = [np.asarray(leaf).tobytes() for leaf in leaves]
            key = structure, frozenset(sources.intersection(weights)), *values
            found.setdefault(key, (node, scopes))
        return [self._layer(node, scopes, weights, set()) for node, scopes in found.values()]

    def _nodes(self, scopes: Scopes) -> Iterator[tuple[Node, Scopes]]:
        for node in scopes[0].nodes:
            if node.kind in recurrent.OPERATORS:
                yield node, scopes
            for graph in self._possible(node, scopes):
                yield from self._nodes([graph, *scopes])

    def _possible(self, node: Node, scopes: Scopes) -> list[Graph]:
        """Returns the subgraphs of `node`, except an If's branch that constants rule out."""
        if node.kind != "If":
            return [*node.subgraphs.values()]
        try:
            condition = self._value(node.inputs[0], scopes, {}, set())
        except _DependsOnInput:
            return [*node.subgraphs.values()]
        return [node.subgraphs["then_branch" if condition.item() else "else_branch"]]

    def _layer(
        self, node: Node, scopes: Scopes, weights: Mapping[Stored, Tensor], sources: set[Stored]
    ) -> Parameters | tuple[Parameters, ...]:
        """Returns a node's parameters, or a pair `(fw, bw)` of them if it is bidirectional."""
        names = [*node.inputs, *[""] * 5]
        try:
            w, r, b, peepholes = (
                narrowed(self._value(names[i], scopes, weights, sources)) if names[i] else None
                for i in (1, 2, 3, 7)
            )
        except _DependsOnInput:
            raise ValueError(f"The weights of {node} depend on an input.") from None
        cells = recurrent.cells(node.kind, w, r, b, peepholes, **node.attributes)
        layers = [cell for cell in cells if isinstance(cell, Parameters)]
        if len(layers) < len(cells):
            raise ValueError(f"No parameter class has the clip or the activations of {node}.")
        return layers[0] if len(layers) == 1 else tuple(layers)

    def _value(
        self, name: str, scopes: Scopes, weights: Mapping[Stored, Tensor], sources: set[Stored]
    ) -> Value:
        """Computes the value `name`, and adds the stored tensors that it reads to `sources`."""
        part, is_main = scopes[0].only([name]), len(scopes) == 1
        read = {name, *(n for node in part.nodes for n in node.reads)}
        given = dict(self._constants) if is_main else {}
        if not read.intersection(part.inputs) <= given.keys():
            raise _DependsOnInput
        given |= {
            outer: self._value(outer, scopes[1:], weights, sources) for outer in part.captured
        }
        sources.update(part.stored.values())
        return Interpreter(self._opset, weights).run(part, given)[0]
