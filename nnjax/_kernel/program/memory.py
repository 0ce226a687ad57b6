"""Where a row's values lie in memory."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

Shape = tuple[int, ...]

# "shared": one array for all rows and steps. "row": an array with the batch axes in front.
# "step": one with the time axis too. "scratch": a part of the row's working memory.
Kind = Literal["shared", "row", "step", "scratch"]


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory with no address. A back end decides where it lies."""

    kind: Kind
    dtype: np.dtype
    size: int  # elements, for one row at one step

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Shift(NamedTuple):
    """A part of a view's offset that is known only at run time: `steps` times `stride`."""

    steps: Buffer  # one int32 in the scratch, which keeps the view inside its buffer
    stride: int


@dataclasses.dataclass(frozen=True)
class View:
    """Elements of a buffer, as an array. Offset and strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    shifts: tuple[Shift, ...] = ()

    def __post_init__(self) -> None:
        # JAX gives some sizes as NumPy's integers, and a back end tells constants by their type.
        for name in "shape", "strides":
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))
        object.__setattr__(self, "offset", int(self.offset))

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int]) -> Self:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, tuple(shape), strides)

    @classmethod
    def new(cls, kind: Kind, shape: Sequence[int], dtype: np.dtype) -> Self:
        """All of a new buffer."""
        return cls.dense(Buffer(kind, dtype, int(math.prod(shape))), shape)

    @property
    def indices(self) -> list[Buffer]:
        """The buffers that must be read to find where it starts."""
        return [shift.steps for shift in self.shifts]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        """Whether it has each of its buffer's elements exactly once."""
        return self.is_dense and math.prod(self.shape) == self.buffer.size

    @property
    def memory_order(self) -> list[int]:
        """The axes, from that of the longest stride to that of the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow one another with no gap or repeat, in some order of axes."""
        ordered = self.transposed(self.memory_order).squeezed()
        return ordered.strides == View.dense(self.buffer, ordered.shape).strides

    def transposed(self, axes: Iterable[int]) -> "View":
        """Takes these axes in this order. Any other is fixed at its first index."""
        return self.with_axes((self.shape[axis], self.strides[axis]) for axis in axes)

    def squeezed(self) -> "View":
        return self.transposed(axis for axis, size in enumerate(self.shape) if size != 1)

    def sliced(self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> "View":
        offset = self.offset + sum(a * b for a, b in zip(starts, self.strides, strict=True))
        strides = tuple(a * b for a, b in zip(steps, self.strides, strict=True))
        return View(self.buffer, tuple(shape), strides, offset, self.shifts)

    def shifted(self, axis: int, index: Buffer) -> "View":
        """Starts `index` elements further along an axis."""
        return dataclasses.replace(self, shifts=(*self.shifts, Shift(index, self.strides[axis])))

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "View":
        """As `lax.broadcast_in_dim`."""
        own = {a: step for a, n, step in zip(axes, self.shape, self.strides, strict=True) if n != 1}
        return self.with_axes((size, own.get(axis, 0)) for axis, size in enumerate(shape))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if no strides can give that shape."""
        if 0 in shape:
            return View.dense(self.buffer, shape)
        runs = [(size, stride) for size, (stride,) in merged_axes(self.shape, [self.strides])]
        axes = []
        for size in reversed(shape):
            if size == 1:
                axes.append((1, 1))
                continue
            left, stride = runs.pop()
            if left % size:
                return None
            axes.append((size, stride))
            if left > size:
                runs.append((left // size, stride * size))
        return self.with_axes(reversed(axes))

    def in_rows(self, buffer: Buffer, length: int, pitch: int) -> "View | None":
        """The same elements, once each row of `length` in its buffer has moved to one of `pitch`.

        None if no strides can give them, or if one lies beyond the pitch in its row.
        """
        pairs = zip(self.shape, self.strides, strict=True)
        within = [(size - 1) * stride for size, stride in pairs if stride % length]
        row, start = divmod(self.offset, length)
        lowest, highest = (start + sum(pick(0, a) for a in within) for pick in (min, max))
        if lowest < 0 or highest >= min(length, pitch) or any(s % length for _, s in self.shifts):
            return None
        strides = tuple(s if s % length else s // length * pitch for s in self.strides)
        shifts = tuple(Shift(steps, stride // length * pitch) for steps, stride in self.shifts)
        return View(buffer, self.shape, strides, row * pitch + start, shifts)

    def with_axes(self, axes: Iterable[tuple[int, int]]) -> "View":
        """From the same first element, with these lengths and strides."""
        pairs = list(axes)
        shape, strides = tuple(size for size, _ in pairs), tuple(stride for _, stride in pairs)
        return View(self.buffer, shape, strides, self.offset, self.shifts)


def squeezed(shape: Shape) -> Shape:
    return tuple(int(size) for size in shape if size != 1)


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """The fewest loops that walk several views of one shape: a size and strides for each."""
    axes: list[tuple[int, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(view[axis] for view in strides)
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes
