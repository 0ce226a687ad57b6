"""The `lax.scan` that defines a loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.equations import BARE_CALLS, Equation, holds, nested, type_of
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.products import contracts, has_product
from nnjax._jaxpr.step import Step
from nnjax._loop import ahead, chunks, stopping
from nnjax._loop.loop import Loop, Operands, Run, for_each_member
from nnjax._loop.rows import over_rows, where_rows, zeros_for_rows
from nnjax._loop.stand_ins import StandIn, with_stand_ins

# One step of all rows: (carry, (the rows that it includes, xs)) -> (carry, ys).
_Advance = Callable[[list[Array], tuple[Array, list[Array]]], tuple[Any, Any]]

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
    if loop.stops:
        return _until_all_stop(step, loop, operands, unroll=unroll)
    rest = remainder(step, _is_worth_hoisting)
    if not ahead.fits(ahead.bytes_ahead(step, rest), operands.mask, room):
        rest = remainder(step, lambda _: False)

    @for_each_member
    @_time_major
    def run(_: Any, loop: Loop, operands: Operands) -> list[Array]:
        operands = ahead.hoisted(step, rest, loop, operands)
        return _scan(_advancing(rest, loop, operands), loop, operands, unroll)

    return run(body, loop, operands)


def definition_in_chunks(
    body: Any, loop: Loop, operands: Operands, room: int | None = None, unroll: int = 1
) -> list[Array]:
    """`definition`, for as many steps at a time as leave room for the inputs' products."""
    step, mask = loop.read(body), operands.mask
    run = functools.partial(definition, body, room=room, unroll=unroll)
    size = ahead.bytes_ahead(step, remainder(step, _is_worth_hoisting))
    if loop.stops or ahead.fits(size, mask, room):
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
def _until_all_stop(step: Step, loop: Loop, operands: Operands, *, unroll: int) -> list[Array]:
    """A `while_loop` that fills the ys. It computes nothing ahead for steps that may not run."""
    per_step = step.per_step()
    rest = remainder(step, lambda equation: per_step.isdisjoint(equation.outputs))

    operands, steps = ahead.hoisted(step, rest, loop, operands), loop.counts(operands.mask)[0]

    @_time_major
    def run(_: Any, loop: Loop, operands: Operands) -> list[Array]:
        return _scan(_advancing(rest, loop, operands), loop, operands, unroll)

    def turn(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, list[Array]]:
        results = run(None, loop, operands._replace(mask=mask, carry=carry, xs=xs))
        return results[: loop.carry], results[loop.carry :]

    size = min(unroll, steps) if isinstance(steps, int) else 1
    given = operands.mask, operands.carry, operands.xs, [*map(type_of, step.ys)]
    carry, ys = chunks.in_place(turn, size, loop, *given, ends_early=True)
    return [*carry, *ys]


@for_each_member
@_time_major
def differentiable_definition(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """`definition` as a user would write it, for JAX to transform in its ordinary way."""
    step, stand_in = loop.read(body, BARE_CALLS), None
    if loop.stops:
        operands = operands._replace(
            mask=stopping.not_yet_excluded(loop, operands.mask, operands.carry)
        )
        loop = dataclasses.replace(loop, masked=True)
    if loop.masked and operands.mask.shape[0] != 0 and not _must_skip(step, operands.mask):
        operands, stand_in = with_stand_ins(loop, operands)
    advance = _advancing(step, loop, operands, stand_in)
    return _scan(_skipping(advance, body, loop) if loop.stops else advance, loop, operands)


def _must_skip(step: Step, mask: Array) -> bool:
    """Whether a lone row may write to a `jax.Ref`, so that an excluded step must not run at all."""
    return mask.ndim == 1 and any(not isinstance(v.aval, jax.core.ShapedArray) for v in step.consts)


def _is_worth_hoisting(equation: Equation) -> bool:
    return has_product(equation) or any(contracts(equation, v) for v in equation.original.invars)


def _advancing(
    step: Step, loop: Loop, operands: Operands, stand_in: StandIn | None = None
) -> _Advance:
    mask, consts, row_consts, *_ = operands
    excludes = loop.masked or loop.stops

    def one_row(*row: Array) -> list[Array]:
        return interpret(step.equations, step.results, assign(step.inputs, [*consts, *row]))

    def advance(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[Any, Any]:
        included, xs = now
        if loop.stops:
            included = included & ~carry[0] if loop.masked else ~carry[0]
        read = carry + xs if stand_in is None else where_rows(included, carry + xs, stand_in)
        if excludes and _must_skip(step, mask):
            held = carry + zeros_for_rows([*map(type_of, step.ys)], included)
            results = lax.cond(included, lambda: one_row(*row_consts, *read), lambda: held)
        else:
            results = over_rows(one_row, included, *row_consts, *read)
        after, ys = results[: loop.carry], results[loop.carry :]
        if excludes:
            return where_rows(included, after, carry), where_rows(included, ys)
        return after, ys

    return advance


def _skipping(advance: _Advance, body: Any, loop: Loop) -> _Advance:
    """Leaves out the steps that no row takes."""

    def skipping(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[Any, Any]:
        run = functools.partial(advance, carry, now)
        return stopping.unless_ended(run, body, loop, now[0] & ~carry[0], carry)

    # The gradient of a bare `cond` may store the weights at every step. A collective's effect has
    # the name of its axis, and only that kind may happen twice.
    may_repeat = all(hasattr(effect, "name") for effect in body.effects)
    return jax.checkpoint(skipping, prevent_cse=False) if may_repeat else skipping


def _scan(advance: _Advance, loop: Loop, operands: Operands, unroll: int = 1) -> list[Array]:
    mask, _, _, carry, xs = operands
    if mask.shape[0] == 1:  # an eager `lax.scan` would compile at every call
        carry, ys = advance(carry, (mask[0], [x[0] for x in xs]))
        return [*carry, *(y[None] for y in ys)]
    carry, ys = lax.scan(advance, carry, (mask, xs), reverse=loop.reverse, unroll=unroll)
    return [*carry, *ys]
