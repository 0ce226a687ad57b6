"""A model's recurrent operators as parameter classes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._cells.base import Parameters
from nnjax.onnx._graph import Graph, Node, Stored
from nnjax.onnx._interpreter import Interpreter
from nnjax.onnx._operators import recurrent
from nnjax.onnx._operators.values import narrowed

Scopes = Sequence[Graph]  # a graph, and then those around it


class _DependsOnInput(Exception):
    pass


class Layers:
    def __init__(self, graph: Graph, opset: int, constants: Mapping[str, np.ndarray]) -> None:
        self._graph, self._opset, self._constants = graph, opset, constants

    def find(self, weights: Mapping[Stored, Array]) -> list[Any]:
        """A layer that the file repeats, as in the two branches of an If, is listed once."""
        found: dict[Any, Any] = {}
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
        """Its subgraphs, less a branch that the constants rule out."""
        if node.kind != "If":
            return [*node.subgraphs.values()]
        try:
            condition = self._value(node.inputs[0], scopes, {}, set())
        except _DependsOnInput:
            return [*node.subgraphs.values()]
        return [node.subgraphs["then_branch" if condition.item() else "else_branch"]]

    def _layer(
        self, node: Node, scopes: Scopes, weights: Mapping[Stored, Array], sources: set[Stored]
    ) -> Any:
        names = [*node.inputs, *[""] * 5]
        try:
            w, r, b, peepholes = (
                narrowed(self._value(names[i], scopes, weights, sources)) if names[i] else None
                for i in (1, 2, 3, 7)
            )
        except _DependsOnInput:
            raise ValueError(f"The weights of {node} depend on an input.") from None
        cells = recurrent.cells(node.kind, w, r, b, peepholes, **node.attributes)
        if not all(isinstance(cell, Parameters) for cell in cells):
            raise ValueError(f"No parameter class has the clip or the activations of {node}.")
        return cells[0] if len(cells) == 1 else tuple(cells)

    def _value(
        self, name: str, scopes: Scopes, weights: Mapping[Stored, Array], sources: set[Stored]
    ) -> Any:
        """Adds the tensors that it is computed from to the `sources`."""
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
