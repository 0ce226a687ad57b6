"""Whether the lanes should run across a group of rows, and not along each row's own values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnjax._kernel.cpu.machine import Machine, cores
from nnjax._kernel.cpu.walks import NO_AXIS, axes_of
from nnjax._kernel.program import scratch
from nnjax._kernel.program.across import for_group, in_lockstep
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import (
    Branch,
    Map,
    Product,
    Program,
    Reduce,
    Repeat,
    Stage,
    While,
    instructions,
)

_MOST_VECTORS = 32  # in a group, which is enough for long runs through memory
_A_STAGE = 6  # instructions to find a row's addresses, and to count the rows
_A_LIST = 12  # instructions to pick a row for a branch, a turn of a while loop or a step
_TURNS = 8  # of a while loop. A group takes as many as its slowest row, perhaps twice as many.


class Group(NamedTuple):
    program: Program  # which has no mask of its own, but reads it as an input
    size: int  # rows


def choose(
    program: Program, mask: View | None, rows: int, row_stride: int, machine: Machine
) -> Group | None:
    """None if a group would not be clearly faster. `row_stride` is as for `for_group`."""
    if rows < 2 or not (together := in_lockstep(program, mask)):
        return None
    lanes, row_bytes = machine.lanes, scratch.place(together.whole(), 1).size
    if row_bytes * min(rows, lanes) > machine.first_cache:
        return None
    # Rows that lie far apart are each a stream of their own, and a cache can follow only a few.
    most = min(_MOST_VECTORS, machine.first_cache // 2 // max(1, lanes * row_bytes))
    vectors = max(1, min(most if row_stride == 1 else 1, rows // (lanes * cores())))
    count = -(-rows // (lanes * vectors))
    size = min(rows, lanes * -(-rows // (lanes * count)))
    group = Group(for_group(together, size, row_stride), size)
    alone = _instructions(program.step, machine, _TURNS) + _A_LIST * bool(mask)
    if 1.25 * count * _instructions(group.program.step, machine, 2 * _TURNS) < rows * alone:
        return group
    return None


def _instructions(stages: Sequence[Stage], machine: Machine, turns: int) -> float:
    def of(stage: Stage) -> float:
        if isinstance(stage, Map | Reduce):
            work = instructions(stage.operations) + isinstance(stage, Reduce)
            views = stage.loads() + (stage.writes() if isinstance(stage, Map) else [])
            axes = [axis for axis in axes_of(stage.shape, views) if axis.size] or [NO_AXIS]
            least = min(axis.cost(machine.lanes, work + 1) for axis in axes)
            return _A_STAGE + least * math.prod(stage.shape)
        if isinstance(stage, Product):
            groups, count, columns = stage.target.shape
            depth = sum(term.vector.shape[2] for term in stage.terms)
            return groups * count * (2 * _A_STAGE + 2 * depth * -(-columns // machine.lanes))
        bodies = [_instructions(body, machine, turns) for body in stage.bodies]
        match stage:
            case Repeat():
                return stage.count * sum(bodies)
            case While():
                return turns * (_A_LIST + sum(bodies))
        assert isinstance(stage, Branch)
        return sum(bodies) / len(bodies) + _A_LIST * len(bodies)

    return sum(map(of, stages))
