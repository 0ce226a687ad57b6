"""Open sizes: the symbolic dimensions of `jax.export`, as numbers on the device.

A dimension's text is the documented way to see inside it, and is an expression in Python too.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_FUNCTIONS = "floordiv", "mod", "max", "min"


def is_open(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def names_in(size: Any) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", str(size))) - set(_FUNCTIONS)


def evaluate(size: Any, values: Mapping[str, Any]) -> Any:
    """`values` are Python's integers, or traced ones."""
    traced = not all(isinstance(value, int) for value in values.values())
    extremes = (jnp.maximum, jnp.minimum) if traced else (max, min)
    functions = zip(_FUNCTIONS, (lambda a, b: a // b, lambda a, b: a % b, *extremes), strict=True)
    return eval(str(size).replace("^", "**"), {"__builtins__": {}, **dict(functions)}, dict(values))


def solve(shapes: Sequence[Sequence[Any]]) -> dict[str, tuple[int, tuple[int, int, int]]]:
    """For each name n: an input, and (axis, factor, offset) of a size `factor * n + offset`."""
    found: dict[str, tuple[int, tuple[int, int, int]]] = {}
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if len(names := names_in(size)) == 1 and "(" not in str(size) and "^" not in str(size):
                offset, one = (evaluate(size, dict.fromkeys(names, n)) for n in (0, 1))
                found.setdefault(names.pop(), (position, (axis, one - offset, offset)))
    if missing := {name for shape in shapes for size in shape for name in names_in(size)} - {
        *found
    }:
        raise ValueError(
            f"The example inputs' shapes do not give the size {min(missing)}. "
            "One axis must be that size, or a multiple of it plus a number."
        )
    return found


def smallest(sizes: Iterable[Any]) -> dict[str, int]:
    """The values that the file declares: the least for which no tensor is empty."""
    distinct = {str(size) for size in sizes}
    names = {name for size in distinct for name in names_in(size)}
    for n in range(1, 2**16):
        if all(evaluate(size, dict.fromkeys(names, n)) > 0 for size in distinct):
            break
    return dict.fromkeys(names, n)
