"""Placing the scratch buffers, so that a buffer's memory is reused once its last reader is done."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from nnjax._kernel.program.memory import Buffer
from nnjax._kernel.program.stages import Branch, Region, Stage, buffers_of


class Scratch(NamedTuple):
    offsets: dict[Buffer, int]  # in bytes, or whatever unit the sizes have
    size: int


def place(stages: Sequence[Stage], alignment: int) -> Scratch:
    """Lays out the stages' scratch buffers in bytes, each at a multiple of `alignment`."""
    return packed(lifetimes(stages), lambda buffer: -(-buffer.bytes // alignment) * alignment)


def packed(spans: Mapping[Buffer, tuple[int, int]], size_of: Callable[[Buffer], int]) -> Scratch:
    """Gives each buffer, in the order of first use, the lowest gap that is large enough."""
    offsets: dict[Buffer, int] = {}
    in_use: list[tuple[int, int, int]] = []  # (start offset, end offset, last stage)
    size = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1]):
        in_use = sorted(taken for taken in in_use if taken[2] >= first)
        length, offset = size_of(buffer), 0
        for start, end, _ in in_use:
            if start - offset >= length:
                break
            offset = max(offset, end)
        in_use.append((offset, offset + length, last))
        offsets[buffer], size = offset, max(size, offset + length)
    return Scratch(offsets, size)


def lifetimes(stages: Sequence[Stage]) -> dict[Buffer, tuple[int, int]]:
    """Returns the numbers of the first and the last stage that need each scratch buffer."""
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
    # A buffer that is used both inside and outside a loop must live through the whole loop.
    for start, end in loops:
        for buffer, (first, last) in spans.items():
            if first < start < last or first < end < last:
                spans[buffer] = min(first, start), max(last, end)
    return spans
