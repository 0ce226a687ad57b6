"""Open sizes, which are the symbolic dimensions of `jax.export`, and their values at run time.

The documented way to look inside a dimension is its text, such as "2*n + 1". Apart from `^` for a
power, that text is also a Python expression, so it can be evaluated with `eval`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

_FUNCTIONS = "floordiv", "mod", "max", "min"

# The size of an axis: an int, or a symbolic dimension, for which JAX has no public class.
Size: TypeAlias = Any


class SizeSource(NamedTuple):
    """Where to read a symbol n at run time: from an axis whose size is `factor * n + offset`."""

    position: int  # of the input that has the axis
    axis: int
    factor: int
    offset: int


def is_open(*sizes: Size) -> bool:
    """Returns whether any of the sizes is symbolic."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def names_in(size: Size) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", str(size))) - set(_FUNCTIONS)


def evaluate(size: Size, values: Mapping[str, int | jax.Array]) -> Any:
    """Computes a size from the `values` of its symbols, which are ints or traced integers."""
    traced = not all(isinstance(value, int) for value in values.values())
    extremes = (jnp.maximum, jnp.minimum) if traced else (max, min)
    functions = zip(_FUNCTIONS, (lambda a, b: a // b, lambda a, b: a % b, *extremes), strict=True)
    return eval(str(size).replace("^", "**"), {"__builtins__": {}, **dict(functions)}, dict(values))


def solve(shapes: Sequence[Sequence[Size]]) -> dict[str, SizeSource]:
    """Returns, for each symbol in the inputs' shapes, the first axis that gives its value."""
    found: dict[str, SizeSource] = {}
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if len(names := names_in(size)) == 1 and "(" not in str(size) and "^" not in str(size):
                offset, one = (evaluate(size, dict.fromkeys(names, n)) for n in (0, 1))
                found.setdefault(names.pop(), SizeSource(position, axis, one - offset, offset))
    symbols = {name for shape in shapes for size in shape for name in names_in(size)}
    if missing := symbols - found.keys():
        raise ValueError(
            f"The example inputs' shapes do not give the size {min(missing)}. "
            "One axis must be that size, or a multiple of it plus a number."
        )
    return found


def smallest(sizes: Iterable[Size]) -> dict[str, int]:
    """Gives all symbols one value: the least for which each of the sizes is positive."""
    distinct = {str(size) for size in sizes}
    names = {name for size in distinct for name in names_in(size)}
    for n in range(1, 2**16):
        if all(evaluate(size, dict.fromkeys(names, n)) > 0 for size in distinct):
            break
    return dict.fromkeys(names, n)
