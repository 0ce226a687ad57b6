"""Detects whether a user's cell takes x first, as nnjax expects, or the state first, like Flax."""

import functools
import inspect

from nnjax._cells.table import OwnCell


def takes_state_first(cell: OwnCell, name: str) -> bool:
    """Returns True for a Flax cell. Refuses any other cell that appears to take its state first.

    If x and the state have the same shape, a call in the wrong order would raise no error of its
    own.
    """
    if _is_flax_cell(cell):
        return True
    if _first_parameter(cell) == "carry" or _applies_flax_cell(cell):
        raise TypeError(
            f"{name} takes a carry first, but nnjax calls cell(x, state) and expects (y, state). "
            "Wrap a function f(carry, x) -> (carry, y) as `lambda x, state: f(state, x)[::-1]`. "
            "Flax's cells need no wrapper: pass the cell itself, or cell.bind(variables). "
            "If the first parameter is in fact the input, rename it."
        )
    return False


def _is_flax_cell(cell: object) -> bool:
    return hasattr(cell, "initialize_carry")


def _applies_flax_cell(cell: OwnCell) -> bool:
    """Recognizes `partial(flax_cell.apply, variables)`, whose signature names no carry."""
    return (
        isinstance(cell, functools.partial)
        and inspect.ismethod(cell.func)
        and cell.func.__name__ == "apply"
        and "method" not in cell.keywords
        and _is_flax_cell(cell.func.__self__)
    )


def _first_parameter(cell: OwnCell) -> str | None:
    """Returns the name of the cell's first positional parameter, or None if it has no such name.

    A wrapper may reorder the arguments, so its own signature is tried before the wrapped
    function's.
    """
    for follow_wrapped in False, True:
        try:
            parameters = inspect.signature(cell, follow_wrapped=follow_wrapped).parameters
        except (TypeError, ValueError):  # a callable that is not written in Python may have none
            continue
        first = next(iter(parameters.values()), None)
        if first and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
            return first.name
    return None
