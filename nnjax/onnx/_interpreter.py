"""Running a graph's nodes while JAX traces. What is known and small is computed at once."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
    NotKnown,
    TooLargeToFold,
    folding,
    is_known,
    narrowed,
)

# A node is computed at once if its result has at most so many elements. The limit falls to the
# least once the model's results have used up the room.
_LARGEST_FOLDED, _LEAST_FOLDED, _ROOM = 2**22, 2**8, 2**25
# Their results are no larger than their operands together, once those are broadcast.
_BROADCASTING = arithmetic.OPERATORS.keys() - {"Einsum", "Gemm"} | {"Concat"}


class NodeError(ValueError):
    """A node cannot take its inputs."""


class Interpreter:
    """One run of a model. The `weights` take the place of stored tensors."""

    def __init__(self, opset: int, weights: Mapping[Stored, Array]) -> None:
        self._opset, self._weights, self._nodes_run = opset, weights, 0
        self._room = _ROOM

    def run(self, graph: Graph, given: Mapping[str, Any]) -> list[Any]:
        """`given` has the graph's inputs, and what it captures from the graphs around it."""
        own: dict[str, Any] = {"": None}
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

    def _apply(self, node: Node, operands: Sequence[Any], bodies: Mapping[str, Any]) -> list[Any]:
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
        self, node: Node, operands: Sequence[Any], xp: Any, bodies: Mapping[str, Any]
    ) -> list[Any]:
        operator = OPERATORS[node.kind]
        supplied = {"xp": xp, "opset": self._opset, "outputs": len(node.outputs)}
        keywords = {**node.attributes, **bodies, **{k: supplied[k] for k in operator.supplied}}
        results = operator.function(*operands, **keywords)
        return [*results] if isinstance(results, tuple) else [results]

    def _folded(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        largest = max(min(self._room, _LARGEST_FOLDED), _LEAST_FOLDED)
        if _largest_result(node, jax.tree.leaves(operands)) > largest:
            raise TooLargeToFold
        with folding(largest):
            results = jax.tree.map(np.asarray, self._call(node, operands, np, {}))
        self._room -= sum(x.size for x in jax.tree.leaves(results))
        return results

    def _counted(self, node: Node, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        """An integer that follows from one loop's counter alone is `Counted` too."""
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

        def at_one_step(values: Mapping[int, Any]) -> Array:
            return self._apply(node, [values.get(i, x) for i, x in enumerate(operands)], {})[0]

        @functools.cache
        def table() -> np.ndarray:
            tables = {i: x.table() for i, x in counted.items()}
            if result.size * max(map(len, tables.values())) > _ROOM:
                raise NotKnown("its bounds take too much memory to work out for every step")
            with jax.ensure_compile_time_eval():
                return np.asarray(jax.vmap(at_one_step)(tables))

        return [Counted(result, next(iter(counted.values())).step, table), *results[1:]]


class _Subgraph(NamedTuple):
    interpreter: Interpreter
    graph: Graph
    scope: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        given = {name: self.scope[name] for name in self.graph.captured}
        return self.interpreter.run(
            self.graph, given | dict(zip(self.graph.inputs, inputs, strict=True))
        )

    def passes_on(self, given: int, returned: int, through: str = "Identity") -> bool:
        return self.graph.passes_on(given, returned, through)


def _traced(value: Any) -> Any:
    return value.traced if isinstance(value, Counted) else value


def _largest_result(node: Node, operands: Sequence[np.ndarray]) -> int:
    """An operator whose operands give its result's shape calls `bounded` itself."""
    if node.kind in _BROADCASTING:
        sizes = itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
        return len(operands) * math.prod(map(max, sizes))
    return math.prod(sorted(max(x.size, 1) for x in operands)[-3:])


@contextlib.contextmanager
def _blaming(node: Node, operands: Sequence[Any]) -> Iterator[None]:
    """A damaged file can make an operator raise anything."""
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
