"""Runs a graph's nodes one by one while JAX traces.

A node whose inputs are all known (see `_operators/values.py`) is constant-folded: it runs at once
and gives NumPy arrays, which later nodes can use as shapes. Every other node becomes JAX
operations, and so does one whose result would be too large to fold.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph import failures
from nnjax.onnx._file import MAX_NODES
from nnjax.onnx._graph import Graph, Node, Stored
from nnjax.onnx._operators import OPERATORS, arithmetic
from nnjax.onnx._operators.values import (
    Counted,
    Namespace,
    NotKnown,
    Tensor,
    TooLargeToFold,
    Value,
    folding,
    is_known,
    narrowed,
)

# Limits on constant folding, in elements.
_LARGEST_FOLDED = 2**22  # for one node's result
_BUDGET = 2**25  # for all the results in one run of a model
_ALWAYS_FOLDED = 2**8  # a result this small, such as a shape, is folded even beyond the budget
# Operators whose result is no larger than all their operands together, after broadcasting.
_BROADCASTING = arithmetic.OPERATORS.keys() - {"Einsum", "Gemm"} | {"Concat"}


class NodeError(ValueError):
    """A node cannot take its inputs."""


class Interpreter:
    """One run of a model, in which the arrays in `weights` replace their stored tensors."""

    def __init__(self, opset: int, weights: Mapping[Stored, Tensor]) -> None:
        self._opset, self._weights = opset, weights
        self._nodes_run = 0
        self._budget = _BUDGET

    def run(self, graph: Graph, given: Mapping[str, Value]) -> list[Value]:
        """Returns the outputs of `graph`. `given` holds its inputs and the values it captures."""
        own: dict[str, Value] = {"": None}  # "" names an absent optional input
        own |= {name: self._weights.get(s, s.array) for name, s in graph.stored.items()}
        scope = collections.ChainMap(own, dict(given))
        # ONNX broadcasts as NumPy does, whatever the caller has set for their own code.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for node in graph.nodes:
                self._nodes_run += 1
                if self._nodes_run > MAX_NODES:
                    raise NodeError(f"unrolled, its loops have more than {MAX_NODES:,} nodes")
                operands = [scope[name] for name in node.inputs]
                bodies = {key: _Subgraph(self, g, scope) for key, g in node.subgraphs.items()}
                with _blaming(node, operands), failures.within(str(node)):
                    results = self._counted(node, operands, self._apply(node, operands, bodies))
                own |= ((n, r) for n, r in zip(node.outputs, results, strict=False) if n)
        return [_traced(scope[name]) for name in graph.outputs]

    def _apply(
        self, node: Node, operands: Sequence[Value], bodies: Mapping[str, "_Subgraph"]
    ) -> list[Value]:
        """Returns a node's results: folded if possible, and otherwise as JAX operations."""
        operator = OPERATORS[node.kind]
        operands = [x if i in operator.counted else _traced(x) for i, x in enumerate(operands)]
        for i, x in enumerate(operands):
            if i in operator.known and isinstance(x, jax.Array):
                raise NotKnown(f"its input {node.inputs[i]!r} decides a shape")
        results = None
        if not bodies and all(map(is_known, jax.tree.leaves(operands))):
            with contextlib.suppress(TooLargeToFold):
                results = self._folded(node, operands)
        if results is None:
            kept = operator.known if not bodies else range(len(operands))
            operands = [x if i in kept else narrowed(x) for i, x in enumerate(operands)]
            results = self._call(node, operands, jnp, bodies)
        if any(node.outputs[len(results) :]):
            raise ValueError(f"nnjax gives only {len(results)} of its outputs")
        return results

    def _call(
        self,
        node: Node,
        operands: Sequence[Value],
        xp: Namespace,
        bodies: Mapping[str, "_Subgraph"],
    ) -> list[Value]:
        operator = OPERATORS[node.kind]
        supplied = {"xp": xp, "opset": self._opset, "outputs": len(node.outputs)}
        keywords = {**node.attributes, **bodies, **{k: supplied[k] for k in operator.supplied}}
        results = operator.function(*operands, **keywords)
        return [*results] if isinstance(results, tuple) else [results]

    def _folded(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        largest = max(min(self._budget, _LARGEST_FOLDED), _ALWAYS_FOLDED)
        if _largest_result(node, jax.tree.leaves(operands)) > largest:
            raise TooLargeToFold
        with folding(largest):
            results = jax.tree.map(np.asarray, self._call(node, operands, np, {}))
        self._budget -= sum(x.size for x in jax.tree.leaves(results))
        return results

    def _counted(self, node: Node, operands: Sequence[Value], results: list[Value]) -> list[Value]:
        """Wraps a node's first result in `Counted` if it follows from one loop's counter.

        The node's other operands must be known. The table of the result's values at every step is
        computed only if a `Slice` asks for it, by mapping the node over its operands' tables.
        """
        counted = {i: x for i, x in enumerate(operands) if isinstance(x, Counted)}
        others = [x for x in operands if not isinstance(x, Counted)]
        if (
            len({id(x.step) for x in counted.values()}) != 1
            or node.subgraphs
            or not all(map(is_known, jax.tree.leaves(others)))
            or not isinstance(result := results[0], jax.Array)
            or OPERATORS[node.kind].counted.keys() & counted.keys()
        ):
            return results

        def at_one_step(values: Mapping[int, Value]) -> Array:
            return self._apply(node, [values.get(i, x) for i, x in enumerate(operands)], {})[0]

        @functools.cache
        def table() -> np.ndarray:
            tables = {i: x.table() for i, x in counted.items()}
            if result.size * max(map(len, tables.values())) > _BUDGET:
                raise NotKnown("its bounds take too much memory to work out for every step")
            with jax.ensure_compile_time_eval():
                return np.asarray(jax.vmap(at_one_step)(tables))

        return [Counted(result, next(iter(counted.values())).step, table), *results[1:]]


class _Subgraph(NamedTuple):
    """A subgraph as a function of its inputs. It is the `Body` that `If`, `Loop` and `Scan` get."""

    interpreter: Interpreter
    graph: Graph
    scope: Mapping[str, Value]

    def __call__(self, *inputs: Value) -> list[Value]:
        given = {name: self.scope[name] for name in self.graph.captured}
        return self.interpreter.run(
            self.graph, given | dict(zip(self.graph.inputs, inputs, strict=True))
        )

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        return self.graph.passes_on(given, returned, through)


def _traced(value: Value) -> Value:
    return value.traced if isinstance(value, Counted) else value


def _largest_result(node: Node, operands: Sequence[np.ndarray]) -> int:
    """Estimates the most elements that a node's result can have, from its operands' sizes.

    This does not cover an operator such as `Expand`, whose result's shape depends on an operand's
    values. Such an operator calls `bounded` itself.
    """
    if node.kind in _BROADCASTING:
        sizes = itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
        return len(operands) * math.prod(map(max, sizes))
    return math.prod(sorted(max(x.size, 1) for x in operands)[-3:])


@contextlib.contextmanager
def _blaming(node: Node, operands: Sequence[Value]) -> Iterator[None]:
    """Names the node in any error, since a damaged file can make an operator raise anything."""
    try:
        yield
    except NodeError:
        raise
    except NotKnown as error:
        raise NotKnown(f"in {node}, {error}") from None
    except Exception as error:
        arrays = (x for x in map(_traced, operands) if hasattr(x, "dtype"))
        listed = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or "its inputs"
        cause = str(error).partition("\n")[0].rstrip(".")
        raise NodeError(f"{node} cannot take {listed}: {cause}.") from error
