"""Running a graph's nodes while JAX traces. What is known and small is computed at once."""

import collections
import contextlib
import functools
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
from nnjax.onnx._operators import OPERATORS
from nnjax.onnx._operators.values import Counted, NotKnown, is_known, narrowed

# A result can be as large as the product of its operands' sizes. Above this, XLA computes it.
_LARGEST_FOLDED = 2**22


class NodeError(ValueError):
    """A node cannot take its inputs."""


class Interpreter:
    """One run of a model. The `weights` take the place of stored tensors."""

    def __init__(self, opset: int, weights: Mapping[Stored, Array]) -> None:
        self._opset, self._weights, self._nodes_run = opset, weights, 0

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
        folds = not bodies and _can_fold(operands)
        supplied = {"xp": np if folds else jnp, "opset": self._opset, "outputs": len(node.outputs)}
        keywords = {**node.attributes, **bodies, **{k: supplied[k] for k in operator.supplied}}
        if not folds and not bodies:
            operands = [x if i in operator.known else narrowed(x) for i, x in enumerate(operands)]
        with (
            np.errstate(all="ignore"),
            jax.ensure_compile_time_eval() if folds else contextlib.nullcontext(),
        ):
            results = operator.function(*operands, **keywords)
        results = [*results] if isinstance(results, tuple) else [results]
        if any(node.outputs[len(results) :]):
            raise ValueError(f"nnjax gives only {len(results)} of its outputs")
        return [jax.tree.map(np.asarray, x) if folds or is_known(x) else x for x in results]

    def _counted(self, node: Node, operands: Sequence[Any], results: list[Any]) -> list[Any]:
        """An integer that follows from one loop's counter alone is `Counted` too."""
        counted = [x for x in operands if isinstance(x, Counted)]
        others = [x for x in operands if not isinstance(x, Counted)]
        if (
            len({id(x.step) for x in counted}) != 1
            or node.subgraphs
            or not _can_fold(others)
            or not isinstance(result := results[0], jax.Array)
        ):
            return results

        @functools.lru_cache(1)
        def at(step: int) -> np.ndarray:
            now = [x.at(step) if isinstance(x, Counted) else x for x in operands]
            return self._apply(node, now, {})[0]

        return [Counted(result, counted[0].step, counted[0].steps, at), *results[1:]]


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
        name = self.graph.outputs[returned]
        while (node := self.graph.writers.get(name)) and node.kind in ("Identity", through):
            name = node.inputs[0]
        return name == self.graph.inputs[given]


def _traced(value: Any) -> Any:
    return value.traced if isinstance(value, Counted) else value


def _can_fold(operands: Sequence[Any]) -> bool:
    leaves = jax.tree.leaves(operands)
    if not all(map(is_known, leaves)):
        return False
    return math.prod(sorted(max(x.size, 1) for x in leaves)[-3:]) <= _LARGEST_FOLDED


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
