"""Cuts a row into independent parts, such as heads or channels, so that each gets its own block.

A cut starts from one axis of an array of the carry, which is its *seed*. It spreads to each stage
that touches a cut buffer, and from there to the scratch buffers that the stage walks along the same
axis. It fails if one part would need another's values. Every part has a whole copy of any other
buffer, and repeats the stages that fill it.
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

_MOST_SEEDS = 4  # only this many of the carry's largest arrays are tried as seeds


class Parts(NamedTuple):
    program: Program  # of one part
    number: int
    # The results for which each part stores its own partial sum, as `[number, size]`. XLA adds
    # them.
    summed: frozenset[Buffer] = frozenset()


class _Cut(NamedTuple):
    """How a stage's `axis` is cut into `count` parts: index i is in part `i // run % count`."""

    axis: int
    run: int


class _Mixes(Exception):
    """The cut is impossible: parts would need each other's values, or no view can express it."""


def ways_to_cut(program: Program) -> Iterator[Parts]:
    """Yields the whole row as one part, and then each possible cut along an axis of the carry."""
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
    """Returns the numbers of parts to try for an axis: the divisors of its length, except for 1.

    Above 32, a divisor is skipped if it is over two thirds of the last one that was taken.
    """
    small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    found: list[int] = []
    for n in sorted({*small, *(length // n for n in small)} - {1}, reverse=True):
        if n <= 32 or not found or 3 * n <= 2 * found[-1]:
            found.append(n)
    return found


def _walked(stage: Stage) -> list[View]:
    """Returns the views whose leading axes are the stage's own, and so are cut along with it."""
    if isinstance(stage, Product):
        return [view for view in stage.reads() + stage.writes() if view.buffer.kind != "shared"]
    assert isinstance(stage, Map | Reduce)
    return stage.loads() + stage.writes()


class _Cutter:
    """Tries one cut into `count` parts. Its methods raise `_Mixes` if the cut is impossible."""

    def __init__(self, users: dict[Buffer, list[tuple[Stage, View]]], count: int) -> None:
        self.users, self.count = users, count
        self.cuts: dict[Stage, _Cut] = {}
        # Each buffer's `_Cut.run`, along its flat elements, or 0 if the buffer stays whole.
        self.runs: dict[Buffer, int] = {}
        self.partial: set[Buffer] = set()  # buffers in which each part holds a partial sum
        self.smaller: dict[Buffer, Buffer] = {}

    def follow(self, seed: Buffer, run: int) -> None:
        """Spreads the cut from `seed` to every stage and scratch buffer that it reaches."""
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
        """Returns the cut of a stage that matches the cut of `view`'s buffer into runs of `run`."""
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if stride > 0 and run % stride == 0 and length % (run // stride * self.count) == 0:
                is_outermost = length == run // stride * self.count
                if not isinstance(stage, Product) or (axis < 2 and is_outermost):
                    return _Cut(axis, run // stride)
        raise _Mixes

    def apply(self, program: Program) -> Parts:
        """Returns the program of one part, once `follow` has found what is cut."""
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
        """Finds the buffers that hold partial sums, because a reduction runs across the parts.

        XLA can add up the parts after the loop, provided that all the work between the reduction
        and the results is linear.
        """
        for stage, cut in self.cuts.items():
            if isinstance(stage, Reduce) and cut.axis >= len(stage.target.shape):
                if stage.name != "add" or stage.target.dtype != np.float32:
                    raise _Mixes
                self.partial.add(stage.target.buffer)
        seen: set[Buffer] = set()
        while seen != self.partial:  # a loop may hand a partial sum to an earlier stage
            seen = set(self.partial)
            for stage in stages:
                if isinstance(stage, Map) and stage not in self.cuts:
                    self._pass_on(stage)
                elif any(view.buffer in self.partial for view in stage.reads()) or (
                    isinstance(stage, Map) and any(v.buffer in self.partial for v in stage.writes())
                ):
                    raise _Mixes

    def _pass_on(self, stage: Map) -> None:
        """Follows partial sums through a map, in which every operation on them must be linear."""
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
        """Returns the length and the stride of each axis, within one part."""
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
