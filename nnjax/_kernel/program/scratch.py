"""Placing the scratch buffers, so that a buffer's memory is reused once its last reader is done."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nnjax._kernel.program.memory import Buffer
from nnjax._kernel.program.stages import Branch, Region, Stage, buffers_of


class Scratch(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes
    size: int


def place(stages: Sequence[Stage], alignment: int) -> Scratch:
    """Gives each buffer, in the order of first use, the lowest gap that is large enough."""
    offsets: dict[Buffer, int] = {}
    in_use: list[tuple[int, int, int]] = []  # the start and end in bytes, and the last stage
    size = 0
    for buffer, (first, last) in sorted(_lifetimes(stages).items(), key=lambda item: item[1]):
        in_use = sorted(taken for taken in in_use if taken[2] >= first)
        length, offset = -(-buffer.bytes // alignment) * alignment, 0
        for start, end, _ in in_use:
            if start - offset >= length:
                break
            offset = max(offset, end)
        in_use.append((offset, offset + length, last))
        offsets[buffer], size = offset, max(size, offset + length)
    return Scratch(offsets, size)


def _lifetimes(stages: Sequence[Stage]) -> dict[Buffer, tuple[int, int]]:
    """For each scratch buffer, the numbers of the first and the last stage that need it."""
    spans: dict[Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    numbers = itertools.count()

    def touch(stage: Stage) -> int:
        number = next(numbers)
        for buffer in buffers_of(stage):
            if buffer.kind == "scratch":
                spans[buffer] = spans.get(buffer, (number,))[0], number
        return number

    def visit(stages: Sequence[Stage]) -> None:
        for stage in stages:
            start = touch(stage)
            if isinstance(stage, Region):
                for body in stage.bodies:
                    visit(body)
                end = touch(stage)
                if not isinstance(stage, Branch):
                    loops.append((start, end))

    visit(stages)
    # What is used both inside and outside a loop must last through all of its turns.
    for start, end in loops:
        for buffer, (first, last) in spans.items():
            if first < start < last or first < end < last:
                spans[buffer] = min(first, start), max(last, end)
    return spans
