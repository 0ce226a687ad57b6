"""Works out which threads touch which elements, to plan registers, prefetches and barriers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.parts import PART
from nnjax._kernel.gpu.tiling import Bound, Digit, Tiling
from nnjax._kernel.program.memory import Buffer, Shift, View

# The most elements of one access whose threads are worked out. Beyond this, any thread is assumed
# to touch any element.
_MOST_LISTED = 2**20


class Access(NamedTuple):
    """A stage's read or write of one view."""

    view: View
    tiling: Tiling | None  # None if any thread may touch any element
    writes: bool = False

    @property
    def is_listed(self) -> bool:
        """Whether each element's thread is known before the kernel runs."""
        is_fixed = all(index is PART for index in self.view.indices)
        return bool(self.tiling) and is_fixed and math.prod(self.view.shape) <= _MOST_LISTED

    @property
    def is_static(self) -> bool:
        """Whether each element's turn is known too, so that the element can live in a register."""
        return self.is_listed and self.tiling is not None and self.tiling.is_unrolled

    def elements(self) -> np.ndarray:
        """Returns the index in the buffer of each element that is touched.

        For a view that has a shift, or is too large to list, it returns all the buffer's indices.
        """
        if self.view.indices or math.prod(self.view.shape) > _MOST_LISTED:
            return np.arange(self.view.buffer.size)
        places = np.array(self.view.offset)
        for length, stride in zip(self.view.shape, self.view.strides, strict=True):
            places = np.add.outer(places, np.arange(length) * stride)
        return places.ravel()

    def spots(self) -> list["Spot"]:
        """Returns the distinct spots of all turns. The access must be static."""
        assert self.tiling
        return [*dict.fromkeys(Spot.of(self.view, self.tiling, t) for t in self.tiling.each_turn())]


class Spot(NamedTuple):
    """One element for each thread: what an access touches at one turn.

    A thread's element lies at `offset`, plus its `digits` and the `shifts`. A thread that is
    outside the `bounds` has none. Equal spots are the same elements, so they can share a register.
    """

    buffer: Buffer
    shifts: tuple[Shift, ...]
    digits: tuple[Digit, ...]
    offset: int
    bounds: tuple[Bound, ...]

    @classmethod
    def of(cls, view: View, tiling: Tiling, turn: Sequence[int]) -> "Spot":
        steps = zip(turn, tiling.steps(view.strides), strict=True)
        offset = view.offset + sum(count * step for count, step in steps)
        bounds = tiling.bounds(turn)
        return cls(view.buffer, view.shifts, tiling.digits(view.strides), offset, bounds)


def private_buffers(accesses: Iterable[Access]) -> Iterator[tuple[Buffer, int]]:
    """Yields each scratch buffer that can live in registers, and how many it needs in a thread.

    A register is identified by a spot's offset. So each element must have the same thread and the
    same offset in every access, and no other element may have both.
    """
    by_buffer = defaultdict(list)
    for access in accesses:
        if access.view.buffer.kind == "scratch":
            by_buffer[access.view.buffer].append(access)
    for buffer, found in by_buffer.items():
        if all(access.is_static for access in found):
            elements, threads, offsets = np.concatenate([*map(_homes, found)], axis=1)
            homes = offsets << 10 | threads
            pairs = np.unique(homes * buffer.size + elements)
            if len(pairs) == len(np.unique(elements)) == len(np.unique(homes)):
                yield buffer, len(np.unique(offsets)) * -(-buffer.dtype.itemsize // 4)


def _homes(access: Access) -> np.ndarray:
    """Returns three rows: each element's index, its thread, and the offset of its spot."""
    view, tiling, _ = access
    assert tiling
    offsets = view.offset + tiling.turn_offsets(view.strides)
    return np.array([access.elements(), tiling.owners().ravel(), offsets.ravel()], np.int64)
