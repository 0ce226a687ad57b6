"""Writes a product's inner loop, which runs over the depth with a tile of sums in registers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Slot, Writer

_UNROLL = 4  # elements of the depth in one iteration of the inner loop


class Factors(NamedTuple):
    """How one term of a product is read. Depth and strides count words of the sums' size."""

    dtype: np.dtype  # of the vectors
    depth: int
    vector_stride: int
    weights_stride: int


class Tile(NamedTuple):
    """Everything that a tile's code depends on, so that products of equal shapes can share it."""

    height: int  # rows
    width: int  # columns in a panel
    columns: int  # in the whole product
    lanes: int  # sums in a register
    sets: int  # of sums, between which the depth is split
    dtype: np.dtype
    terms: tuple[Factors, ...]
    strides: tuple[int, ...]  # along the columns: the target's, and then each addend's

    def write(self, w: Writer, panel: str, *pointers: str) -> None:
        """Writes the tile's code for the panel with the number `panel`.

        `pointers` has, for each term, its weights and then its vector for each row. After those it
        has, for each row, the panel's first column in the target and in each addend.
        """
        lanes = Lanes(w, self.lanes)
        given = iter(pointers)
        word = self.dtype.itemsize
        kind, zeros = lanes.type(self.dtype), lanes.constant(0, self.dtype).name
        vectors, rows = range(self.width // self.lanes), range(self.height)
        sums = [[[w.slot(kind, zeros) for _ in vectors] for _ in rows] for _ in range(self.sets)]
        for dtype, depth, vector_stride, weights_stride in self.terms:
            weights, starts = next(given), [next(given) for _ in rows]
            for first, length in w.chunks(depth, _UNROLL):
                factors = [w.at(start, (first, word * vector_stride)) for start in starts]
                line = w.at(weights, (first, word * weights_stride))
                for k in range(length):
                    now = [w.at(factor, (k, word * vector_stride)) for factor in factors]
                    add_depth(
                        lanes,
                        dtype,
                        sums[k % self.sets],
                        now,
                        w.at(line, (k, word * weights_stride)),
                    )

        ends = [[next(given) for _ in self.strides] for _ in rows]
        full, rest = divmod(self.columns, self.width)
        if not (full and rest):
            self._store(lanes, sums, ends, rest or self.width)
            return
        for comparison, count in ("slt", self.width), ("eq", rest):
            with w.only_if(w(f"icmp {comparison} i64 {panel}, {full}")):
                self._store(lanes, sums, ends, count)

    def _store(
        self, lanes: Lanes, sums: list[list[list[Slot]]], ends: Sequence[list[str]], count: int
    ) -> None:
        """Adds up the sets of sums and the addends, and stores the first `count` columns."""
        w, dtype = lanes.w, self.dtype
        for i, starts in enumerate(ends):
            for j, at in enumerate(range(0, count, self.lanes)):
                part = Lanes(w, min(self.lanes, count - at))
                target, *sources = (
                    (w.at(start, (at, dtype.itemsize * stride)), stride)
                    for start, stride in zip(starts, self.strides, strict=True)
                )
                total, *others = (Vector(one_set[i][j].get(), dtype) for one_set in sums)
                for other in others:
                    total = lanes.apply("add", dtype, total, other)
                if part.count < self.lanes:
                    total = lanes.shuffle(total, range(part.count))
                for pointer, stride in sources:
                    total = part.apply("add", dtype, total, part.load(pointer, dtype, stride))
                part.store(total, *target)


def add_depth(
    lanes: Lanes, operand: np.dtype, tile: list[list[Slot]], factors: list[str], weights: str
) -> None:
    """Writes one element of the depth: `tile[i] += factors[i] * weights`, for each row i.

    `factors` holds the address of a word for each row, and `weights` that of a row of the panel.
    """
    dtype = operand if operand.kind == "f" else np.dtype(np.int32)
    size = dtype.itemsize * lanes.count
    loaded = [lanes.load(lanes.w.at(weights, (j, size)), dtype) for j in range(len(tile[0]))]
    for pointer, slots in zip(factors, tile, strict=True):
        factor = lanes.load(pointer, dtype, stride=0)
        for slot, weight in zip(slots, loaded, strict=True):
            slot.set(multiply_add(lanes, operand, Vector(slot.get(), dtype), factor, weight).name)


def multiply_add(lanes: Lanes, operand: np.dtype, sums: Vector, a: Vector, b: Vector) -> Vector:
    """Returns `sums + a * b`.

    With integers, each 32-bit lane of a and b holds four bytes or two int16, and all their products
    are added to that lane's sum. For bytes, a is unsigned and b is signed.
    """
    w, count = lanes.w, lanes.count
    words = lanes.type(sums.dtype)
    if operand.kind == "f":
        return lanes.apply("multiply_add", sums.dtype, a, b, sums)
    if operand == np.uint8:
        arguments = ((words, v.name) for v in (sums, a, b))
        return Vector(
            w.call(words, f"llvm.x86.avx512.vpdpbusd.{32 * count}", *arguments), sums.dtype
        )
    # LLVM knows this form as one instruction, pmaddwd on x86.
    twice = Lanes(w, 2 * count)
    pairs = (
        Vector(w(f"bitcast {lanes.typed(v)} to {twice.type(operand)}"), operand) for v in (a, b)
    )
    wide = (twice.apply("convert_element_type", sums.dtype, v) for v in pairs)
    products = twice.apply("mul", sums.dtype, *wide)
    halves = (twice.shuffle(products, range(i, 2 * count, 2)) for i in (0, 1))
    return lanes.apply("add", sums.dtype, sums, lanes.apply("add", sums.dtype, *halves))
