"""Places a barrier wherever two threads of a block touch the same byte, and either writes it.

It walks the stages, and tracks which thread has read and written each byte of shared memory since
the last barrier. A loop's body is walked twice, to find the races between iterations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.layout import Layout
from nnjax._kernel.program.stages import Branch, Repeat, Stage, While

_NOBODY, _SEVERAL = -1, -2


class _Touches(NamedTuple):
    """For each byte of the scratch, the thread that has read it and the one that has written it.

    An entry is a thread's number, `_NOBODY` or `_SEVERAL`.
    """

    readers: np.ndarray
    writers: np.ndarray

    def joined(self, other: "_Touches") -> "_Touches":
        return _Touches(*map(_either, self, other))

    def races(self, later: "_Touches") -> bool:
        pairs = [(self.writers, side) for side in later] + [(self.readers, later.writers)]
        return any(
            ((a != _NOBODY) & (b != _NOBODY) & ((a != b) | (a == _SEVERAL))).any() for a, b in pairs
        )


def find_barriers(layout: Layout) -> set[Stage]:
    """Returns the stages that need a barrier before them.

    A region's barrier comes just before it reads its flag or index. The generator always puts one
    more after the program's `first` stages.
    """
    finder, schedule = _Finder(layout), layout.schedule
    finder.visit(schedule.first, finder.nothing)
    finder.visit([Repeat([schedule.step], count=2), *schedule.last], finder.nothing)
    return finder.barriers


class _Finder:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.barriers: set[Stage] = set()
        self.nothing = _Touches(*np.full((2, layout.scratch_bytes), _NOBODY, np.int16))

    def visit(self, stages: Sequence[Stage], since: _Touches) -> _Touches:
        """Finds the stages' barriers. Takes and returns the touches since the last barrier."""
        for stage in stages:
            match stage:
                case Repeat():
                    (body,) = stage.bodies
                    after = self.visit(body, self.visit(body, since))
                    since = after if stage.count else since
                case While():
                    test, body = stage.bodies
                    since = self._meet(stage, self.visit(test, since))
                    again = self._meet(stage, self.visit(test, self.visit(body, since)))
                    self.visit(body, again)
                    since = since.joined(again)
                case Branch():
                    before, since = self._meet(stage, since), self.nothing
                    for body in stage.bodies:
                        since = since.joined(self.visit(body, before))
                case _:
                    since = self._meet(stage, since)
        return since

    def _meet(self, stage: Stage, since: _Touches) -> _Touches:
        """Puts a barrier before a stage that races with `since`. Returns the touches after it."""
        touches = self._touches(stage)
        if stage in self.barriers or since.races(touches):
            self.barriers.add(stage)
            since = self.nothing
        if stage in self.layout.schedule.exchanged:
            # Every thread waits for an exchanged result to arrive, so later reads cannot race with
            # its writes. They count as reads from here on.
            touches = _Touches(_either(*touches), self.nothing.writers)
        return since.joined(touches)

    def _touches(self, stage: Stage) -> _Touches:
        found = _Touches(*(side.copy() for side in self.nothing))
        for access in self.layout.schedule.work(stage).accesses:
            buffer, side = access.view.buffer, found[access.writes]
            if buffer not in self.layout.scratch:
                continue
            places = self.layout.scratch[buffer] + access.elements() * buffer.dtype.itemsize
            threads = np.full(places.shape, _SEVERAL)
            if access.is_listed and access.tiling:
                threads = access.tiling.owners().ravel()
            for byte in (places + i for i in range(buffer.dtype.itemsize)):
                side[byte] = wanted = _either(side[byte], threads)
                side[byte[side[byte] != wanted]] = _SEVERAL
        return found


def _either(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Merges two arrays of threads. Where two different threads meet, it gives `_SEVERAL`."""
    return np.where(a == _NOBODY, b, np.where((b == _NOBODY) | (a == b), a, _SEVERAL))
