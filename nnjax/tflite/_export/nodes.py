"""The graph while it grows. Values point to the nodes that write them, so unused ones drop out."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax._base.source import Source
from nnjax.tflite._export.builtin import Builtin, Named, compact, is_constant, typed
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format.schema import schema

_LARGE = 64  # repeated elements of a constant, beyond which an operator takes less room


@dataclasses.dataclass(eq=False)
class Value:
    """A value that is known only on the device."""

    shape: tuple[int, ...]
    dtype: np.dtype
    node: "Node | None" = None  # None for a subgraph's input

    @classmethod
    def like(cls, value: Any) -> Self:
        return cls(tuple(value.shape), value.dtype)


class Node:
    _count = itertools.count()

    def __init__(self, call: Builtin, operands: Sequence[Any]) -> None:
        """`operands` are tensors and NumPy arrays, for the inputs that are not omitted."""
        self.call, self.operands = call, list(operands)
        self.order = next(self._count)
        self.source: Source = ()
        self.results = [Value(tuple(r.shape), r.dtype, self) for r in jax.tree.leaves(call.results)]


class Region(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    checks: Sequence[Value] = ()  # nothing reads them, but their operators may fail

    @classmethod
    def of(cls, inputs: Sequence[Value], results: Sequence[Any], passed: int = 0) -> Self:
        """LiteRT needs each output to be a tensor of its own, which an operator writes.

        A loop's body hands back its last `passed` inputs as they are.
        """
        outputs: list[Value] = []
        for value in map(recomputed, results):
            own = isinstance(value, Value) and value.node and value not in outputs
            outputs.append(value if own else reshaped(value, value.shape))
        return cls(list(inputs), [*outputs, *inputs[len(inputs) - passed :]])

    def nodes(self) -> list[Node]:
        """Those that the outputs need, in running order."""
        found: set[Node] = set()
        pending: list[Any] = [*self.outputs, *self.checks]
        while pending:
            node = getattr(pending.pop(), "node", None)
            if node is not None and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=lambda node: node.order)


def emit(kind: str, results: Sequence[Any], *operands: Any, **options: Any) -> list[Value]:
    types = [typed(result.shape, result.dtype) for result in results]
    call = Builtin(kind, types, [Named("", None)] * len(operands), options)
    return Node(call, operands).results


def reshaped(value: Any, shape: Sequence[int]) -> Value:
    """At most one size may be open, unless the shape is the value's own."""
    result, sizes = Value(tuple(shape), value.dtype), [-1 if is_open(n) else n for n in shape]
    if sizes.count(-1) > 1:
        own = emit(
            "SHAPE", [typed([len(sizes)], np.int32)], value, out_type=schema().TensorType.INT32
        )
        return emit("RESHAPE", [result], value, *own)[0]
    return emit("RESHAPE", [result], value, np.array(sizes, np.int32))[0]


def shape_checks(value: Value) -> list[Value]:
    """Operators that fail if LiteRT is given another shape, for which the graph would be wrong.

    One needs as many elements. The other needs each size to be the same, or 1.
    """
    if is_open(*value.shape):
        return []
    shape = np.array(value.shape, np.int32)
    return [reshaped(value, value.shape), *emit("BROADCAST_TO", [value], value, shape)]


def recomputed(value: Any) -> Any:
    """Computes a large constant that repeats itself, such as a loop's empty output."""
    small = compact(value)
    if not is_constant(value) or value.size - small.size <= _LARGE:
        return value
    shape = np.array(value.shape, np.int32)
    if small.ndim or value.dtype.itemsize < 4:
        return emit("BROADCAST_TO", [value], small, shape)[0]
    return emit("FILL", [value], shape, small)[0]
