"""The report that `explain` returns, and how it prints."""

import dataclasses
import linecache
from typing import Literal

from nnjax._loop.outcomes import Reason

Place = Literal["cpu kernel", "gpu kernel", "scan", "refused"]

_PLACES = {
    "cpu kernel": "Runs on the CPU's kernel.",
    "gpu kernel": "Runs on the GPU's kernel.",
    "scan": "Runs as a lax.scan. The kernel is not used, because:",
    "refused": 'Raises NotImplementedError under "kernel". The kernel cannot run, because:',
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainedLoop:
    """One loop over time: where it runs, and why."""

    line: str | None  # the user's `file:line` that started it
    role: str  # "forward", "tangent" or "backward", or for example "tangent of backward"
    steps: int
    rows: int
    runs_on: Place
    reasons: tuple[Reason, ...]  # why it is not on the kernel
    notes: tuple[str, ...]

    @property
    def on_kernel(self) -> bool:
        return self.runs_on in ("cpu kernel", "gpu kernel")

    def __str__(self) -> str:
        size = f"{_counted(self.steps, 'step')} of {_counted(self.rows, 'row')}"
        lines = [f"{self.role.capitalize()} loop{f' at {self.line}' if self.line else ''}: {size}"]
        lines.append(_PLACES[self.runs_on])
        for reason in self.reasons:
            lines.append(f"- {reason}")
            file, _, number = (reason.line or ":0").rpartition(":")
            if code := linecache.getline(file, int(number)).strip():
                lines.append(f"    {code}")
        return "\n   ".join([*lines, *self.notes])


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The loops of a function, in the order in which they run."""

    loops: tuple[ExplainedLoop, ...]

    @property
    def on_kernel(self) -> bool:
        """Whether there are loops, and all of them run on a kernel."""
        return bool(self.loops) and all(loop.on_kernel for loop in self.loops)

    def __repr__(self) -> str:
        if not self.loops:
            return "The function's results need no loop of nnjax's."
        count = sum(loop.on_kernel for loop in self.loops)
        summary = f"{count} of {_counted(len(self.loops), 'loop')} on the kernel."
        return "\n\n".join([summary, *(f"{i}. {loop}" for i, loop in enumerate(self.loops, 1))])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
