"""Lets Flax's linen modules create their variables before a cell is traced.

A linen module runs `setup` and creates its parameters at its first call, and keeps them. If that
call is the one that traces the loop, what it keeps are the loop's tracers. So the cell is called
once beforehand, under a `vmap` over no rows. That computes nothing from x or the state, and what
does not depend on them belongs to the caller's own trace.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax


def owner_of(cell: Any) -> Any:
    """The outermost linen module around a cell that needs a call before it is traced, or None."""
    if (linen := sys.modules.get("flax.linen")) is None:
        return None
    module = cell
    if not isinstance(cell, linen.Module) or cell.scope is None:
        # Any other callable may close over modules, so it needs the call wherever `init` runs.
        module = _probe_class()().parent
        if not _may_create_variables(module):
            return None
    while isinstance(module.parent, linen.Module):
        module = module.parent
    return module


def call_on_no_rows(module: Any, cell: Callable[..., Any], name: str, *no_rows: Any) -> None:
    """`no_rows` are the cell's arguments, with a first axis of size zero."""
    if not _may_create_variables(module):
        jax.vmap(cell, axis_size=0)(*no_rows)
        return
    counts = []

    def call_twice(*row: Any) -> list[Any]:
        for _ in range(2):
            cell(*row)
            variables = jax.tree.leaves(module.variables)
            counts.append(len(variables))
        return [a for a in variables if isinstance(a, jax.Array)]

    try:
        jax.vmap(call_twice, out_axes=None, axis_size=0)(*no_rows)
    except ValueError as error:
        if len(counts) < 2:  # the cell's own error
            raise
        raise ValueError(
            f"{name} stores a value that depends on x or the state in a linen variable, which "
            "cannot leave the loop. Return the value as a part of y or of the state."
        ) from error
    if counts[0] != counts[1]:
        raise ValueError(
            f"{name} makes a new linen module each time it is called, so it has no fixed "
            "parameters. Make the module outside the cell, as in `dense = nn.Dense(8)`, and call "
            "it inside."
        )


def keeping_variables(module: Any, cell: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a cell so that tracing it leaves the variables of `init` as they are.

    A lifted module, such as one from `linen.remat`, stores its mutable variables again at each
    call, as results of the trace that it is called in.
    """
    if not _may_create_variables(module):
        return cell

    def call(*arguments: Any) -> Any:
        before = jax.tree.map(lambda a: a, module.variables)  # linen changes its dicts in place
        result = cell(*arguments)
        for collection in filter(module.is_mutable_collection, before):
            for name, value in before[collection].items():
                module.put_variable(collection, name, value)
        return result

    return call


def _may_create_variables(module: Any) -> bool:
    if module is None or module.scope is None:
        return False
    return bool(module.is_initializing() or module.is_mutable_collection("params"))


@functools.cache
def _probe_class() -> type[Any]:
    """A module without variables. Linen sets its `parent` to the module whose method is running."""
    from flax import errors, linen

    class NnjaxProbe(linen.Module):
        def __post_init__(self) -> None:
            # A method that is not compact refuses a submodule, but the parent is set by then.
            with contextlib.suppress(errors.AssignSubModuleError):
                super().__post_init__()

    return NnjaxProbe
