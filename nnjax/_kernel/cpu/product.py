"""Writes a `Product`: the loops over its panels of weights, and over tiles of a block's rows."""

import itertools
from collections.abc import Iterator

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.schedule import Schedule, Tiles
from nnjax._kernel.cpu.tile import Factors, Tile
from nnjax._kernel.llvm.ir import Index
from nnjax._kernel.program.stages import Product


def write_product(
    block: Block, stage: Product, schedule: Schedule, first: Index, end: Index
) -> None:
    """Writes the part of a product that takes the panels from `first` up to `end`.

    Each panel serves all the block's active rows while it is in the cache.
    """
    w = block.w
    tiles = schedule.tiles(stage)
    groups, count, _ = stage.target.shape
    for layer, group in ((a, b) for a in _layers(block, stage) for b in w.range(groups)):
        matrix = w.linear((layer, groups), (group, 1))
        for turn in w.range(end, start=first):
            # Odd steps walk the panels backwards, to meet first those that are still cached.
            odd = w(f"trunc i64 {block.time} to i1")
            back = w.linear((first, 1), (end, 1), (turn, -1), (-1, 1))
            panel = w(f"select i1 {odd}, i64 {back}, i64 {turn}")
            for vectors in _tiles(block, tiles.heights, count):
                _write_tile(block, stage, tiles, vectors, group, matrix, panel)


def _layers(block: Block, stage: Product) -> Iterator[Index]:
    """Loops over the layers of a stack of matrices, with only the rows that pick each active.

    Usually all rows pick the same layer. A product that has no stack has the one layer 0.
    """
    if (index := stage.layer) is None:
        yield 0
        return
    w = block.w

    def picked(row: Index) -> str:
        return w(f"zext i32 {w(f'load i32, ptr {block.start(index, row)}')} to i64")

    first, end = w.slot("i64", 2**31), w.slot("i64", 0)
    for row in block.each_row():
        first.set(w.minimum(first.get(), layer := picked(row)))
        end.set(
            w.call(
                "i64", "llvm.smax.i64", ("i64", end.get()), ("i64", w.linear((layer, 1), (1, 1)))
            )
        )
    for number in w.range(end.get(), start=first.get()):
        with block.narrowed(lambda row, number=number: w(f"icmp eq i64 {picked(row)}, {number}")):  # type: ignore[misc]
            yield number


def _tiles(block: Block, heights: list[int], count: int) -> Iterator[list[tuple[Index, Index]]]:
    """Yields the vectors of a tile of each height, within the loop or the test that selects it.

    A loop covers most vectors with the tallest tile, and a lower tile may take those left over.
    Each row has `count` vectors. A vector is given as its row and its number within that row.
    """
    w = block.w
    tallest, *lower = heights
    total = w.linear((block.count, count))
    last = w.linear((total, 1), (-1, 1))

    def vector(i: Index) -> tuple[Index, Index]:
        if count == 1:
            return block.row(i), 0
        return block.row(w(f"udiv i64 {i}, {count}")), w(f"urem i64 {i}, {count}")

    def vectors(top: Index, height: int) -> list[tuple[Index, Index]]:
        # Past the last vector, the tile computes that one again.
        below = (w.minimum(w.linear((top, 1), (i, 1)), last) for i in range(1, height))
        return [*map(vector, [top, *below])]

    for top in w.range(w.linear((total, 1), (max(lower, default=0), -1)), tallest):
        yield vectors(top, tallest)
    for height, next_height in itertools.pairwise([*lower, 0]):
        left = w(f"urem i64 {total}, {tallest}")
        beyond = w.linear((left, 1), (next_height + 1, -1))
        with w.only_if(w(f"icmp ult i64 {beyond}, {height - next_height}")):
            yield vectors(w.linear((total, 1), (left, -1)), height)


def _write_tile(
    block: Block,
    stage: Product,
    tiles: Tiles,
    vectors: list[tuple[Index, Index]],
    group: Index,
    matrix_number: Index,
    panel: Index,
) -> None:
    """Writes one tile: the sums for these vectors and one panel.

    `group` indexes the stage's groups, and `matrix_number` the matrices of all layers and groups.
    """
    w, weights = block.w, block.layout.weights
    lanes = block.layout.schedule.machine.lanes_of(stage.target.dtype)
    width = weights[stage.terms[0]].width
    pointers, terms = [], []
    for term in stage.terms:
        vector, matrix = term.vector, weights[term].panels
        pointers.append(block.moved(block.start(matrix, 0), matrix, (matrix_number, panel)))
        pointers += [
            block.moved(block.start(vector, row), vector, (group, i)) for row, i in vectors
        ]
        terms.append(Factors(vector.dtype, matrix.shape[2], vector.strides[2], matrix.strides[2]))
    addends = [stage.addend, *(weights[term].correction for term in stage.terms)]
    ends = [stage.target, *filter(None, addends)]
    column = w.linear((panel, width))
    pointers += [
        block.moved(block.start(end, row), end, (group, i, column))
        for row, i in vectors
        for end in ends
    ]
    tile = Tile(
        height=len(vectors),
        width=width,
        columns=stage.target.shape[2],
        lanes=lanes,
        sets=tiles.sets,
        dtype=stage.target.dtype,
        terms=tuple(terms),
        strides=tuple(end.strides[2] for end in ends),
    )
    w.expand(tile, "void", [("i64", panel), *(("ptr", p) for p in pointers)], tile.write)
