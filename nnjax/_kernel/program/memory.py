"""Buffers, and the strided views through which stages read and write them."""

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
    """A flat array of one dtype. It has no address until a back end places it."""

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
    """A strided array over a buffer, as in NumPy. The offset and the strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    shifts: tuple[Shift, ...] = ()

    def __post_init__(self) -> None:
        # JAX gives some sizes as NumPy integers, but back ends recognize a constant by
        # `isinstance(x, int)`.
        for name in "shape", "strides":
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))))
        object.__setattr__(self, "offset", int(self.offset))

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int]) -> Self:
        """Returns a row-major view from the start of the buffer."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, tuple(shape), strides)

    @classmethod
    def new(cls, kind: Kind, shape: Sequence[int], dtype: np.dtype) -> Self:
        """Makes a new buffer, and returns a row-major view of all of it."""
        return cls.dense(Buffer(kind, dtype, int(math.prod(shape))), shape)

    @property
    def indices(self) -> list[Buffer]:
        """The buffers that hold the view's run-time shifts."""
        return [shift.steps for shift in self.shifts]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        """Whether the view covers each element of its buffer exactly once."""
        return self.is_dense and math.prod(self.shape) == self.buffer.size

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the largest stride to the smallest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether the view is contiguous in some order of its axes."""
        ordered = self.transposed(self.memory_order).squeezed()
        return ordered.strides == View.dense(self.buffer, ordered.shape).strides

    def transposed(self, axes: Iterable[int]) -> "View":
        """Returns a view of these axes in this order. Any other axis is fixed at index 0."""
        return self.with_axes((self.shape[axis], self.strides[axis]) for axis in axes)

    def squeezed(self) -> "View":
        return self.transposed(axis for axis, size in enumerate(self.shape) if size != 1)

    def sliced(self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> "View":
        offset = self.offset + sum(a * b for a, b in zip(starts, self.strides, strict=True))
        strides = tuple(a * b for a, b in zip(steps, self.strides, strict=True))
        return View(self.buffer, tuple(shape), strides, offset, self.shifts)

    def shifted(self, axis: int, index: Buffer) -> "View":
        """Returns the view moved along an axis by the run-time value in `index`."""
        return dataclasses.replace(self, shifts=(*self.shifts, Shift(index, self.strides[axis])))

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "View":
        """Broadcasts as `lax.broadcast_in_dim` does: axis i becomes `axes[i]` of `shape`."""
        own = {a: step for a, n, step in zip(axes, self.shape, self.strides, strict=True) if n != 1}
        return self.with_axes((size, own.get(axis, 0)) for axis, size in enumerate(shape))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Returns the view in another shape, or None if that would need a copy."""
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
        """Returns the matching view of `buffer`, a copy of this view's buffer with another pitch.

        The old buffer is taken as runs of `length` elements, and in the new one those runs start
        `pitch` elements apart. So a larger pitch pads each run, and a smaller one cuts it short.
        Returns None if strides cannot express the result, or if the view needs a part that is cut.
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
        """Returns a view from the same first element, with these (size, stride) pairs as axes."""
        pairs = list(axes)
        shape = tuple(size for size, _ in pairs)
        strides = tuple(stride for _, stride in pairs)
        return View(self.buffer, shape, strides, self.offset, self.shifts)


def squeezed(shape: Shape) -> Shape:
    return tuple(int(size) for size in shape if size != 1)


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Returns the fewest nested loops that iterate over several views of one shape.

    `strides` has the strides of each view. Each loop is a trip count and a stride for each view.
    Neighbouring axes merge if they are contiguous in every view: the shape (2, 3) with the strides
    (3, 1) becomes one loop of 6.
    """
    axes: list[tuple[int, Shape]] = []
    for axis, size in enumerate(shape):
        steps = tuple(view[axis] for view in strides)
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            size *= axes.pop()[0]
        axes.append((size, steps))
    return axes
