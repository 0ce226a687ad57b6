"""The matrix product: a tile of sums in registers, and the loop over the depth that feeds it."""

import itertools
from collections.abc import Iterator

import numpy as np

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Slot
from nnjax._kernel.program.stages import Product

_UNROLL = 4  # depths in one turn of the inner loop


def write_product(
    block: Block, stage: Product, schedule: Schedule, first: Index, end: Index
) -> None:
    """Writes a range of panels. Each serves all the block's rows while it is in the cache."""
    w = block.w
    groups, count, _ = stage.target.shape
    for group in w.range(groups):
        for turn in w.range(end, start=first):
            # Odd steps walk the panels backwards, to meet first those that are still cached.
            odd, back = (
                w(f"trunc i64 {block.time} to i1"),
                w.linear((first, 1), (end, 1), (turn, -1), (-1, 1)),
            )
            panel = w(f"select i1 {odd}, i64 {back}, i64 {turn}")
            for vector in w.range(count):
                for rows in _tiles(block, schedule):
                    _write_tile(block, stage, schedule, rows, (group, vector), panel)


def _tiles(block: Block, schedule: Schedule) -> Iterator[list[Index]]:
    """Yields the rows of a tile of each height, within the loop or the test that selects it."""
    w, (tallest, *lower) = block.w, schedule.heights
    last = w.linear((block.count, 1), (-1, 1))

    def rows(top: Index, height: int) -> list[Index]:
        # Past the last row, the tile computes that row again.
        below = (w.minimum(w.linear((top, 1), (i, 1)), last) for i in range(1, height))
        return [*map(block.row, [top, *below])]

    for top in w.range(w.linear((block.count, 1), (max(lower, default=0), -1)), tallest):
        yield rows(top, tallest)
    for height, next_height in itertools.pairwise([*lower, 0]):
        left = w(f"urem i64 {block.count}, {tallest}")
        beyond = w.linear((left, 1), (next_height + 1, -1))
        with w.only_if(w(f"icmp ult i64 {beyond}, {height - next_height}")):
            yield rows(w.linear((block.count, 1), (left, -1)), height)


def _write_tile(
    block: Block,
    stage: Product,
    schedule: Schedule,
    rows: list[Index],
    outer: tuple[Index, Index],
    panel: Index,
) -> None:
    w, dtype, size = block.w, stage.target.dtype, schedule.machine.lanes
    lanes, weights_of = Lanes(w, size), block.layout.weights
    width = weights_of[stage.terms[0]].width
    columns, zeros = range(0, width, size), lanes.constant(0, dtype).name
    sets = schedule.sets(len(columns))
    sums: list[list[list[Slot]]] = [
        [[w.slot(lanes.type(dtype), zeros) for _ in columns] for _ in rows] for _ in range(sets)
    ]

    for term in stage.terms:
        vector, matrix = term.vector, weights_of[term].panels
        starts = [block.moved(block.start(vector, row), vector, outer) for row in rows]
        weights = block.moved(block.start(matrix, 0), matrix, (outer[0], panel))
        word = 4 * vector.strides[2]  # bytes from one depth's factor to the next
        for first, length in w.chunks(matrix.shape[2], _UNROLL):
            factors = [w.at(start, (first, word)) for start in starts]
            line = w.at(weights, (first, 4 * matrix.strides[2]))
            for k in range(length):
                pointers = [w.at(factor, (k, word)) for factor in factors]
                add_depth(
                    lanes,
                    vector.dtype,
                    sums[k % sets],
                    pointers,
                    w.at(line, (k, 4 * matrix.strides[2])),
                )

    place = *outer, w.linear((panel, width))
    addends = [stage.addend, *(weights_of[term].correction for term in stage.terms)]
    views = [stage.target, *filter(None, addends)]

    def finish(count: int) -> None:
        """Stores the first so many columns of the tile."""
        for i, row in enumerate(rows):
            starts = [block.moved(block.start(view, row), view, place) for view in views]
            for j, at in enumerate(range(0, count, size)):
                part = Lanes(w, min(size, count - at))
                target, *sources = (
                    (w.at(start, (at, 4 * view.strides[2])), view.strides[2])
                    for start, view in zip(starts, views, strict=True)
                )
                total, *others = (Vector(one_set[i][j].get(), dtype) for one_set in sums)
                for other in others:
                    total = lanes.apply("add", dtype, total, other)
                if part.count < size:
                    total = lanes.shuffle(total, range(part.count))
                for pointer, stride in sources:
                    total = part.apply("add", dtype, total, part.load(pointer, dtype, stride))
                part.store(total, *target)

    full, rest = divmod(stage.target.shape[2], width)
    if full and rest:
        for comparison, count in ("slt", width), ("eq", rest):
            with w.only_if(w(f"icmp {comparison} i64 {panel}, {full}")):
                finish(count)
    else:
        finish(rest or width)


def add_depth(
    lanes: Lanes, operand: np.dtype, tile: list[list[Slot]], factors: list[str], weights: str
) -> None:
    """Adds to each row of a tile its factor times the weights, which are all at these addresses."""
    dtype = np.dtype(np.float32 if operand == np.float32 else np.int32)
    loaded = [
        lanes.load(lanes.w.at(weights, (j, 4 * lanes.count)), dtype) for j in range(len(tile[0]))
    ]
    for pointer, slots in zip(factors, tile, strict=True):
        factor = lanes.load(pointer, dtype, stride=0)
        for slot, weight in zip(slots, loaded, strict=True):
            slot.set(multiply_add(lanes, operand, Vector(slot.get(), dtype), factor, weight).name)


def multiply_add(lanes: Lanes, operand: np.dtype, sums: Vector, a: Vector, b: Vector) -> Vector:
    """sums + a * b, where a lane of integers holds several depths."""
    w, count, words = lanes.w, lanes.count, lanes.type(sums.dtype)
    if operand == np.float32:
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
