"""Sequences of tensors, and optional values. An optional value that is empty is None."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._operators import shapes
from nnjax.onnx._operators.indexing import gather
from nnjax.onnx._operators.values import (
    Known,
    NotKnown,
    Tensor,
    Value,
    integer,
    is_known,
    namespace,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tensors:
    """An ONNX sequence, stored as stacks: arrays that hold consecutive tensors along axis 0.

    The T results of a loop can thus stay one array, instead of being split into T. Inside a loop
    that adds to a sequence, None stands for the contents that the earlier steps left in it.
    """

    stacks: tuple[Tensor | None, ...] = ()

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> Self:
        return cls(tuple(tensor[None] for tensor in tensors))

    def whole(self) -> list[Tensor]:
        """Returns the stacks, or raises `NotKnown` inside a loop that adds to the sequence."""
        if any(stack is None for stack in self.stacks):
            raise NotKnown("it reads a sequence that grows at each step of the loop")
        return [stack for stack in self.stacks if stack is not None]

    def count(self) -> int:
        return sum(map(len, self.whole()))

    def cut(self, position: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Splits the sequence, and returns the stacks before `position` and those from it on."""
        before, after = [], []
        for stack in self.whole():
            if position > 0:
                before.append(stack[:position])
            if position < len(stack):
                after.append(stack[max(position, 0) :])
            position -= len(stack)
        return tuple(before), tuple(after)


def _joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return (np if all(map(is_known, parts)) else jnp).concatenate(parts, axis)


def _position(position: Known, sequence: Tensors, *, may_be_the_end: bool = False) -> int:
    found, count = integer(position), sequence.count()
    if not -count <= found < count + may_be_the_end:
        raise ValueError(f"a sequence of {count} has no position {found}")
    return found + count * (found < 0)


def _at(sequence: Tensors, position: Tensor) -> Tensor:
    if is_known(position):
        return sequence.cut(_position(position, sequence))[1][0][0]
    if len({stack.shape[1:] for stack in sequence.whole()}) > 1:
        raise NotKnown("it picks among tensors of different shapes")
    return gather(_joined(sequence.whole()), position.reshape(()), xp=jnp)


def _insert(sequence: Tensors, tensor: Tensor, position: Known = None) -> Tensors:
    if position is None:
        return Tensors((*sequence.stacks, tensor[None]))
    if not integer(position):
        return Tensors((tensor[None], *sequence.stacks))
    before, after = sequence.cut(_position(position, sequence, may_be_the_end=True))
    return Tensors((*before, tensor[None], *after))


def _erase(sequence: Tensors, position: Known = None) -> Tensors:
    place = _position(-1 if position is None else position, sequence)
    return Tensors(sequence.cut(place)[0] + sequence.cut(place + 1)[1])


def _concat(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (stacks := sequence.whole()):
        raise ValueError("the sequence is empty")
    axis = axis_among(axis, stacks[0].ndim - (not new_axis))
    order = [*range(1, axis + 1), 0, *range(axis + 1, stacks[0].ndim)]
    parts = [stack.transpose(order) for stack in stacks]
    if not new_axis:
        parts = [
            a.reshape(*a.shape[:axis], a.shape[axis] * a.shape[axis + 1], *a.shape[axis + 2 :])
            for a in parts
        ]
    return _joined(parts, axis)


def _split(x: Tensor, split: Known = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    axis, xp = axis_among(axis, x.ndim), namespace(x)
    if split is not None and split.ndim and (np.ptp(split) or not split.all()):
        return Tensors.of(shapes.split(x, split, xp=xp, outputs=len(split), axis=axis))
    size = 1 if split is None else int(split.flat[0])
    count = x.shape[axis] // size
    even, rest = xp.split(x, [count * size], axis)
    stack = xp.moveaxis(even.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)
    if split is None and not keepdims:
        stack = stack.squeeze(axis + 1)
    return Tensors((stack,) * bool(count) + (rest[None],) * bool(rest.shape[axis]))


def _content(optional: Value) -> Value:
    if optional is None:
        raise ValueError("the optional value is empty")
    return optional


OPERATORS: dict[str, Callable[..., Value]] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda value=None, *, type=None: value,
    "OptionalGetElement": _content,
    "OptionalHasElement": lambda optional=None: np.array(optional is not None),
    "SequenceAt": _at,
    "SequenceConstruct": lambda *tensors: Tensors.of(tensors),
    "SequenceEmpty": lambda *, dtype=1: Tensors(),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda sequence: np.array(sequence.count(), np.int64),
    "SplitToSequence": _split,
}
