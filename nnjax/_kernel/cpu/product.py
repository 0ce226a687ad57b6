"""A product with weights: the loops over its panels and over the tiles of a block's rows."""

import itertools
from collections.abc import Iterator

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.cpu.tile import Factors, Tile
from nnjax._kernel.llvm.ir import Index
from nnjax._kernel.program.stages import Product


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
    w, weights = block.w, block.layout.weights
    lanes = schedule.machine.lanes_of(stage.target.dtype)
    width, pointers, terms = weights[stage.terms[0]].width, [], []
    for term in stage.terms:
        vector, matrix = term.vector, weights[term].panels
        pointers.append(block.moved(block.start(matrix, 0), matrix, (outer[0], panel)))
        pointers += [block.moved(block.start(vector, row), vector, outer) for row in rows]
        terms.append(Factors(vector.dtype, matrix.shape[2], vector.strides[2], matrix.strides[2]))
    addends = [stage.addend, *(weights[term].correction for term in stage.terms)]
    ends, place = [stage.target, *filter(None, addends)], (*outer, w.linear((panel, width)))
    pointers += [block.moved(block.start(end, row), end, place) for row in rows for end in ends]
    tile = Tile(
        height=len(rows),
        width=width,
        columns=stage.target.shape[2],
        lanes=lanes,
        sets=schedule.sets(width // lanes),
        dtype=stage.target.dtype,
        terms=tuple(terms),
        strides=tuple(end.strides[2] for end in ends),
    )
    w.expand(tile, "void", [("i64", panel), *(("ptr", p) for p in pointers)], tile.write)
