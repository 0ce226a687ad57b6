"""Cutting a row into parts that never mix, such as heads or channels, each for its own block.

A cut divides one axis of each stage, and with it the scratch buffers that the stage walks along
that axis. Every part has a whole copy of any other buffer, and repeats the stages that fill it.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.reshaping import taken_apart
from nnjax._kernel.program.memory import Buffer, Shape, Shift, View
from nnjax._kernel.program.stages import (
    Map,
    Operand,
    Operation,
    Product,
    Program,
    Reduce,
    Region,
    Stage,
    walk,
    with_views,
)

PART = Buffer("shared", np.dtype(np.int32), 1)  # in a view's shift, the number of the block's part

_MOST_SEEDS = 4  # arrays of the carry, from the largest down


class Parts(NamedTuple):
    program: Program  # of one part
    number: int
    # The results in which each part puts its own term of a sum, as `[number, size]`.
    summed: frozenset[Buffer] = frozenset()


class _Cut(NamedTuple):
    """Index i of the axis is in part `i // run % count`."""

    axis: int
    run: int


class _Mixes(Exception):
    pass


def ways_to_cut(program: Program) -> Iterator[Parts]:
    """The whole row, and each cut of an axis of the carry that nothing crosses."""
    yield Parts(program, 1)
    # Work that shares a map only because it has the same shape may need to be cut differently.
    forms = [(form, _users(form)) for form in (program, program.with_stages(taken_apart))]
    carry = [view for stage in program.first for view in stage.writes()]
    found: set[tuple[Buffer, int, int]] = set()
    for view in sorted(carry, key=lambda view: -view.buffer.size)[:_MOST_SEEDS]:
        for length, stride in zip(view.shape, view.strides, strict=True):
            for count, (form, users) in itertools.product(_counts(length), forms):
                if (view.buffer, count, run := stride * length // count) not in found:
                    cutter = _Cutter(users, count)
                    with contextlib.suppress(_Mixes):
                        cutter.follow(view.buffer, run)
                        yield cutter.apply(form)
                        found.update((buffer, count, run) for buffer, run in cutter.runs.items())


def _users(program: Program) -> dict[Buffer, list[tuple[Stage, View]]]:
    users: dict[Buffer, list[tuple[Stage, View]]] = defaultdict(list)
    for stage in walk(program.whole()):
        for view in [] if isinstance(stage, Region) else _walked(stage):
            users[view.buffer].append((stage, view))
    return users


def _counts(length: int) -> list[int]:
    """Its divisors, but none that is close to a larger one."""
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    found: list[int] = []
    for n in sorted({*small, *(length // n for n in small)} - {1}, reverse=True):
        if n <= 32 or not found or 3 * n <= 2 * found[-1]:
            found.append(n)
    return found


def _walked(stage: Stage) -> list[View]:
    """The views whose first axes are the stage's own."""
    if isinstance(stage, Product):
        return [view for view in stage.reads() + stage.writes() if view.buffer.kind != "shared"]
    assert isinstance(stage, Map | Reduce)
    return stage.loads() + stage.writes()


