"""The graph that lowering builds.

Each value points to the node that writes it, and no list holds the nodes. So a node that the
outputs do not depend on is never reached, and needs no removing.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax._base.source import Source
from nnjax._jaxpr.equations import Shaped
from nnjax.tflite._export.builtin import Builtin, Named, compact, is_constant, typed
from nnjax.tflite._export.sizes import Size, is_open
from nnjax.tflite._format.schema import schema

_LARGE = 64  # if a constant has more repeated elements, computing it takes less room than storing


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor whose value is known only when the file runs."""

    shape: tuple[int, ...]
    dtype: np.dtype
    node: "Node | None" = None  # None for a subgraph's input

    @classmethod
    def like(cls, value: "Value | Shaped") -> Self:
        return cls(tuple(value.shape), value.dtype)


# Lowering represents a constant by its NumPy array.
Operand = Value | np.ndarray


class Node:
    """One TFLite operator. `order` counts up as nodes are made, which gives a running order."""

    _count = itertools.count()

    def __init__(self, call: Builtin, operands: Sequence[Operand]) -> None:
        """`operands` has an item for each of the call's inputs that is not omitted."""
        self.call, self.operands = call, list(operands)
        self.order = next(self._count)
        self.source: Source = ()
        self.results = [Value(tuple(r.shape), r.dtype, self) for r in jax.tree.leaves(call.results)]


class Region(NamedTuple):
    """A subgraph, which consists of the nodes that its outputs and checks depend on."""

    inputs: list[Value]
    outputs: list[Value]
    checks: Sequence[Value] = ()  # unread values, kept because their operators fail on bad inputs

    @classmethod
    def of(cls, inputs: Sequence[Value], results: Sequence[Operand], passed: int = 0) -> Self:
        """Returns a region with these results, of which some may be copied by a RESHAPE.

        LiteRT needs each output to be a distinct tensor that an operator writes. The last `passed`
        inputs are added to the outputs with no copy: they are the values that a loop's body leaves
        unchanged.
        """
        outputs: list[Value] = []
        for value in map(recomputed, results):
            if isinstance(value, Value) and value.node and value not in outputs:
                outputs.append(value)
            else:
                outputs.append(reshaped(value, value.shape))
        return cls(list(inputs), [*outputs, *inputs[len(inputs) - passed :]])

    def nodes(self) -> list[Node]:
        """Returns the nodes that the outputs and the checks need, in running order."""
        found: set[Node] = set()
        pending: list[Operand] = [*self.outputs, *self.checks]
        while pending:
            node = getattr(pending.pop(), "node", None)
            if node is not None and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=lambda node: node.order)


def emit(
    kind: str, results: Sequence[Value | Shaped], *operands: Operand, **options: Any
) -> list[Value]:
    """Makes a node directly, with no rule. Its results get the shapes and dtypes of `results`."""
    types = [typed(result.shape, result.dtype) for result in results]
    call = Builtin(kind, types, [Named("", None)] * len(operands), options)
    return Node(call, operands).results


def reshaped(value: Operand, shape: Sequence[Size]) -> Value:
    """Makes a RESHAPE. At most one size may be open, unless `shape` is the value's own shape."""
    result = Value(tuple(shape), value.dtype)
    sizes = [-1 if is_open(n) else n for n in shape]
    if sizes.count(-1) > 1:
        own = emit(
            "SHAPE", [typed([len(sizes)], np.int32)], value, out_type=schema().TensorType.INT32
        )
        return emit("RESHAPE", [result], value, *own)[0]
    return emit("RESHAPE", [result], value, np.array(sizes, np.int32))[0]


def shape_checks(value: Value) -> list[Value]:
    """Returns the results of two operators that fail if LiteRT's caller resizes this input.

    The graph would be wrong for another shape. A RESHAPE fails unless the number of elements is the
    same, and a BROADCAST_TO fails unless each size is the same or 1. An input with an open size
    gets no checks.
    """
    if is_open(*value.shape):
        return []
    shape = np.array(value.shape, np.int32)
    return [reshaped(value, value.shape), *emit("BROADCAST_TO", [value], value, shape)]


def recomputed(value: Operand) -> Operand:
    """Replaces a large, repetitive constant by a FILL or a BROADCAST_TO that computes it.

    An example is the array of zeros into which a loop writes its outputs. Any other operand is
    returned as it is.
    """
    if not is_constant(value):
        return value
    small = np.asarray(compact(value))
    if value.size - small.size <= _LARGE:
        return value
    shape = np.array(value.shape, np.int32)
    if small.ndim or value.dtype.itemsize < 4:
        return emit("BROADCAST_TO", [value], small, shape)[0]
    return emit("FILL", [value], shape, small)[0]
