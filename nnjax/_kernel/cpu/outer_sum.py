"""A kernel for `a.T @ b`, where both have many rows: the form of a weight matrix's gradient.

Here a block is a rectangle of the result, which one thread computes. The thread copies a chunk of
both operands' rows to its scratch, where their strides suit the cache, and adds their products to
the block's sums there. Tiles may run past a block's edges, into scratch that is never copied out.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.cpu import compiler, machine, runtime, schedule
from nnjax._kernel.cpu.machine import CACHE_LINE
from nnjax._kernel.cpu.tile import add_depth
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.support import Unsupported


class _Sizes(NamedTuple):
    """The sizes that the kernel reads at run time. Heights and widths count floats."""

    threads: Index
    blocks: Index
    depth: Index  # rows in each operand
    chunk: Index  # rows that are copied at a time
    height: Index  # of the result
    width: Index
    block_height: Index
    block_width: Index
    across: Index  # blocks along the result's width
    a_line: Index  # bytes of scratch for each row of a
    b_line: Index  # bytes of scratch for each row of b, and for each row of the sums
    own_bytes: Index  # of scratch, for each thread


def call_kernel(a: Array, b: Array) -> Array:
    """Returns `einsum("...i,...j->ij", a, b)`, for real or complex operands."""
    a_parts, b_parts = (2 if x.dtype.kind == "c" else 1 for x in (a, b))
    sums = _sums_of_floats(a, b, a_parts * a.shape[-1], b_parts * b.shape[-1])
    if a_parts == b_parts == 1:
        return sums
    # In memory, a complex number is its two parts side by side, so each part has its own sums.
    sums = sums.reshape(a.shape[-1], a_parts, b.shape[-1], b_parts)
    if a_parts != b_parts:
        return lax.complex(sums[:, 0, :, 0], sums[:, -1, :, -1])
    return lax.complex(sums[:, 0, :, 0] - sums[:, 1, :, 1], sums[:, 0, :, 1] + sums[:, 1, :, 0])


def _sums_of_floats(a: Array, b: Array, height: int, width: int) -> Array:
    """Returns `a.T @ b`, reading each row of a as `height` floats and each of b as `width`."""
    depth = math.prod(a.shape[:-1])
    dtype = np.finfo(a.dtype).dtype
    if not depth * height * width:
        return jnp.zeros((height, width), dtype)
    if max(depth, height, width) >= 2**31:
        raise Unsupported("it counts in 32 bits")
    host = machine.host()
    span = dtype.itemsize // 4  # a column of float64 takes the room of two
    plan = schedule.choose_for_outer_sum(depth, height, span * width, host)
    tile, block = ((rows, columns // span) for rows, columns in (plan.tile, plan.block))
    down, across = (-(-size // part) for size, part in zip((height, width), block, strict=True))
    # An odd number of cache lines, or the rows would compete for the same cache sets.
    a_line, b_line = ((-(-dtype.itemsize * n // CACHE_LINE) | 1) * CACHE_LINE for n in block)
    own_bytes = plan.chunk * (a_line + b_line) + block[0] * b_line
    sizes = _Sizes(
        plan.threads,
        down * across,
        depth,
        plan.chunk,
        height,
        width,
        *block,
        across,
        a_line,
        b_line,
        own_bytes,
    )
    scratch = CACHE_LINE + plan.threads * (runtime.BOARD_LINE + own_bytes)
    results = (
        jax.ShapeDtypeStruct((scratch,), np.uint8),
        jax.ShapeDtypeStruct((height, width), dtype),
    )
    name = compiler.register("outer_sum", _generate(*tile, host.lanes_of(dtype), dtype), host)
    return jax.ffi.ffi_call(name, results)(np.array(sizes, np.int32), a, b)[1]


def _generate(tile_height: int, tile_width: int, size: int, dtype: np.dtype) -> str:
    w = Writer()
    block = _Block(Lanes(w, size), tile_height, tile_width, dtype)
    n = block.sizes
    for first in w.range(n.depth, n.chunk):
        count = w.minimum(n.chunk, w.linear((n.depth, 1), (first, -1)))
        for k in w.range(count):
            block.copy_in(w.linear((first, 1), (k, 1)), k)
        coming = w.slot("i64", w.linear((first, 1), (count, 1)))
        for i in w.range(block.height, tile_height):
            for j in w.range(block.width, tile_width):
                block.add_to_tile(i, j, count, coming.get())
                coming.set(w.linear((coming.get(), 1), (1, 1)))
    block.copy_out()
    return w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()


class _Block:
    """Writes the work on one block of the result.

    The thread's scratch holds a chunk of a by rows, then a chunk of b in panels as wide as a tile,
    and then the block's sums.
    """

    def __init__(self, lanes: Lanes, tile_height: int, tile_width: int, dtype: np.dtype) -> None:
        self.dtype, self.word = dtype, dtype.itemsize
        self.lanes = lanes
        self.tile_height, self.tile_width = tile_height, tile_width
        self.w = w = lanes.w
        self.sizes = n = runtime.read_sizes(w, _Sizes)
        down, across = (w(f"{opcode} i64 %block, {n.across}") for opcode in ("udiv", "urem"))
        self.top, self.left = w.linear((down, n.block_height)), w.linear((across, n.block_width))
        self.height = w.minimum(n.block_height, w.linear((n.height, 1), (self.top, -1)))
        self.width = w.minimum(n.block_width, w.linear((n.width, 1), (self.left, -1)))
        self.sources = [
            w.at(runtime.operand(w, i), (at, self.word))
            for i, at in ((1, self.top), (2, self.left))
        ]
        self.a = w.at(runtime.board(w), (n.threads, runtime.BOARD_LINE), ("%thread", n.own_bytes))
        self.b = w.at(self.a, (n.chunk, n.a_line))
        self.sums = w.at(self.b, (n.chunk, n.b_line))
        size = w.linear((n.block_height, n.b_line))
        w.call("ptr", "memset", ("ptr", self.sums), ("i32", 0), ("i64", size))

    def copy_in(self, row: Index, k: Index) -> None:
        """Copies one row of each operand to row `k` of the chunk."""
        w = self.w
        wide = Lanes(w, self.tile_width)
        a, b = self._in_operands(row)
        w.copy(w.at(self.a, (k, self.sizes.a_line)), a, self.height, self.word)
        rest = w(f"urem i64 {self.width}, {self.tile_width}")
        whole = w.linear((self.width, 1), (rest, -1))
        for j in w.range(whole, self.tile_width):
            wide.store(wide.load(w.at(b, (j, self.word)), self.dtype), self._in_panel(j, k))
        with w.only_if(w(f"icmp ne i64 {rest}, 0")):
            w.copy(self._in_panel(whole, k), w.at(b, (whole, self.word)), rest, self.word)

    def add_to_tile(self, i: Index, j: Index, count: Index, coming: Index) -> None:
        """Adds the products of the chunk's `count` rows to the tile of sums that starts at (i, j).

        Meanwhile it prefetches the operands' row `coming`, so that its later copy need not wait.
        """
        w, lanes, n = self.w, self.lanes, self.sizes
        rows = range(self.tile_height)
        lines = [w.at(self.sums, (i, n.b_line), (r, n.b_line), (j, self.word)) for r in rows]
        columns = range(0, self.tile_width, lanes.count)
        places = [[w.at(line, (at, self.word)) for at in columns] for line in lines]
        tile = [
            [w.slot(lanes.type(self.dtype), lanes.load(p, self.dtype).name) for p in row]
            for row in places
        ]
        starts = self._in_operands(coming)
        strides = [
            w(f"udiv i64 {w.linear((size, self.word))}, {count}")
            for size in (self.height, self.width)
        ]
        for k in w.range(count):
            for start, stride in zip(starts, strides, strict=True):
                w.prefetch(w.at(start, (k, stride)))
            factors = w.at(self.a, (k, n.a_line), (i, self.word))
            add_depth(
                lanes,
                self.dtype,
                tile,
                [w.at(factors, (r, self.word)) for r in rows],
                self._in_panel(j, k),
            )
        for slots, row in zip(tile, places, strict=True):
            for slot, place in zip(slots, row, strict=True):
                lanes.store(Vector(slot.get(), self.dtype), place)

    def copy_out(self) -> None:
        w, n = self.w, self.sizes
        for i in w.range(self.height):
            place = w.linear((self.top, n.width), (i, n.width), (self.left, 1))
            w.copy(
                w.at(runtime.result(w, 1), (place, self.word)),
                w.at(self.sums, (i, n.b_line)),
                self.width,
                self.word,
            )

    def _in_operands(self, row: Index) -> list[str]:
        """Returns the addresses in a and in b at which the block's part of a row starts."""
        pairs = zip(self.sources, (self.sizes.height, self.sizes.width), strict=True)
        return [
            self.w.at(source, (self.w.linear((row, size)), self.word)) for source, size in pairs
        ]

    def _in_panel(self, j: Index, k: Index) -> str:
        return self.w.at(
            self.b, (self.w.linear((j, self.sizes.chunk), (k, self.tile_width)), self.word)
        )
