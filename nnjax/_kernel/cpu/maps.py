"""Writes a `Map` for one row, as loops that are vectorized along the cheapest axis."""

import math

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.walks import NO_AXIS, WORTH_UNROLLING, Reader, axes_of, moved, walk, without
from nnjax._kernel.llvm.ir import Index
from nnjax._kernel.program.stages import Map, instructions

# A dense map is unrolled. An iteration takes four vectors if that needs at most `_SHORT_TURN`
# instructions, so that the loop's overhead stays small. Otherwise it takes two, if each needs at
# most `_MOST_PAIRED`, so that one's instructions run while the other's wait.
_SHORT_TURN, _MOST_PAIRED = 24, 100
_HASHES = 4  # vectors of Threefry at once, since each of its rounds waits for the one before


def write_map(block: Block, stage: Map, row: Index) -> None:
    w = block.w
    views = list(dict.fromkeys(stage.loads() + stage.writes()))
    axes = axes_of(stage.shape, views)
    size = block.layout.schedule.machine.lanes
    work = instructions(stage.operations)
    along = min(reversed(axes), key=lambda axis: axis.cost(size, work), default=NO_AXIS)
    if any(operation.name == "threefry" for operation in stage.operations):
        size *= _HASHES
    elif along.is_dense and math.prod(stage.shape) >= WORTH_UNROLLING:
        size *= 4 if 4 * (work + len(views)) <= _SHORT_TURN else 2 if work <= _MOST_PAIRED else 1
    for places in walk(w, {view: block.start(view, row) for view in views}, without(axes, along)):
        for first, count in w.chunks(along.size, size):
            here = moved(w, places, (along, first))
            reader = Reader(block, row, here, along, count)
            read = reader.computed(stage.operations)
            for target, value in [(target, read(operand)) for target, operand in stage.stores]:
                reader.lanes.store(value, here[target], along.strides.get(target, 1))
