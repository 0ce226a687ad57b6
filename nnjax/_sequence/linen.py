"""Lets Flax's linen modules create their variables before a cell is traced.

A linen module runs `setup` and creates its parameters at its first call, and keeps them. If that
call were the one that traces the loop, the module would keep the loop's tracers, which would leak.
So the cell is called once beforehand, under a `vmap` over zero rows. That call computes nothing
from x or the state, and the values that do not depend on them, such as new parameters, belong to
the caller's own trace.

Linen also counts its PRNG keys in Python, which a cell that is traced once cannot do for each step.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
from jax import Array

from nnjax._base.types import PyTree
from nnjax._cells.table import OwnCell
from nnjax._jaxpr.equations import ALL_CALLS, holds, variables
from nnjax._jaxpr.step import Step, open_closure

if TYPE_CHECKING:
    from flax.linen import Module

T = TypeVar("T")


def owner_of(cell: object) -> "Module | None":
    """Returns the outermost linen module around a cell, or None if the cell needs no early call."""
    module = outermost_module(cell)
    # Any other callable may close over modules, so it needs the call wherever `init` runs.
    return module if _is_bound_module(cell) or _may_create_variables(module) else None


def call_on_no_rows(module: "Module", cell: OwnCell, name: str, *no_rows: PyTree) -> None:
    """Makes the early call of a cell. `no_rows` are its arguments, with a first axis of size zero.

    While variables can be created, the cell is called twice, to catch one that makes a new module
    at each call.
    """
    if not _may_create_variables(module):
        jax.vmap(cell, axis_size=0)(*no_rows)
        return
    counts = []

    def call_twice(*row: PyTree) -> list[Array]:
        for _ in range(2):
            cell(*row)
            leaves = jax.tree.leaves(module.variables)
            counts.append(len(leaves))
        return [a for a in leaves if isinstance(a, jax.Array)]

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


def keeping_variables(module: "Module | None", cell: Callable[..., T]) -> Callable[..., T]:
    """Wraps a cell so that, during `init`, each call puts the module's variables back as they were.

    A lifted module, such as one from `linen.remat`, stores its mutable variables again at each
    call. Inside the loop, it would store the loop's tracers.
    """
    if module is None or not _may_create_variables(module):
        return cell

    def call(*arguments: PyTree) -> T:
        before = jax.tree.map(lambda a: a, module.variables)  # linen changes its dicts in place
        result = cell(*arguments)
        for collection in filter(module.is_mutable_collection, before):
            for name, value in before[collection].items():
                module.put_variable(collection, name, value)
        return result

    return call


def refusing_linens_keys(
    module: "Module | None", call: Callable[..., T], name: str
) -> Callable[..., T]:
    """Wraps `call`, which calls the cell, so that it raises if it draws with a key from `make_rng`.

    `make_rng` would run only once, while tracing, so every step of every row would get the same
    random numbers.
    """
    if module is None or (scope := module.scope) is None:
        return call

    def checked(*arguments: PyTree) -> T:
        before = _keys_made(scope.rng_counters)
        result = call(*arguments)
        # `linen.jit` makes keys whether or not its module uses them, so look for a real draw too.
        if _keys_made(scope.rng_counters) > before and _repeats_a_draw(call, arguments):
            raise ValueError(
                f"{name} takes a PRNG key from linen's make_rng, as a Dropout does, so every step "
                "and row would draw the same numbers. Put a key for each step in x, and pass it "
                "on, as in `dropout(h, rng=key)`."
            )
        return result

    return checked


def _keys_made(counters: Mapping[Any, Any]) -> int:
    """Sums a scope's counts of keys. The counts of its submodules are nested dicts among them."""
    return sum(_keys_made(n) if isinstance(n, Mapping) else n for n in counters.values())


def _repeats_a_draw(call: Callable[..., object], arguments: Sequence[PyTree]) -> bool:
    """Returns whether the call draws with a key from `make_rng` into which it folds no argument.

    In a jaxpr, `make_rng` is a `random_fold_in` of constants.
    """
    closed = jax.make_jaxpr(call)(*arguments)
    step = Step.read(open_closure(closed), consts=len(closed.consts), calls=ALL_CALLS)
    made = (v for e in step.equations if e.name == "random_fold_in" for v in variables(e.outputs))
    constant_keys = step.dependents(made) - step.per_step()
    return any(
        # The second case is a `make_rng` inside a branch or an inner loop.
        not constant_keys.isdisjoint(variables(e.inputs)) or holds([e.original], {"random_fold_in"})
        for e in step.equations
        if holds([e.original], {"random_bits", "random_gamma"})
    )


def _is_bound_module(cell: object) -> bool:
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(cell, linen.Module) and cell.scope is not None


def outermost_module(cell: object) -> "Module | None":
    """Returns the root of the cell's module tree, or else of the tree of the running module."""
    if (linen := sys.modules.get("flax.linen")) is None:
        return None
    module: Any = cell if _is_bound_module(cell) else _probe_class()().parent
    while module is not None and isinstance(module.parent, linen.Module):
        module = module.parent
    return module


def _may_create_variables(module: "Module | None") -> bool:
    if module is None or module.scope is None:
        return False
    return bool(module.is_initializing() or module.is_mutable_collection("params"))


@functools.cache
def _probe_class() -> type[Any]:
    """Returns an empty linen module class, which serves to find the module that is running.

    Linen sets the `parent` of a new instance to the module whose method is being called.
    """
    from flax import errors, linen

    class NnjaxProbe(linen.Module):
        def __post_init__(self) -> None:
            # A method that is not compact refuses a submodule, but the parent is set by then.
            with contextlib.suppress(errors.AssignSubModuleError):
                super().__post_init__()

    return NnjaxProbe
