"""Describes which thread takes which element of a stage.

A thread's number is read as mixed-radix *digits*, which give its first index along each axis. An
axis that is longer than its threads can cover takes several *turns*. For example, 32 threads cover
an axis of 80 in three turns: thread t takes element `t + 32 * turn`, and a *bound* keeps the
threads from 16 on out of the last turn.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.device import MOST_THREADS, WARP
from nnjax._kernel.llvm.ir import Index
from nnjax._kernel.program.memory import Shape


class Digit(NamedTuple):
    """A digit of a thread's number, `thread // place % size`, which counts `weight` times.

    In a cluster, the block's rank is the digit at the place `MOST_THREADS`.
    """

    place: int
    size: int
    weight: int


THREAD = (Digit(1, MOST_THREADS, 1),)  # the digits that give a thread's whole number in its block


class Bound(NamedTuple):
    """A condition that holds for the threads whose weighted digits add up to less than `limit`."""

    digits: tuple[Digit, ...]
    limit: int


class Axis(NamedTuple):
    """A thread's index along an axis is the sum of its `digits`, plus `turn * step`."""

    length: int
    digits: tuple[Digit, ...] = ()
    turns: int = 1
    step: int = 1
    is_loop: bool = False  # otherwise the turns are unrolled

    @property
    def reach(self) -> int:
        """The highest index that the digits give."""
        return sum((digit.size - 1) * digit.weight for digit in self.digits)


Turn = Sequence[Index]  # one for each axis


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The first `span` threads of a block take one element each at every turn."""

    axes: tuple[Axis, ...]
    span: int
    # Threads that differ only in this digit hold the same element. It belongs to the first of them.
    spare: Digit | None = None

    @property
    def warps(self) -> int:
        return -(-self.span // WARP)

    @property
    def turns(self) -> int:
        return math.prod(axis.turns for axis in self.axes)

    @property
    def is_unrolled(self) -> bool:
        return not any(axis.is_loop for axis in self.axes)

    def each_turn(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(axis.turns) for axis in self.axes))

    def digits(self, strides: Shape) -> tuple[Digit, ...]:
        """Returns the digits that give a thread's own offset in a view with these strides."""
        pairs = zip(self.axes, strides, strict=True)
        found = (d._replace(weight=d.weight * stride) for a, stride in pairs for d in a.digits)
        return tuple(sorted(d for d in found if d.weight and d.size > 1))

    def steps(self, strides: Shape) -> list[int]:
        """Returns, for each axis, what one turn adds to the offset in a view with these strides."""
        return [axis.step * stride for axis, stride in zip(self.axes, strides, strict=True)]

    def bounds(self, turn: Turn) -> tuple[Bound, ...]:
        """Returns the bounds that a thread must be within to have an element at `turn`.

        `turn` may cover only the leading axes. An axis whose turn is a loop's index gets no bound.
        """
        found = [Bound(THREAD, self.span)]
        if self.spare and self.spare.size > 1:
            found.append(Bound((self.spare,), 1))
        for axis, count in zip(self.axes, turn, strict=False):
            if isinstance(count, int) and axis.reach >= (left := axis.length - count * axis.step):
                found.append(Bound(axis.digits, left))
        return tuple(found)

    def owners(self) -> np.ndarray:
        """Returns the thread that takes each element, by its number in its block."""
        threads = np.zeros((), np.int32)
        for axis in self.axes:
            index = np.arange(axis.length, dtype=np.int32)
            own = sum((index // d.weight % d.size * d.place for d in axis.digits), 0 * index)
            threads = np.add.outer(threads, own)
        return threads % MOST_THREADS

    def turn_offsets(self, strides: Shape) -> np.ndarray:
        """Returns the part of each element's offset that comes from its turn."""
        offsets = np.zeros((), np.int32)
        for axis, step in zip(self.axes, self.steps(strides), strict=True):
            offsets = np.add.outer(offsets, np.arange(axis.length) // axis.step % axis.turns * step)
        return offsets


def spread(shape: Shape, threads: int, place: int = 1) -> tuple[list[Axis], int]:
    """Spreads a shape over threads, so that neighbouring threads take neighbouring elements.

    Returns the axes, and the number of threads that they span. The digits start at `place`, which
    leaves the lower ones for another use, such as the lanes that share a sum.
    """
    axes = []
    for length in reversed(shape):
        size = min(length, threads // place)
        axes.append(Axis(length, (Digit(place, size, 1),), -(-length // size), size))
        place *= size
    return axes[::-1], place


def looped(axes: Sequence[Axis], most: int) -> tuple[Axis, ...]:
    """Turns the leading axes into loops, until at most `most` turns are left to unroll."""
    return tuple(
        axis._replace(is_loop=axis.turns > 1 and math.prod(a.turns for a in axes[i:]) > most)
        for i, axis in enumerate(axes)
    )
