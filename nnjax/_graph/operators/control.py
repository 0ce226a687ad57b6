"""WHILE and IF. Their subgraphs capture nothing: even constants are passed in as inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import failures
from nnjax._graph.graph import Graph
from nnjax._graph.lowering import evaluate, is_observed, observed
from nnjax._graph.tensor import Outputs, Tensor, Value

MAX_TRIPS = 2**22  # the most iterations of a loop whose count is known while tracing


class Subgraph(NamedTuple):
    """A graph that can be called like a function. `inputs` are the operands for its arguments."""

    graph: Graph
    inputs: tuple[int, ...]

    def __call__(
        self, values: Sequence[Value], positions: Sequence[int] | None = None
    ) -> list[Any]:
        """Computes the outputs at `positions`, or all of them."""
        graph = self.graph if positions is None else self.graph.only(positions)
        results = evaluate(graph, dict(zip(self.inputs, values, strict=True)))
        return [results[index] for index in graph.outputs]

    def needs(self, positions: Sequence[int]) -> set[int]:
        """Returns the positions of the inputs that the outputs at `positions` depend on."""
        graph = self.graph.only(positions)
        read = {index for operation in graph.operations for index in operation.sources()}
        return {i for i, index in enumerate(self.inputs) if index in read or index in graph.outputs}

    def static_inputs(self) -> set[int]:
        """Returns the positions of the inputs that should be known while tracing."""
        return {i for i, index in enumerate(self.inputs) if index in self.graph.static}


def changing(body: Subgraph) -> list[int]:
    """Returns the positions of the loop's carry: the inputs that the body does not pass through."""
    return [i for i, index in enumerate(body.graph.outputs) if index != body.inputs[i]]


def counters(cond: Subgraph, body: Subgraph) -> set[int]:
    """Returns the positions of the inputs that decide how many times a loop runs."""
    found = cond.needs([0])
    moving = set(changing(body))
    while (more := found | body.needs(sorted(found & moving))) != found:
        found = more
    return found


def while_loop(_: Outputs, *tensors: Tensor, cond: Subgraph, body: Subgraph) -> tuple[Value, ...]:
    """Runs `body` while `cond` holds, and returns the final value of every input.

    The body returns new values for its leading inputs. The remaining inputs are loop-invariant.
    """
    values = [tensor.value for tensor in tensors]

    def merged(carry: dict[int, Array]) -> list[Value]:
        return [carry.get(i, value) for i, value in enumerate(values)]

    def goes_on(carry: dict[int, Array]) -> Array:
        with observed(None):  # an observer has side effects, which JAX forbids in a condition
            return jnp.reshape(cond(merged(carry))[0], ())

    def advance(carry: dict[int, Array]) -> dict[int, Array]:
        return dict(zip(carry, body(merged(carry), list(carry)), strict=True))

    carry = {i: tensors[i].array for i in changing(body)}
    deciding = counters(cond, body)
    if any(not value.size for value in carry.values()):
        # An empty TensorList gets its shape when the body sets its first item. A carry cannot
        # change shape, so it starts as zeros of the shape that it has after one iteration.
        with failures.unreported(), observed(None):
            shapes = jax.eval_shape(advance, carry)
        carry = {i: a if a.size else jnp.zeros_like(shapes[i]) for i, a in carry.items()}
    if is_observed():  # show the condition to the observer once, outside the loop
        cond(merged(carry))
    if not all(isinstance(values[i], np.ndarray) for i in deciding):
        return tuple(merged(lax.while_loop(goes_on, advance, carry)))

    # The counters are known, so run them alone to find the number of iterations. The loop can
    # then be a scan, which has a gradient.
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
) -> tuple[Value, ...]:
    """Runs `then` or `otherwise`. If the condition is known, only that branch is traced."""
    values = [tensor.value for tensor in tensors]
    choice = condition.array.reshape(())
    if isinstance(choice, np.ndarray):
        return tuple((then if choice else otherwise)(values))
    return tuple(lax.cond(choice, lambda: then(values), lambda: otherwise(values)))
