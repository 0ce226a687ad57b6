"""Writes the IR that finds a block's place in the grid, and its threads' loads and stores."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.accesses import Spot
from nnjax._kernel.gpu.device import MOST_THREADS, WARP
from nnjax._kernel.gpu.layout import Layout
from nnjax._kernel.gpu.parts import PART
from nnjax._kernel.gpu.products import Weights, in_quads
from nnjax._kernel.gpu.scalars import Scalars
from nnjax._kernel.gpu.tiling import THREAD, Bound, Digit, Tiling, Turn
from nnjax._kernel.llvm.instructions import Vector
from nnjax._kernel.llvm.ir import Index, Slot, Writer
from nnjax._kernel.program.memory import Buffer, Shift, View


class Extent(NamedTuple):
    """The loop's size and order. Every operand has an axis of members in front."""

    members: int
    rows: int  # in each member
    steps: int
    time_major: bool
    reverse: bool


class Block:
    """The generator's view of one thread block, at the current step.

    `load` and `store` hide whether a value is in a register, in shared memory or in global memory.
    """

    def __init__(self, w: Writer, layout: Layout, extent: Extent) -> None:
        self.w, self.layout, self.extent = w, layout, extent
        self.lanes = Scalars(w)
        self.schedule = schedule = layout.schedule
        arguments: list[Buffer | Weights] = [*layout.operands, *layout.results]
        self.pointers = {argument: f"%p{i}" for i, argument in enumerate(arguments)}
        self.shared = w("call ptr @gpu.shared()")

        number = w("call i32 @gpu.block()")
        number, self.rank = self._divided(number, schedule.cluster)
        number, self.part = self._divided(number, schedule.parts.number)
        self.row = w(f"zext i32 {number} to i64")  # counted through all members
        number, row = self._divided(number, extent.rows)
        self.member = w(f"zext i32 {number} to i64")
        self.thread = w(f"zext i32 {w('call i32 @gpu.thread()')} to i64")

        self._time_stride, row_stride = (extent.rows, 1) if extent.time_major else (1, extent.steps)
        self._position = w.linear((self.member, extent.rows * extent.steps), (row, row_stride))
        self.count: Index = 0  # how many steps have run
        self.words: dict[Spot, str] = {}  # the inputs that have been fetched into registers
        self._registers: dict[tuple[Buffer, int], Slot] = {}
        # How often each exchanged buffer has been filled, less one.
        self.exchanges = {buffer: w.slot("i64", -1) for buffer in layout.inboxes}

    def total(self, digits: Sequence[Digit]) -> Index:
        """Returns the weighted sum of these digits of the thread's number."""
        w, total = self.w, None
        for place, size, weight in digits:
            number, place = (self.rank, 1) if place == MOST_THREADS else (self.thread, place)
            number = w(f"udiv i32 {w(f'trunc i64 {number} to i32')}, {place}")
            digit = w(f"urem i32 {number}, {size}")
            term = w(f"mul i32 {digit}, {weight}")
            total = w(f"add i32 {total}, {term}") if total else term
        return w(f"sext i32 {total} to i64") if total else 0

    def is_within(self, bounds: Sequence[Bound]) -> str | None:
        """Returns an i1 for whether the thread is within all bounds, or None if every thread is."""
        return self._all(
            self.w(f"icmp slt i64 {self.total(digits)}, {limit}")
            for digits, limit in bounds
            if digits != THREAD or limit < self.schedule.threads
        )

    def has_element(self, tiling: Tiling, turn: Turn, known: int | None = None) -> str | None:
        """Returns an i1 for whether the thread has an element at `turn`, or None if all have one.

        `turn` may cover only the leading axes. If the caller has already tested the first `known`
        axes, only the others are tested.
        """
        bounds = tiling.bounds(turn)
        if known is not None:
            bounds = bounds[len(tiling.bounds(turn[:known])) :]
        conditions = [self.is_within(bounds)]
        for axis, count in [*zip(tiling.axes, turn, strict=False)][known:]:
            if isinstance(count, str) and axis.reach + (axis.turns - 1) * axis.step >= axis.length:
                index = self.w.linear((self.total(axis.digits), 1), (count, axis.step))
                conditions.append(self.w(f"icmp slt i64 {index}, {axis.length}"))
        return self._all(filter(None, conditions))

    def only_if(self, condition: str | None) -> contextlib.AbstractContextManager[None]:
        return self.w.only_if(condition) if condition else contextlib.nullcontext()

    def in_first_warps(self, warps: int) -> contextlib.AbstractContextManager[None]:
        return self.only_if(self.is_within([Bound(THREAD, warps * WARP)]))

    def turns(self, tiling: Tiling, stop: int, outer: Turn = ()) -> Iterator[Turn]:
        """Yields each turn of the first `stop` axes that starts with `outer`.

        An axis that is a loop is written as one, and any other is unrolled.
        """
        if len(outer) == stop:
            yield outer
            return
        axis = tiling.axes[len(outer)]
        for count in self.w.range(axis.turns) if axis.is_loop else range(axis.turns):
            yield from self.turns(tiling, stop, (*outer, count))

    def start(self, view: View) -> str:
        base = self._base(view.buffer, view.shifts, self.count)
        return self.w.at(base, (view.offset, view.dtype.itemsize))

    def place(self, view: View, tiling: Tiling, turn: Turn) -> str:
        """Returns the address of the thread's element of a view, at one turn."""
        offset = self.w.linear(*zip(turn, tiling.steps(view.strides), strict=True))
        own, size = self.total(tiling.digits(view.strides)), view.dtype.itemsize
        return self.w.at(self.w.at(self.start(view), (own, size)), (offset, size))

    def load(self, view: View, tiling: Tiling, turn: Turn) -> Vector:
        if spot := _spot(view, tiling, turn):
            if view.buffer in self.layout.private:
                return Vector(self._register(spot).get(), view.dtype)
            if spot in self.words:
                return self.lanes.from_word(self.words[spot], view.dtype)
        return self.lanes.load(self.place(view, tiling, turn), view.dtype)

    def store(self, value: Vector, view: View, tiling: Tiling, turn: Turn) -> None:
        if (spot := _spot(view, tiling, turn)) and view.buffer in self.layout.private:
            self._register(spot).set(value.name)
            return
        with self.only_if(None if view.buffer.kind == "scratch" else self._writes_result(view)):
            self.lanes.store(value, self.place(view, tiling, turn))

    def fetch(self, spot: Spot, count: Index) -> str:
        """Loads an input at step `count`, as an i32.

        A thread that has no element at this spot loads the buffer's first, to avoid a branch.
        """
        w, dtype = self.w, spot.buffer.dtype
        shifts = ((self.part, shift.stride) for shift in spot.shifts)  # which may be negative
        offset = w.linear((self.total(spot.digits), 1), (spot.offset, 1), *shifts)
        if condition := self.is_within(spot.bounds):
            offset = w(f"select i1 {condition}, i64 {offset}, i64 0")
        place = w.at(self._base(spot.buffer, (), count), (offset, dtype.itemsize))
        return self.lanes.as_word(self.lanes.load(place, np.dtype(f"u{dtype.itemsize}")))

    def _base(self, buffer: Buffer, shifts: Sequence[Shift], count: Index) -> str:
        """Returns the address of a buffer at step `count`, with the shifts added."""
        w, layout = self.w, self.layout
        if buffer in self.exchanges:
            parity = w(f"and i64 {self.exchanges[buffer].get()}, 1")
            base = w.at(self.shared, (layout.scratch[buffer], 1), (parity, in_quads(buffer.bytes)))
        elif buffer.kind == "scratch":
            base = w.at(self.shared, (layout.scratch[buffer], 1))
        elif buffer.kind == "step":
            first, sign = (self.extent.steps - 1, -1) if self.extent.reverse else (0, 1)
            stride = self._time_stride * buffer.bytes
            base = w.at(self.pointers[buffer], (self._position, buffer.bytes), (first, stride))
            base = w.at(base, (count, sign * stride))
        else:
            index = self.row if buffer.kind == "row" else self.member
            base = w.at(self.pointers[buffer], (index, buffer.bytes))
        for index_buffer, stride in shifts:
            steps = self.part
            if index_buffer is not PART:
                steps = w(f"load i32, ptr {self._base(index_buffer, (), count)}")
                steps = w(f"sext i32 {steps} to i64")
            base = w.at(base, (steps, stride * buffer.dtype.itemsize))
        return base

    def _writes_result(self, view: View) -> str | None:
        """Returns an i1 for whether this block stores a result, or None if every block does.

        Where several blocks compute the same values, only one of them stores them.
        """
        conditions = []
        if self.schedule.cluster > 1:
            writer = self.layout.results.index(view.buffer) % self.schedule.cluster
            conditions.append(self.w(f"icmp eq i64 {self.rank}, {writer}"))
        if self.schedule.parts.number > 1 and PART not in view.indices:
            conditions.append(self.w(f"icmp eq i64 {self.part}, 0"))
        return self._all(conditions)

    def _register(self, spot: Spot) -> Slot:
        if (key := (spot.buffer, spot.offset)) not in self._registers:
            self._registers[key] = self.w.slot(self.lanes.type(spot.buffer.dtype))
        return self._registers[key]

    def _divided(self, number: str, divisor: int) -> tuple[str, str]:
        """Returns the quotient as an i32, and the remainder as an i64."""
        rest = self.w(f"urem i32 {number}, {divisor}")
        return self.w(f"udiv i32 {number}, {divisor}"), self.w(f"zext i32 {rest} to i64")

    def _all(self, conditions: Iterator[str] | Sequence[str]) -> str | None:
        found = list(conditions)
        return functools.reduce(lambda a, b: self.w(f"and i1 {a}, {b}"), found) if found else None


def _spot(view: View, tiling: Tiling, turn: Turn) -> Spot | None:
    return Spot.of(view, tiling, [*map(int, turn)]) if tiling.is_unrolled else None
