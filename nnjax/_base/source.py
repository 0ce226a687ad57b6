"""The line of a user's code that an equation came from."""

import itertools
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from traceback import walk_stack
from typing import Any

import jax

_OURS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (*_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

Source = tuple[Any, ...]  # the tracebacks of an equation, then of the calls around it


def user_line(source: Source) -> str | None:
    """The innermost line of the user's own code, or else of a library other than ours."""
    frames = (frame for traceback in source if traceback for frame in _own_frames(traceback))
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


def _own_frames(traceback: Any) -> Iterator[Any]:
    """The frames beyond a cached jaxpr are those of its first caller, who may not be this one."""
    return itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, traceback.frames)
