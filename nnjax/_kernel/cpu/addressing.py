"""The addresses of a block's values, in the function that is being written."""

from collections.abc import Iterator, Sequence

from nnjax._kernel.cpu import runtime
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.translation import Program


class Block:
    """A block of rows, numbered from zero, at one step.

    Each row has `row_bytes` of the thread's scratch. At a masked step, the first word of row
    i's scratch holds the number of the i-th included row.
    """

    def __init__(
        self, w: Writer, program: Program, thread: Index, number: Index, masked: bool
    ) -> None:
        self.w, self.row_bytes = w, program.row_bytes
        count = len(program.operands)
        self.sizes = runtime.read_sizes(w, runtime.Sizes)
        self.mask, self.order = (runtime.operand(w, i) if masked else None for i in (1, 2))
        self.pointers = [runtime.operand(w, 3 + i) for i in range(count)]
        self.pointers += [runtime.result(w, 1 + i) for i in range(program.results)]

        size = self.sizes.block
        self.first = w.linear((number, size))
        self.rows = w.minimum(size, w.linear((self.sizes.rows, 1), (self.first, -1)))
        self.board = runtime.board(w)
        self.packed = w.at(self.board, (self.sizes.threads, runtime.BOARD_LINE))
        own = w.linear((thread, size)), self.row_bytes
        self.scratch = w.at(self.packed, (program.packed_bytes, 1), own)
        self.time: Index = 0
        self.included: Index | None = None  # how many rows, at a masked step

    @property
    def count(self) -> Index:
        """The number of rows to work on."""
        return self.rows if self.included is None else self.included

    def row(self, i: Index) -> Index:
        """The i-th row to work on."""
        return i if self.included is None else self.w(f"load i64, ptr {self.own(i)}")

    def each_row(self) -> Iterator[Index]:
        for i in self.w.range(self.count):
            yield self.row(i)

    def own(self, row: Index) -> str:
        return self.w.at(self.scratch, (row, self.row_bytes))

    def number(self, row: Index) -> Index:
        """The number of a row in the whole batch."""
        w, place = self.w, self.w.linear((self.first, 1), (row, 1))
        if self.order is None:
            return place
        word = w(f"load i32, ptr {w.at(self.order, (place, 4))}")
        return w(f"zext i32 {word} to i64")

    def position(self, row: Index) -> Index:
        """The number of a row at the present step, among those of all steps."""
        sizes = self.sizes
        return self.w.linear((self.time, sizes.step_stride), (self.number(row), sizes.row_stride))

    def start(self, view: View, row: Index) -> str:
        """The address of a view's first element."""
        return self.w.at(self._base(view.buffer, row), (view.offset, view.dtype.itemsize))

    def moved(self, pointer: str, view: View, indices: Sequence[Index]) -> str:
        """From a view's first element to the one at these leading indices."""
        strides = (stride * view.dtype.itemsize for stride in view.strides)
        return self.w.at(pointer, *zip(indices, strides, strict=False))

    def _base(self, buffer: Buffer, row: Index) -> str:
        if buffer.kind == "scratch":
            return self.w.at(self.own(row), (buffer.index, 1))
        if buffer.kind == "packed":
            return self.w.at(self.packed, (buffer.index, 1))
        pointer, size = self.pointers[buffer.index], buffer.size * buffer.dtype.itemsize
        if buffer.kind == "row":
            return self.w.at(pointer, (self.number(row), size))
        return (
            pointer if buffer.kind == "shared" else self.w.at(pointer, (self.position(row), size))
        )
