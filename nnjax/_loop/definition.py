"""The `lax.scan` that defines a loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base.placement import varying_like
from nnjax._jaxpr.equations import BARE_CALLS, Equation, holds, nested, type_of
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.products import contracts, has_product
from nnjax._jaxpr.step import Step
from nnjax._loop import ahead
from nnjax._loop.loop import Loop, Operands, Run, for_each_member
from nnjax._loop.rows import over_rows, where_rows
from nnjax._loop.stand_ins import StandIn, with_stand_ins

_UNROLL = 4  # steps
_MOST_UNROLLED = 400  # equations in one step


def _time_major(f: Run) -> Run:
    """Lets `f` take the time axis for the first."""

    @functools.wraps(f)
    def run(body: Any, loop: Loop, operands: Operands) -> list[Array]:
        axis = loop.time_axis(operands.mask)
        mask, xs = jax.tree.map(lambda a: jnp.moveaxis(a, axis, 0), (operands.mask, operands.xs))
        inner = dataclasses.replace(loop, time_major=True)
        results = f(body, inner, operands._replace(mask=mask, xs=xs))
        return [*results[: loop.carry], *(jnp.moveaxis(y, 0, axis) for y in results[loop.carry :])]

    return run


def definition(
    body: Any, loop: Loop, operands: Operands, room: int | None = None, unroll: int = 1
) -> list[Array]:
    """Returns the last carry, then the ys. It is not meant to be differentiated.

    The inputs' products come before the scan if there is `room` for them, since on an accelerator
    each kernel inside it costs a launch at every step.
    """
    step = loop.read(body)
    rest = remainder(step, _is_worth_hoisting)
    if not ahead.fits(ahead.bytes_ahead(step, rest), operands.mask, room):
        rest = remainder(step, lambda _: False)

    @for_each_member
    @_time_major
    def run(_: Any, loop: Loop, operands: Operands) -> list[Array]:
        return _scan(rest, loop, ahead.hoisted(step, rest, loop, operands), unroll=unroll)

    return run(body, loop, operands)


def definition_in_chunks(
    body: Any, loop: Loop, operands: Operands, room: int | None = None, unroll: int = 1
) -> list[Array]:
    """`definition`, for as many steps at a time as leave room for the inputs' products."""
    step, mask = loop.read(body), operands.mask
    run = functools.partial(definition, body, room=room, unroll=unroll)
    size = ahead.bytes_ahead(step, remainder(step, _is_worth_hoisting))
    if ahead.fits(size, mask, room):
        return run(loop, operands)
    count = ahead.steps_at_a_time(size, step, loop, mask, room)
    if count < ahead.SHORTEST_CHUNK:
        return run(loop, operands)
    return ahead.in_chunks(run, step, loop, operands, count)


def definition_on_accelerator(
    body: Any, loop: Loop, operands: Operands, room: int | None = None
) -> list[Array]:
    """Takes several steps in each turn, so that they share the launches that slice and count.

    A long step gains little from that, and would take several times as long to compile.
    """
    is_short = sum(1 for _ in nested(body.eqns)) <= _MOST_UNROLLED
    is_fixed = not jax.export.is_symbolic_dim(loop.counts(operands.mask)[0])
    unroll = _UNROLL if is_short and is_fixed and not holds(body.eqns, {"scan", "while"}) else 1
    return definition_in_chunks(body, loop, operands, room, unroll)


@for_each_member
@_time_major
def differentiable_definition(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """`definition` as a user would write it, for JAX to transform in its ordinary way."""
    step = loop.read(body, BARE_CALLS)
    if not loop.masked or operands.mask.shape[0] == 0 or _must_skip(step, operands.mask):
        return _scan(step, loop, operands)
    return _scan(step, loop, *with_stand_ins(loop, operands))


def _must_skip(step: Step, mask: Array) -> bool:
    """Whether a lone row may write to a `jax.Ref`, so that an excluded step must not run at all."""
    return mask.ndim == 1 and any(not isinstance(v.aval, jax.core.ShapedArray) for v in step.consts)


def _is_worth_hoisting(equation: Equation) -> bool:
    return has_product(equation) or any(contracts(equation, v) for v in equation.original.invars)


def _scan(
    step: Step, loop: Loop, operands: Operands, stand_in: StandIn | None = None, unroll: int = 1
) -> Any:
    mask, consts, row_consts, carry, xs = operands

    def one_row(*row: Array) -> list[Array]:
        return interpret(step.equations, step.results, assign(step.inputs, [*consts, *row]))

    def advance(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[Any, Any]:
        included, xs = now
        read = carry + xs if stand_in is None else where_rows(included, carry + xs, stand_in)
        if loop.masked and _must_skip(step, mask):
            held = carry + [
                varying_like(mask, jnp.zeros(y.shape, y.dtype)) for y in map(type_of, step.ys)
            ]
            results = lax.cond(included, lambda: one_row(*row_consts, *read), lambda: held)
        else:
            results = over_rows(one_row, included, *row_consts, *read)
        after, ys = results[: loop.carry], results[loop.carry :]
        if loop.masked:
            return where_rows(included, after, carry), where_rows(included, ys)
        return after, ys

    if mask.shape[0] == 1:  # an eager `lax.scan` would compile at every call
        carry, ys = advance(carry, (mask[0], [x[0] for x in xs]))
        return [*carry, *(y[None] for y in ys)]
    carry, ys = lax.scan(advance, carry, (mask, xs), reverse=loop.reverse, unroll=unroll)
    return [*carry, *ys]
