"""Finds the line of the user's code that an equation came from, and the function called there.

Errors and `nnjax.explain` use this to say "jnp.linalg.eigh at model.py:12", where the jaxpr has
only the name of a primitive. It works from the traceback that JAX records with each equation.
"""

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
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Prefixes of the files that are not the user's: JAX and nnjax, and then all installed code.
_OURS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_INSTALLED = (*_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

# The modules whose functions a user calls. A function in several is named after the first.
_PUBLIC = (
    *("jax.numpy", "jax.numpy.fft", "jax.numpy.linalg", "jax.nn", "jax.random", "jax.image"),
    *("jax.lax", "jax.lax.linalg", "jax.ops", "jax.debug", "jax.experimental", "jax", "nnjax"),
)
# These only call a function that they are given, so a message names that function instead.
_CONTROL_FLOW = {f"lax.{name}" for name in ("cond", "map", "scan", "switch", "fori_loop")}

Definition = tuple[str | None, int | None]  # a function's file and first line

# jaxlib's classes for a recorded call stack and one frame of it, which JAX does not export.
Traceback: TypeAlias = Any
Frame: TypeAlias = Any


class Origin(NamedTuple):
    """Where an equation was traced: its call stack, and the function whose jaxpr holds it."""

    traceback: Traceback
    function: Definition

    @classmethod
    def of(cls, equation: JaxprEqn, jaxpr: Jaxpr | ClosedJaxpr) -> "Origin":
        info = jaxpr.debug_info
        return cls(equation.source_info.traceback, (info.func_filename, info.func_lineno))

    def frames(self) -> Iterator[Frame]:
        """Yields the frames from the innermost one out to that of the traced function.

        JAX caches traces, so the frames further out may belong to an earlier call.
        """
        for frame in self.traceback.frames if self.traceback else ():
            yield frame
            if (frame.file_name, frame.function_start_line) == self.function:
                return


# The origin of an equation, and then that of each call around it, such as a `jit`, going outward.
Source = tuple[Origin, ...]


def traceback_of(source: Source) -> Traceback:
    """Joins the tracebacks in `source` into one that reaches the user's line, or returns None."""
    count = next((i for i, origin in enumerate(source[:-1]) if user_line((origin,))), len(source))
    tracebacks = [origin.traceback for origin in source[: count + 1] if origin.traceback]
    return functools.reduce(operator.add, tracebacks) if tracebacks else None


def user_line(source: Source) -> str | None:
    """Returns the innermost line of the user's own code in `source`, as `"file:line"`.

    If there is none, it returns the innermost line outside JAX and nnjax, and failing that None.
    """
    frames = (frame for origin in source for frame in origin.frames())
    return _line([(frame.file_name, frame.line_num) for frame in frames])


def calling_line() -> str | None:
    """Returns the line that `user_line` would pick from the current Python call stack."""
    stack = walk_stack(inspect.currentframe())
    return _line([(frame.f_code.co_filename, line) for frame, line in stack])


def called_function(source: Source) -> str | None:
    """Names what the user's line called, such as `jnp.linalg.eigh` or `h.at[i].set`."""
    found = [(origin, i, frame) for origin in source for i, frame in enumerate(origin.frames())]
    user = _users_frame([frame.file_name for *_, frame in found])
    if user is None:
        return None
    modules = (*_PUBLIC, *sorted(name for name in [*sys.modules] if name.startswith("jax.scipy.")))
    names = _public_names(tuple(name for name in modules if name in sys.modules))
    for *_, frame in reversed(found[:user]):
        if Path(frame.file_name).stem == "array_methods":  # an operator, an index or a method
            break
        if name := names.get((frame.file_name, frame.function_start_line)):
            return name
    # Read the name from the user's source instead. This also covers a function that JAX inlines,
    # such as `jnp.dot`, which leaves no frame of its own.
    origin, depth, _ = found[user]
    return _expression(origin.traceback, depth)


def _line(places: Sequence[tuple[str, int]]) -> str | None:
    index = _users_frame([file for file, _ in places])
    return None if index is None else "{}:{}".format(*places[index])


def _users_frame(files: Sequence[str]) -> int | None:
    """Returns the index of the first file that is not installed, or else not JAX's or nnjax's."""
    for others in _INSTALLED, _OURS:
        for index, file in enumerate(files):
            if not file.startswith(others):
                return index
    return None


@functools.cache
def _public_names(modules: tuple[str, ...]) -> dict[Definition, str]:
    """Maps the definition of each public function in `modules` to a name such as `jnp.sort`."""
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


def _expression(traceback: Traceback, depth: int) -> str | None:
    """Returns the source text that frame `depth` was evaluating, without a call's arguments."""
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
