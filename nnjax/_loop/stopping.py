"""Helpers for a loop that stops: telling whether any row still runs, and skipping work if not."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from nnjax._jaxpr.equations import AnyJaxpr, holds
from nnjax._loop.loop import CarryAndYs, Loop
from nnjax._loop.rows import zeros_for_rows

# Where a loop that stops must work on whole chunks, a chunk has about this many steps.
CHUNK = 32
# The `checkpoint_name` of the mask of the steps that ran. Saving it spares a pass to find it again.
RAN = "nnjax: the steps that ran"


@custom_vmap
def any_row(flags: Array) -> Array:
    """Returns `flags.any()`. Under `vmap` it reduces over the mapped axis too.

    With a mapped answer, a `cond` would copy the weights and run both branches, and a `while_loop`
    would copy all its outputs at every iteration.
    """
    return flags.any()


@any_row.def_vmap
def _(size: int, batched: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return any_row(flags), False


def not_yet_excluded(loop: Loop, mask: Array, carry: list[Array]) -> Array:
    """Returns a mask of the steps that pass `mask`, in the rows that have not stopped yet."""
    running = ~jnp.expand_dims(carry[0], loop.time_axis(mask))
    return (mask | (not loop.masked)) & running


def goes_on(loop: Loop, mask: Array) -> Callable[[Array, list[Array]], Array]:
    """Returns a function of (steps done, carry) that tells whether any row has a step left."""
    if not loop.masked:
        return lambda _, carry: any_row(~carry[0])
    axis = loop.time_axis(mask)
    times = lax.broadcasted_iota("int32", mask.shape, axis)
    taken = mask.shape[axis] - times if loop.reverse else times + 1
    ends = taken.max(axis, initial=0, where=mask)
    return lambda count, carry: any_row(~carry[0] & (count < ends))


def unless_ended(
    run: Callable[[], CarryAndYs], body: AnyJaxpr, loop: Loop, running: Array, carry: list[Array]
) -> CarryAndYs:
    """Returns `run()`, the carry and ys of some steps of `body`, if any row is `running`.

    Otherwise it skips `run`, and returns the unchanged `carry` and zeros for the ys. The ys start
    with the axes of `running`.
    """
    going = any_row(running)
    # A collective waits for all devices, so they must all take the same branch. Each `pvary` in
    # the step transposes to a collective.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and (body.effects or holds(body.eqns, {"pvary"})):
        going = lax.psum(going.astype("int32"), axes) > 0
    y_types = loop.y_types(body)
    return lax.cond(going, run, lambda: (carry, zeros_for_rows(y_types, running)))
