"""Writes the IR that selects the rows of a block and finds the addresses of their values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from nnjax._kernel.cpu import runtime
from nnjax._kernel.cpu.layout import Layout
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import Product, Stage, buffers_of, touches, walk


class Block:
    """The generator's view of a block of rows, numbered from zero, at the current step.

    A stage works on the block's `count` active rows. At `level` zero, all rows are active. A mask,
    a branch or a while loop narrows them down to a list at the next level. The lists live in the
    scratch: word `level` of row i's scratch holds the number of the i-th row in that level's list.
    """

    def __init__(self, w: Writer, layout: Layout, thread: Index, number: Index) -> None:
        self.w = w
        self.layout = layout
        self.sizes = runtime.read_sizes(w, runtime.Sizes)
        self.mask, self.order = (runtime.operand(w, i) if layout.masked else None for i in (1, 2))
        self.pointers = {b: runtime.operand(w, i) for i, b in enumerate(layout.operands, 3)}
        self.pointers |= {b: runtime.result(w, i) for i, b in enumerate(layout.program.results, 1)}

        size = self.sizes.block
        self.first = w.linear((number, size))
        self.board = runtime.board(w)
        packed = w.at(self.board, (self.sizes.threads, runtime.BOARD_LINE))
        self.pointers |= {b: w.at(packed, (offset, 1)) for b, offset in layout.packed.items()}
        own = w.linear((thread, size)), layout.row_bytes
        self.scratch = w.at(packed, (layout.packed_bytes, 1), own)
        self.time: Index = 0
        self.level = 0
        self.alone: Index | None = None  # inside `only`, the one active row
        self._registers: dict[Buffer, str] = {}
        left = w.linear((self.sizes.rows, 1), (self.first, -1))
        # A block of one row needs no loops over its rows.
        self.count: Index = 1 if layout.schedule.block == 1 else w.minimum(size, left)

    def row(self, i: Index) -> Index:
        """Returns the number, within the block, of the i-th active row."""
        return self.w(f"load i64, ptr {self._entry(i, self.level)}") if self.level else i

    def each_row(self) -> Iterator[Index]:
        """Writes a loop over the active rows, and yields the row inside it."""
        if self.alone is not None:
            yield self.alone
            return
        for i in self.w.range(self.count):
            yield self.row(i)

    def keep_in_registers(self, stages: Sequence[Stage]) -> list[Buffer]:
        """Gives the stages' scalar scratch buffers a register each, and returns those buffers.

        No values are copied. Only one row may be active, since all rows would share the register.
        """
        # Another thread may read a product's buffers.
        products = {b for s in walk(stages) if isinstance(s, Product) for b in buffers_of(s)}
        single = (
            b for s in walk(stages) for b in buffers_of(s) if b.kind == "scratch" and b.size == 1
        )
        moved = [b for b in dict.fromkeys(single) if b not in products and b not in self._registers]
        self._registers |= {buffer: self.w.slot(f"i{8 * buffer.bytes}").name for buffer in moved}
        return moved

    @contextlib.contextmanager
    def only(self, row: Index, stages: Sequence[Stage]) -> Iterator[None]:
        """Makes `row` the only active row while the caller writes `stages`.

        Their scalars live in registers meanwhile. One that other stages use too is loaded on entry,
        and stored on exit if it was written.
        """
        w = self.w
        outside = self.count, dict(self._registers)
        moved = self.keep_in_registers(stages)
        around = self.layout.touches - touches(stages)  # the buffers that other stages use too
        places = {b: self._in_scratch(row, self.layout.scratch[b]) for b in moved if b in around}
        for buffer, place in places.items():
            _copy_number(w, buffer, place, self._registers[buffer])
        self.alone = row
        yield
        written = {view.buffer for stage in walk(stages) for view in stage.writes()}
        for buffer in filter(written.__contains__, places):
            _copy_number(w, buffer, self._registers[buffer], places[buffer])
        self.alone = None
        self.count, self._registers = outside

    def select(self, keeps: Callable[[Index], str], level: int) -> Index:
        """Lists at `level` the active rows for which `keeps` holds, and returns their count."""
        if self.alone is not None:
            return self.w(f"zext i1 {keeps(self.alone)} to i64")
        w, count = self.w, self.w.slot("i64", 0)
        for row in self.each_row():
            with w.only_if(keeps(row)):
                w.do(f"store i64 {row}, ptr {self._entry(count.get(), level)}")
                count.set(w.linear((count.get(), 1), (1, 1)))
        return count.get()

    @contextlib.contextmanager
    def narrowed(self, keeps: Callable[[Index], str]) -> Iterator[None]:
        """Within this context, only the rows for which `keeps` holds are active."""
        outside = self.level, self.count
        self.level, self.count = self.level + 1, self.select(keeps, self.level + 1)
        yield
        self.level, self.count = outside

    def number(self, row: Index) -> Index:
        """Returns a row's number in the whole batch. For a group, it is that of its first row."""
        w, place = self.w, self.w.linear((self.first, 1), (row, 1))
        if (group := self.layout.group) > 1:
            return w.minimum(w.linear((place, group)), self.layout.last_group)
        if self.order is None:
            return place
        word = w(f"load i32, ptr {w.at(self.order, (place, 4))}")
        return w(f"zext i32 {word} to i64")

    def position(self, row: Index) -> Index:
        """Returns the flat index of a row at the current step, in the batch and time axes."""
        sizes = self.sizes
        return self.w.linear((self.time, sizes.step_stride), (self.number(row), sizes.row_stride))

    def start(self, view: View, row: Index) -> str:
        """Returns the address of a view's first element, for one row."""
        w, size = self.w, view.dtype.itemsize
        terms: list[tuple[Index, Index]] = [(view.offset, size)]
        for index, stride in view.shifts:
            word = w(f"load i32, ptr {self._base(index, row)}")
            terms.append((w(f"sext i32 {word} to i64"), stride * size))
        return w.at(self._base(view.buffer, row), *terms)

    def moved(self, pointer: str, view: View, indices: Sequence[Index]) -> str:
        """Advances `pointer` from a view's first element to the one at these leading indices."""
        strides = (stride * view.dtype.itemsize for stride in view.strides)
        return self.w.at(pointer, *zip(indices, strides, strict=False))

    def _in_scratch(self, row: Index, offset: int) -> str:
        return self.w.at(self.w.at(self.scratch, (row, self.layout.row_bytes)), (offset, 1))

    def _entry(self, i: Index, level: int) -> str:
        """Returns the address of the i-th entry in the list of rows at `level`."""
        return self._in_scratch(i, 8 * level)

    def _base(self, buffer: Buffer, row: Index) -> str:
        if buffer in self._registers:
            return self._registers[buffer]
        if buffer.kind == "scratch":
            return self._in_scratch(row, self.layout.scratch[buffer])
        if buffer.kind == "shared":
            return self.pointers[buffer]
        index = self.number(row) if buffer.kind == "row" else self.position(row)
        return self.w.at(self.pointers[buffer], (index, buffer.bytes))


def _copy_number(w: Writer, buffer: Buffer, source: str, target: str) -> None:
    word = f"i{8 * buffer.bytes}"
    w.do(f"store {word} {w(f'load {word}, ptr {source}')}, ptr {target}")
