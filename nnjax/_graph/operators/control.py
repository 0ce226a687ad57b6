"""WHILE and IF. Their subgraphs take all that they need as inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import failures
from nnjax._graph.graph import Graph
from nnjax._graph.lowering import evaluate, is_observed, observed
from nnjax._graph.tensor import Outputs, Tensor

MAX_TRIPS = 2**22  # of a loop whose count is known


class Subgraph(NamedTuple):
    graph: Graph
    inputs: tuple[int, ...]

    def __call__(self, values: Sequence[Any], positions: Sequence[int] | None = None) -> list[Any]:
        """Computes the outputs at `positions`, or all of them."""
        graph = self.graph if positions is None else self.graph.only(positions)
        results = evaluate(graph, dict(zip(self.inputs, values, strict=True)))
        return [results[index] for index in graph.outputs]

    def needs(self, positions: Sequence[int]) -> set[int]:
        """The positions of the inputs that these outputs are computed from."""
        graph = self.graph.only(positions)
        read = {index for operation in graph.operations for index in operation.sources()}
        return {i for i, index in enumerate(self.inputs) if index in read or index in graph.outputs}

    def static_inputs(self) -> set[int]:
        return {i for i, index in enumerate(self.inputs) if index in self.graph.static}


def changing(body: Subgraph) -> list[int]:
    return [i for i, index in enumerate(body.graph.outputs) if index != body.inputs[i]]


def counters(cond: Subgraph, body: Subgraph) -> set[int]:
    """The inputs that decide how many times a loop runs."""
    found, moving = cond.needs([0]), set(changing(body))
    while (more := found | body.needs(sorted(found & moving))) != found:
        found = more
    return found


def while_loop(_: Outputs, *tensors: Tensor, cond: Subgraph, body: Subgraph) -> tuple[Any, ...]:
    """The body returns the first of its inputs, changed. The rest are constants."""
    values = [tensor.value for tensor in tensors]

    def merged(carry: dict[int, Array]) -> list[Any]:
        return [carry.get(i, value) for i, value in enumerate(values)]

    def goes_on(carry: dict[int, Array]) -> Array:
        with observed(None):  # a condition may have no side effect
            return jnp.reshape(cond(merged(carry))[0], ())

    def advance(carry: dict[int, Array]) -> dict[int, Array]:
        return dict(zip(carry, body(merged(carry), list(carry)), strict=True))

    carry, deciding = {i: tensors[i].array for i in changing(body)}, counters(cond, body)
    if any(not value.size for value in carry.values()):  # a list takes the shape of its first item
        with failures.unreported(), observed(None):
            shapes = jax.eval_shape(advance, carry)
        carry = {i: a if a.size else jnp.zeros_like(shapes[i]) for i, a in carry.items()}
    if is_observed():
        cond(merged(carry))
    if not all(isinstance(values[i], np.ndarray) for i in deciding):
        return tuple(merged(lax.while_loop(goes_on, advance, carry)))

    # A count that is known makes a scan, which has a gradient. The counters run alone to find it.
    with jax.ensure_compile_time_eval(), failures.unreported(), observed(None):
        trips, _counters = lax.while_loop(
            lambda state: goes_on(state[1]) & (state[0] <= MAX_TRIPS),
            lambda state: (state[0] + 1, advance(state[1])),
            (0, {i: value for i, value in carry.items() if i in deciding}),
        )
        if (length := int(trips)) > MAX_TRIPS:
            raise ValueError(f"the loop runs more than {MAX_TRIPS:,} times.")
    return tuple(merged(lax.scan(lambda c, _: (advance(c), None), carry, length=length)[0]))


def branch(
    _: Outputs, condition: Tensor, *tensors: Tensor, then: Subgraph, otherwise: Subgraph
) -> tuple[Any, ...]:
    values = [tensor.value for tensor in tensors]
    choice = condition.array.reshape(())
    if isinstance(choice, np.ndarray):
        return tuple((then if choice else otherwise)(values))
    return tuple(lax.cond(choice, lambda: then(values), lambda: otherwise(values)))
