"""Recording how each loop is lowered, for `explain` to report."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import Jaxpr

from nnjax._base.source import user_line
from nnjax._jaxpr.equations import ALL_CALLS, Shaped
from nnjax._jaxpr.step import fingerprint
from nnjax._kernel.program.support import Obstacle
from nnjax._loop.loop import Loop

_T = TypeVar("_T")


class Reason(NamedTuple):
    """Why a loop is not on the kernel, with the `file:line` that causes it, if there is one."""

    cause: str
    line: str | None

    def __str__(self) -> str:
        return f"{self.cause} ({self.line})" if self.line else self.cause


def reasons(obstacles: Iterable[Obstacle]) -> list[Reason]:
    """Returns the distinct reasons for these obstacles, each with its line in the user's code."""
    return [*dict.fromkeys(Reason(cause, user_line(source)) for cause, source in obstacles)]


@dataclasses.dataclass
class Outcome:
    """How one loop was lowered."""

    kernel: str | None = None  # "cpu" or "gpu", or None for the scan
    obstacles: list[Obstacle] = dataclasses.field(default_factory=list)
    chunk: int | None = None  # the most steps that it takes at a time, if not all
    jaxpr: Jaxpr | None = None  # what it was lowered as, if its step holds other loops


# This is part of jit's cache key, so `explain` shares no trace with an ordinary call.
_explaining = jax.make_user_context(default_value=False)
_outcomes = contextvars.ContextVar[dict[Hashable, Outcome]]("outcomes")
_current = contextvars.ContextVar[Outcome | None]("current", default=None)


def is_explaining() -> bool:
    return _explaining.value


@contextlib.contextmanager
def explaining() -> Iterator[dict[Hashable, Outcome]]:
    """Collects the outcome of each loop that is lowered inside it."""
    with _explaining(True), _set(_outcomes, {}):
        yield _outcomes.get()


def key_of(body: Jaxpr, loop: Loop, types: Sequence[Shaped]) -> Hashable:
    """Returns the key for a loop's outcome. Of loops with equal keys, JAX may lower only one."""
    return fingerprint(body, ALL_CALLS), loop, *((aval.shape, aval.dtype) for aval in types)


@contextlib.contextmanager
def recording(body: Jaxpr, loop: Loop, types: Sequence[Any]) -> Iterator[Outcome]:
    """Yields the outcome to fill in while this `row_scan` is lowered."""
    outcome = Outcome()
    if is_explaining():
        _outcomes.get().setdefault(key_of(body, loop, types), outcome)
    with _set(_current, outcome):
        yield outcome


def record(key: Hashable, outcome: Callable[[], Outcome]) -> None:
    """Under `explain`, stores `outcome()` for the key, unless the key already has an outcome."""
    if is_explaining() and key not in _outcomes.get():
        with _set(_current, None):
            _outcomes.get()[key] = outcome()


def record_chunks(size: int) -> None:
    """Notes that the loop being lowered runs in chunks of at most `size` steps."""
    if outcome := _current.get():
        outcome.chunk = min(size, outcome.chunk or size)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
