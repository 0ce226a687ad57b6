"""The line of a user's code that an equation came from."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import jax

_OURS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (*_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Origin(NamedTuple):
    traceback: Any
    function: tuple[str | None, int | None]  # the file and first line of the one that was traced

    @classmethod
    def of(cls, equation: Any, jaxpr: Any) -> "Origin":
        info = jaxpr.debug_info
        return cls(equation.source_info.traceback, (info.func_filename, info.func_lineno))

    def frames(self) -> Iterator[Any]:
        """Yields the frames inside the function. JAX caches traces, so outer ones may be stale."""
        for frame in self.traceback.frames if self.traceback else ():
            yield frame
            if (frame.file_name, frame.function_start_line) == self.function:
                return


Source = tuple[Origin, ...]  # of an equation, then of the calls around it


def user_line(source: Source) -> str | None:
    """The innermost line of the user's own code, or else of a library other than ours."""
    frames = (frame for origin in source for frame in origin.frames())
    return _innermost([(frame.file_name, frame.line_num) for frame in frames])


def calling_line() -> str | None:
    """Likewise, among the calls that are running now."""
    return _innermost([(frame.f_code.co_filename, line) for frame, line in walk_stack(None)])


def _innermost(places: list[tuple[str, int]]) -> str | None:
    for others in _INSTALLED, _OURS:
        for file, line in places:
            if not file.startswith(others):
                return f"{file}:{line}"
    return None
