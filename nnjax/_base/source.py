"""The line of a user's code that an equation came from, and the function that it called there."""

import ast
import functools
import inspect
import linecache
import operator
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import jax

_OURS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (*_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

# The modules whose functions a user calls. A function that is in several is named by the first.
_PUBLIC = (
    *("jax.numpy", "jax.numpy.fft", "jax.numpy.linalg", "jax.nn", "jax.random", "jax.image"),
    *("jax.lax", "jax.lax.linalg", "jax.ops", "jax.debug", "jax.experimental", "jax", "nnjax"),
)
# These apply a function that they are given, which is then the one to name.
_CONTROL_FLOW = {f"lax.{name}" for name in ("cond", "map", "scan", "switch", "fori_loop")}

Definition = tuple[str | None, int | None]  # a function's file and first line


class Origin(NamedTuple):
    traceback: Any
    function: Definition  # the one that was traced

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


def traceback_of(source: Source) -> Any:
    """One traceback that leads from the equation out to the user's line."""
    count = next((i for i, origin in enumerate(source[:-1]) if user_line((origin,))), len(source))
    tracebacks = [origin.traceback for origin in source[: count + 1] if origin.traceback]
    return functools.reduce(operator.add, tracebacks) if tracebacks else None


def user_line(source: Source) -> str | None:
    """The innermost line of the user's own code, or else of a library other than ours."""
    frames = (frame for origin in source for frame in origin.frames())
    return _line([(frame.file_name, frame.line_num) for frame in frames])


def calling_line() -> str | None:
    """Likewise, among the calls that are running now."""
    stack = walk_stack(inspect.currentframe())
    return _line([(frame.f_code.co_filename, line) for frame, line in stack])


def called_function(source: Source) -> str | None:
    """What the user's line called to get there, such as `jnp.linalg.eigh` or `h.at[i].set`."""
    found = [(origin, i, frame) for origin in source for i, frame in enumerate(origin.frames())]
    user = _innermost([frame.file_name for *_, frame in found])
    if user is None:
        return None
    modules = (*_PUBLIC, *sorted(name for name in [*sys.modules] if name.startswith("jax.scipy.")))
    names = _public_names(tuple(name for name in modules if name in sys.modules))
    for *_, frame in reversed(found[:user]):
        if Path(frame.file_name).stem == "array_methods":  # an operator, an index or a method
            break
        if name := names.get((frame.file_name, frame.function_start_line)):
            return name
    # Nor does a function that JAX inlines, such as `jnp.dot`, leave a frame of its own.
    origin, depth, _ = found[user]
    return _expression(origin.traceback, depth)


def _line(places: Sequence[tuple[str, int]]) -> str | None:
    index = _innermost([file for file, _ in places])
    return None if index is None else "{}:{}".format(*places[index])


def _innermost(files: Sequence[str]) -> int | None:
    for others in _INSTALLED, _OURS:
        for index, file in enumerate(files):
            if not file.startswith(others):
                return index
    return None


@functools.cache
def _public_names(modules: tuple[str, ...]) -> dict[Definition, str]:
    names: dict[Definition, str] = {}
    for module in modules:
        prefix = module.replace("jax.numpy", "jnp").replace("jax.lax", "lax")
        # A function's own name goes before its aliases.
        members = vars(sys.modules[module]).items()
        for name, f in sorted(members, key=lambda m: getattr(m[1], "__name__", "") != m[0]):
            code = getattr(inspect.unwrap(f), "__code__", None) if callable(f) else None
            if code is not None and not name.startswith("_"):
                names.setdefault((code.co_filename, code.co_firstlineno), f"{prefix}.{name}")
    return {definition: name for definition, name in names.items() if name not in _CONTROL_FLOW}


def _expression(traceback: Any, depth: int) -> str | None:
    """The text of what a frame was evaluating, without a call's arguments."""
    code, offset = (column[depth] for column in traceback.raw_frames())
    first, start, last, end = traceback.code_addr2location(code, offset)
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end]
    try:
        node = ast.parse(b"(%s)" % b"".join(lines)[start:], mode="eval").body
    except (SyntaxError, ValueError):  # as for a statement such as `a += b`
        return None
    text = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    return None if text.endswith(".bind") else text  # a primitive's own name says more