class _Cutter:
    def __init__(self, users: dict[Buffer, list[tuple[Stage, View]]], count: int) -> None:
        self.users, self.count = users, count
        self.cuts: dict[Stage, _Cut] = {}
        self.runs: dict[Buffer, int] = {}  # as in `_Cut`, for its elements, or 0 if it stays whole
        self.partial: set[Buffer] = set()  # each part holds a term of the value
        self.smaller: dict[Buffer, Buffer] = {}

    def follow(self, seed: Buffer, run: int) -> None:
        """Cuts each stage that touches a buffer that is cut, and each buffer along that stage."""
        self.runs[seed], waiting = run, [seed]
        while waiting:
            buffer = waiting.pop()
            for stage, view in self.users[buffer]:
                if stage in self.cuts:
                    continue
                cut = self.cuts[stage] = self._cut(stage, view, self.runs[buffer])
                for other in _walked(stage):
                    if other.buffer.kind == "scratch":
                        run = (
                            other.strides[cut.axis] * cut.run if cut.axis < len(other.shape) else 0
                        )
                        if run and other.buffer not in self.runs:
                            waiting.append(other.buffer)
                        if run < 0 or self.runs.setdefault(other.buffer, run) != run:
                            raise _Mixes

    def _cut(self, stage: Stage, view: View, run: int) -> _Cut:
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if stride > 0 and run % stride == 0 and length % (run // stride * self.count) == 0:
                is_outermost = length == run // stride * self.count
                if not isinstance(stage, Product) or (axis < 2 and is_outermost):
                    return _Cut(axis, run // stride)
        raise _Mixes

    def apply(self, program: Program) -> Parts:
        self._find_partial([*walk(program.whole())])
        for stage in program.excluded:  # these only write zeros, so any cut serves
            if isinstance(stage, Map) and self.partial.isdisjoint(v.buffer for v in stage.writes()):
                for axis, length in enumerate(stage.shape):
                    if length % self.count == 0:
                        self.cuts.setdefault(stage, _Cut(axis, length // self.count))
        for buffer, run in self.runs.items():
            if run:
                if buffer.size % (run * self.count):
                    raise _Mixes
                self.smaller[buffer] = dataclasses.replace(buffer, size=buffer.size // self.count)
        summed = {
            buffer: dataclasses.replace(buffer, size=buffer.size * self.count)
            for buffer in program.results
            if buffer in self.partial
        }
        self.smaller |= summed
        results = [summed.get(buffer, buffer) for buffer in program.results]
        part = program.with_stages(lambda stage: [self._stage(stage)])._replace(results=results)
        return Parts(part, self.count, frozenset(summed.values()))

    def _find_partial(self, stages: Sequence[Stage]) -> None:
        """A sum across the parts may be left to XLA, if only linear work stands before the ys."""
        for stage, cut in self.cuts.items():
            if isinstance(stage, Reduce) and cut.axis >= len(stage.target.shape):
                if stage.name != "add" or stage.target.dtype != np.float32:
                    raise _Mixes
                self.partial.add(stage.target.buffer)
        seen: set[Buffer] = set()
        while seen != self.partial:  # a loop may hand a term to an earlier stage
            seen = set(self.partial)
            for stage in stages:
                if isinstance(stage, Map) and stage not in self.cuts:
                    self._pass_on(stage)
                elif any(view.buffer in self.partial for view in stage.reads()) or (
                    isinstance(stage, Map) and any(v.buffer in self.partial for v in stage.writes())
                ):
                    raise _Mixes

    def _pass_on(self, stage: Map) -> None:
        terms: set[Operation] = set()

        def is_term(o: Operand) -> bool:
            if isinstance(o, View):
                return o.buffer in self.partial
            return isinstance(o, Operation) and o in terms

        def is_term_or_zero(o: Operand) -> bool:
            return is_term(o) or (isinstance(o, np.ndarray) and not o)

        for operation in stage.operations:
            flags, operands = [*map(is_term, operation.operands)], operation.operands
            if operation.table and operation.table.buffer in self.partial:
                raise _Mixes
            if any(flags):
                is_linear = {
                    **dict.fromkeys(("add", "add_any", "sub", "neg"), all(flags)),
                    "mul": sum(flags) == 1,
                    "div": flags == [True, False],
                    "select_n": all(map(is_term_or_zero, operands[1:])),
                }
                if not is_linear.get(operation.name):
                    raise _Mixes
                terms.add(operation)
        for target, value in stage.stores:
            if is_term(value):
                self.partial.add(target.buffer)
            elif target.buffer in self.partial and not is_term_or_zero(value):
                raise _Mixes

    def _stage(self, stage: Stage) -> Stage:
        assert not isinstance(stage, Region)
        cut = self.cuts.get(stage)
        if isinstance(stage, Product):
            return with_views(stage, lambda view: self._view(view, cut))
        if any(o.table and self.runs.get(o.table.buffer) for o in stage.operations):
            raise _Mixes
        shape = stage.shape
        if cut:
            shape = tuple(length for length, _ in self._axes(shape, shape, cut))
        return with_views(stage, lambda view: self._view(view, cut), shape)

    def _axes(self, shape: Shape, strides: Shape, cut: _Cut) -> list[tuple[int, int]]:
        """The lengths and strides within one part."""
        axes, period = [*zip(shape, strides, strict=True)], cut.run * self.count
        length, stride = axes[cut.axis]
        outer = [(length // period, stride * period)] if length > period else []
        return [*axes[: cut.axis], *outer, (cut.run, stride), *axes[cut.axis + 1 :]]

    def _view(self, view: View, cut: _Cut | None) -> View:
        buffer, shift = view.buffer, 0
        if cut and cut.axis < len(view.shape):
            shift = view.strides[cut.axis] * cut.run
            view = view.with_axes(self._axes(view.shape, view.strides, cut))
        if run := self.runs.get(buffer):
            if own := view.in_rows(self.smaller[buffer], run * self.count, run):
                return own
            raise _Mixes
        if buffer in self.smaller:  # a result that is summed
            view, shift = dataclasses.replace(view, buffer=self.smaller[buffer]), buffer.size
        return (
            dataclasses.replace(view, shifts=(*view.shifts, Shift(PART, shift))) if shift else view
        )
