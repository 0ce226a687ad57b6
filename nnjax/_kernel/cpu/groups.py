"""Decides whether to vectorize across a group of rows, and not along each row's own values.

A row of only a few numbers leaves most of a vector's lanes empty. In a group, each lane holds
another row. The choice compares estimates of the instructions that the two forms take.
"""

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

_MOST_VECTORS = 32  # vectors of rows in a group: enough for long runs through memory
_A_STAGE = 6  # a stage's overhead, in instructions: finding addresses and counting rows
_A_LIST = 12  # instructions to select a row for a branch, a while loop's iteration or a step
# The iterations that a while loop is assumed to take. A group takes as many as its slowest row,
# which is assumed to be twice this.
_TURNS = 8


class Group(NamedTuple):
    program: Program  # for the whole group; it reads the mask as an ordinary input
    size: int  # rows


def choose(
    program: Program, mask: View | None, rows: int, row_stride: int, machine: Machine
) -> Group | None:
    """Returns the program for a group of rows, or None if that would not be clearly faster.

    `row_stride` is the distance between consecutive rows in a "step" buffer, in rows.
    """
    if rows < 2 or not (together := in_lockstep(program, mask)):
        return None
    lanes = machine.lanes
    row_bytes = scratch.place(together.whole(), 1).size
    if row_bytes * min(rows, lanes) > machine.first_cache:
        return None
    # Rows that lie far apart are separate streams through memory, and the hardware can follow only
    # a few. Such rows get a group of one vector.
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
    """Estimates the instructions of one run of the stages. A while loop iterates `turns` times."""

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
