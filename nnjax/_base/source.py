"""The line of a user's code that an equation came from."""

import itertools
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_OURS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (*_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

Source = tuple[Any, ...]  # the tracebacks of an equation, then of the calls around it


def user_line(source: Source, *, beyond_caches: bool = False) -> str | None:
    """The innermost line of the user's own code, or else of a library other than ours."""
    tracebacks = [traceback for traceback in source if traceback]
    frames = [frame for traceback in tracebacks for frame in _own_frames(traceback)]
    if beyond_caches:
        frames += [frame for traceback in tracebacks for frame in traceback.frames]
    for others in _INSTALLED, _OURS:
        for frame in frames:
            if not frame.file_name.startswith(others):
                return f"{frame.file_name}:{frame.line_num}"
    return None


def _own_frames(traceback: Any) -> Iterator[Any]:
    """The frames beyond a cached jaxpr are those of its first caller, who may not be this one."""
    return itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, traceback.frames)
