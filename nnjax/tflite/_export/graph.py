"""The graph that is being exported. Tensors point to their operators, so unused ones drop out."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from nnjax.tflite._export.builtin import Builtin, Weight, compact, is_constant, typed

_LARGE = 64  # repeated elements of a constant, beyond which an operator takes less room


@dataclasses.dataclass(eq=False)
class Tensor:
    """A value that is known only on the device."""

    shape: tuple[int, ...]
    dtype: np.dtype
    operator: "Operator | None" = None  # None for a subgraph's input

    @classmethod
    def like(cls, value: Any) -> Self:
        return cls(tuple(value.shape), value.dtype)


class Operator:
    _count = itertools.count()

    def __init__(self, call: Builtin, operands: Sequence[Any]) -> None:
        """`operands` are tensors and NumPy arrays, for the inputs that are not omitted."""
        self.call, self.operands = call, list(operands)
        self.order = next(self._count)
        self.results = [
            Tensor(tuple(r.shape), r.dtype, self) for r in jax.tree.leaves(call.results)
        ]


class Subgraph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]

    @classmethod
    def of(cls, inputs: Sequence[Tensor], results: Sequence[Any], passed: int = 0) -> Self:
        """LiteRT needs each output to be a tensor of its own, which an operator writes.

        A loop's body hands back its last `passed` inputs as they are.
        """
        outputs: list[Tensor] = []
        for value in map(unstored, results):
            own = isinstance(value, Tensor) and value.operator and value not in outputs
            outputs.append(value if own else reshaped(value, value.shape))
        return cls(list(inputs), [*outputs, *inputs[len(inputs) - passed :]])

    def operators(self) -> list[Operator]:
        """Those that the outputs need, in running order."""
        found: set[Operator] = set()
        pending: list[Any] = list(self.outputs)
        while pending:
            operator = getattr(pending.pop(), "operator", None)
            if operator is not None and operator not in found:
                found.add(operator)
                pending += operator.operands
        return sorted(found, key=lambda operator: operator.order)


def emit(
    kind: str, results: Sequence[Any], *operands: Any, version: int = 1, **options: Any
) -> list[Tensor]:
    types = [typed(result.shape, result.dtype) for result in results]
    call = Builtin(kind, types, [Weight("", None)] * len(operands), options, version, False)
    return Operator(call, operands).results


def reshaped(value: Any, shape: Sequence[int]) -> Tensor:
    result = Tensor(tuple(shape), value.dtype)
    return emit("RESHAPE", [result], value, np.array(shape, np.int32))[0]


def unstored(value: Any) -> Any:
    """Computes a large constant that repeats itself, such as a loop's empty output."""
    small = compact(value)
    if not is_constant(value) or value.size - small.size <= _LARGE:
        return value
    shape = np.array(value.shape, np.int32)
    if small.ndim or value.dtype.itemsize < 4:
        return emit("BROADCAST_TO", [value], small, shape, version=2)[0]
    return emit("FILL", [value], shape, small)[0]
