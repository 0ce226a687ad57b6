"""Writes a `Reduce` for one row.

A tile of totals stays in registers, and its totals share the values that are loaded for them. That
makes a product of a row's own matrices nearly as fast as a product with weights. The vectors run
either along a kept axis, with a total in each lane, or along a reduced axis, in which case each
total's lanes are combined at the end.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.cpu.panels import exchanged
from nnjax._kernel.cpu.walks import (
    NO_AXIS,
    WORTH_UNROLLING,
    Axis,
    Places,
    Reader,
    axes_of,
    moved,
    walk,
    without,
)
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Slot, Writer
from nnjax._kernel.program.stages import Operation, Reduce, instructions

_MOST_IN_A_TURN = 32  # instructions in one iteration, which bounds the size of the tile
_TO_FINISH = 4  # instructions for each total, if its lanes must be combined in the end


class _Tiling(NamedTuple):
    """A tile has `height` by `width` results, which lie along the kept axes `down` and `across`."""

    down: Axis
    height: int
    across: Axis
    width: int
    along: Axis  # the vectorized axis: either `across`, or a reduced axis
    lanes: int


def write_reduce(block: Block, stage: Reduce, row: Index) -> None:
    if 0 in stage.target.shape:
        return
    w, target = block.w, stage.target
    loads = stage.loads()
    rank = len(target.shape)
    kept = axes_of(target.shape, [*loads, target])
    reduced = axes_of(stage.shape[rank:], loads, rank)
    tiling = _tiling(stage, kept, reduced, block.layout.schedule.machine)
    down, across = tiling.down, tiling.across
    starts = {view: block.start(view, row) for view in (*loads, target)}
    for places in walk(w, starts, without(kept, down, across)):
        for top, height in w.chunks(down.size, tiling.height):
            for left, width in w.chunks(across.size, tiling.width):
                here = moved(w, places, (down, top), (across, left))
                tile = _Tile(block, row, stage, tiling._replace(height=height, width=width))
                for i, results in enumerate(tile.reduced(here, reduced)):
                    (place,) = moved(w, {target: here[target]}, (down, i)).values()
                    Lanes(w, width).store(results, place, across.strides.get(target, 1))


def _tiling(
    stage: Reduce, kept: Sequence[Axis], reduced: Sequence[Axis], machine: Machine
) -> _Tiling:
    """Chooses the axis to vectorize, by its cost for each term, and then the shape of the tile."""
    lanes = machine.lanes_of(stage.target.dtype)
    work = instructions(stage.operations) + 1
    depth = math.prod(axis.size for axis in reduced)
    is_large = math.prod(stage.shape) >= WORTH_UNROLLING
    totals = max(1, min(machine.registers // 2, _MOST_IN_A_TURN // work)) if is_large else 1
    totals = 1 << totals.bit_length() - 1

    def cost(axis: Axis) -> float:
        if any(axis is other for other in reduced):
            return axis.cost(lanes, work) + _TO_FINISH / depth
        loads = {view: s for view, s in axis.strides.items() if view is not stage.target}
        stores = Axis(axis.size, {stage.target: axis.strides[stage.target]})
        return Axis(axis.size, loads).cost(lanes, work) + stores.cost(lanes, 0) / depth

    along = min([*reversed(kept), *reversed(reduced)], key=cost) if depth else [NO_AXIS, *kept][-1]
    is_kept = not any(along is axis for axis in reduced)
    across = along if is_kept else [NO_AXIS, *kept][-1]

    def shares(axis: Axis) -> bool:
        """Whether results along `axis` use the same vector of some view, which one load serves."""
        return any(
            s == 0 != along.strides[view]
            for view, s in axis.strides.items()
            if view in along.strides
        )

    down = max([NO_AXIS, *without(kept, across)][::-1], key=shares)
    if is_kept:
        height = min(down.size, totals, 4) if shares(down) else 1
        vectors = min(-(-along.size // lanes), totals // height, 4) if along.is_dense else 1
        height = max(height, min(down.size, min(totals, 4) // vectors))
        return _Tiling(down, height, across, lanes * vectors, along, lanes * vectors)
    height = min(down.size, 2) if shares(down) and totals >= 4 else 1
    lanes = min(lanes, 1 << (along.size - 1).bit_length())
    width = min(across.size, totals // height, lanes, 8)
    # Each addition waits for the one before it. So a long sum with few totals uses vectors of
    # several registers, whose additions overlap.
    while 2 * height * width <= min(totals, 4) and along.size >= 4 * lanes:
        lanes, totals = 2 * lanes, min(totals, 4) // 2
    return _Tiling(down, height, across, width, along, lanes)


class _Tile:
    def __init__(self, block: Block, row: Index, stage: Reduce, tiling: _Tiling) -> None:
        self.block, self.row, self.stage, self.tiling = block, row, stage, tiling
        self.w, self.dtype = block.w, stage.target.dtype

    def reduced(self, places: Places, axes: Sequence[Axis]) -> Iterator[Vector]:
        """Writes the loops over the reduced `axes`, and yields each tile row's results."""
        w = self.w
        down, height, across, width, along, size = self.tiling
        if along is across:
            lanes, totals = Lanes(w, width), self._totals(height, width)
            for here in walk(w, places, axes):
                reader = Reader(self.block, self.row, here, along, width)
                for i, total in enumerate(totals):
                    self._add(total, lanes, reader, (down, i))
            yield from (Vector(total.get(), self.dtype) for total in totals)
            return
        lanes, totals = Lanes(w, size), self._totals(height * width, size)
        cells = list(itertools.product(range(height), range(width)))
        for here in walk(w, places, without(axes, along)):
            for first, count in w.chunks(along.size, size):
                reader = Reader(self.block, self.row, moved(w, here, (along, first)), along, count)
                for (i, j), total in zip(cells, totals, strict=True):
                    self._add(total, lanes, reader, (down, i), (across, j))
        for i in range(0, len(totals), width):
            parts = [Vector(total.get(), self.dtype) for total in totals[i : i + width]]
            yield _combined(w, self.stage.name, parts, size)

    def _totals(self, number: int, size: int) -> list[Slot]:
        lanes = Lanes(self.w, size)
        identity = lanes.constant(self.stage.identity, self.dtype)
        return [self.w.slot(lanes.type(self.dtype), identity.name) for _ in range(number)]

    def _add(self, total: Slot, lanes: Lanes, reader: Reader, *steps: tuple[Axis, int]) -> None:
        """Accumulates one vector of terms in `total`, which may have more lanes than the vector."""
        stage, dtype, term = self.stage, self.dtype, self.stage.term
        count = reader.lanes.count
        before = Vector(total.get(), dtype)
        is_product = isinstance(term, Operation) and term.name == "mul" and stage.name == "add"
        if is_product and dtype.kind == "f" and dtype.itemsize >= 4 and count == lanes.count:
            assert isinstance(term, Operation)
            read = reader.computed([o for o in stage.operations if o is not term], *steps)
            total.set(lanes.apply("multiply_add", dtype, *map(read, term.operands), before).name)
            return
        terms = reader.computed(stage.operations, *steps)(term)
        if count < lanes.count:
            order = [min(i, count) for i in range(lanes.count)]
            terms = reader.lanes.shuffle(terms, order, reader.lanes.constant(stage.identity, dtype))
        total.set(lanes.apply(stage.name, dtype, before, terms).name)


def _combined(w: Writer, name: str, parts: Sequence[Vector], size: int) -> Vector:
    """Reduces each of the `parts` across its lanes. Lane i of the result is part i's total."""
    lanes = Lanes(w, size)
    count, dtype = len(parts), parts[0].dtype
    bit = 1
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [lanes.apply(name, dtype, *exchanged(lanes, a, b, bit)) for a, b in pairs]
        bit *= 2
    (total,) = parts
    while lanes.count > bit:
        half = Lanes(w, lanes.count // 2)
        halves = (lanes.shuffle(total, range(i, i + half.count)) for i in (0, half.count))
        total, lanes = half.apply(name, dtype, *halves), half
    return lanes.shuffle(total, range(count))
