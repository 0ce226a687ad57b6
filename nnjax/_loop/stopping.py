"""Telling whether any row of a loop that stops is still running, and skipping work if none is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from nnjax._jaxpr.equations import holds
from nnjax._loop.loop import Loop
from nnjax._loop.rows import zeros_for_rows

# A loop that stops takes about so many steps at a time, where it must work on whole chunks.
CHUNK = 32
# The name by which a checkpoint keeps the mask of the steps that ran, and saves a pass to find it.
RAN = "nnjax: the steps that ran"


@custom_vmap
def any_row(flags: Array) -> Array:
    """`flags.any()`, and under `vmap` one answer for the whole axis.

    With an answer for each position, a `cond` would copy the weights and run both branches, and a
    `while_loop` would copy all its outputs at every turn.
    """
    return flags.any()


@any_row.def_vmap
def _(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_row(flags), False


def not_yet_excluded(loop: Loop, mask: Array, carry: list[Array]) -> Array:
    """The steps that pass the mask, in the rows that have not stopped."""
    running = ~jnp.expand_dims(carry[0], loop.time_axis(mask))
    return (mask | (not loop.masked)) & running


def goes_on(loop: Loop, mask: Array) -> Callable[[Array, list[Array]], Array]:
    """A function that tells from the carry whether any row runs after so many steps."""
    if not loop.masked:
        return lambda _, carry: any_row(~carry[0])
    axis = loop.time_axis(mask)
    times = lax.broadcasted_iota("int32", mask.shape, axis)
    taken = mask.shape[axis] - times if loop.reverse else times + 1
    ends = taken.max(axis, initial=0, where=mask)
    return lambda count, carry: any_row(~carry[0] & (count < ends))


def unless_ended(
    run: Callable[[], Any], body: Any, loop: Loop, running: Array, carry: list[Array]
) -> Any:
    """`run()` takes steps of the `body`, and returns the carry and the ys.

    If no row is `running`, this holds the carry and returns zeros in its place. The ys start with
    the axes of `running`.
    """
    going = any_row(running)
    # A collective waits for all devices, so they must agree. A gradient has one for each `pvary`.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and (body.effects or holds(body.eqns, {"pvary"})):
        going = lax.psum(going.astype("int32"), axes) > 0
    y_types = [y.aval for y in body.outvars[loop.carry :]]
    return lax.cond(going, run, lambda: (carry, zeros_for_rows(y_types, running)))
