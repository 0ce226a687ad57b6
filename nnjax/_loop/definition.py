"""The `lax.scan` that defines what a loop computes, and runs it wherever no kernel does.

`definition` and its variants are for lowering, after all transformations. They hoist work out of
the scan. `differentiable_definition` is for a loop that JAX itself has yet to transform.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr

from nnjax._jaxpr.equations import BARE_CALLS, AnyJaxpr, Equation, holds, nested, type_of
from nnjax._jaxpr.hoisting import remainder
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.products import contracts, has_product
from nnjax._jaxpr.step import Step
from nnjax._loop import ahead, chunks, stopping
from nnjax._loop.loop import CarryAndYs, Loop, Operands, for_each_member
from nnjax._loop.rows import over_rows, where_rows, zeros_for_rows
from nnjax._loop.stand_ins import StandIn, with_stand_ins

# One step of all rows: (carry, (the rows that it includes, xs)) -> (carry, ys).
_Advance = Callable[[list[Array], tuple[Array, list[Array]]], CarryAndYs]

_UNROLL = 4  # steps in each iteration on an accelerator
_MOST_UNROLLED = 400  # a step with more equations is not unrolled


def _time_major(f: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Wraps a `Run` so that it always gets a time-major loop, whatever the caller's layout."""

    @functools.wraps(f)
    def run(body: object, loop: Loop, operands: Operands) -> list[Array]:
        axis = loop.time_axis(operands.mask)
        mask, xs = jax.tree.map(lambda a: jnp.moveaxis(a, axis, 0), (operands.mask, operands.xs))
        inner = dataclasses.replace(loop, time_major=True)
        results = f(body, inner, operands._replace(mask=mask, xs=xs))
        return [*results[: loop.carry], *(jnp.moveaxis(y, 0, axis) for y in results[loop.carry :])]

    return run


def definition(
    body: Jaxpr, loop: Loop, operands: Operands, room: int | None = None, unroll: int = 1
) -> list[Array]:
    """Runs the loop as a scan, and returns the last carry, then the ys.

    The products of the inputs are hoisted ahead of the scan if they fit in `room` bytes, since on
    an accelerator each kernel inside the scan costs a launch at every step. This function is not
    meant to be differentiated.
    """
    step = loop.read(body)
    if loop.stops:
        return _until_all_stop(step, loop, operands, unroll=unroll)
    rest = remainder(step, _is_worth_hoisting)
    if not ahead.fits(ahead.bytes_ahead(step, rest), operands.mask, room):
        rest = remainder(step, lambda _: False)

    @for_each_member
    @_time_major
    def run(_: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
        operands = ahead.hoisted(step, rest, loop, operands)
        return _scan(_advancing(rest, loop, operands), loop, operands, unroll)

    return run(body, loop, operands)


def definition_in_chunks(
    body: Jaxpr, loop: Loop, operands: Operands, room: int | None = None, unroll: int = 1
) -> list[Array]:
    """Runs `definition` on chunks of steps that are short enough to hoist the inputs' products."""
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
    body: Jaxpr, loop: Loop, operands: Operands, room: int | None = None
) -> list[Array]:
    """Unrolls `definition_in_chunks`, so that steps share the launches that slice and count.

    A long step gains little from that, and would take several times as long to compile.
    """
    is_short = sum(1 for _ in nested(body.eqns)) <= _MOST_UNROLLED
    is_fixed = not jax.export.is_symbolic_dim(loop.counts(operands.mask)[0])
    unroll = _UNROLL if is_short and is_fixed and not holds(body.eqns, {"scan", "while"}) else 1
    return definition_in_chunks(body, loop, operands, room, unroll)


@for_each_member
def _until_all_stop(step: Step, loop: Loop, operands: Operands, *, unroll: int) -> list[Array]:
    """Runs a loop that stops as a `while_loop`, which writes the ys in place.

    It hoists only loop-invariant work, since the later steps may never run.
    """
    per_step = step.per_step()
    rest = remainder(step, lambda equation: per_step.isdisjoint(equation.outputs))

    operands = ahead.hoisted(step, rest, loop, operands)
    steps = loop.counts(operands.mask)[0]

    @_time_major
    def run(_: None, loop: Loop, operands: Operands) -> list[Array]:
        return _scan(_advancing(rest, loop, operands), loop, operands, unroll)

    def turn(loop: Loop, mask: Array, carry: list[Array], xs: list[Array]) -> CarryAndYs:
        results = run(None, loop, operands._replace(mask=mask, carry=carry, xs=xs))
        return results[: loop.carry], results[loop.carry :]

    size = min(unroll, steps) if isinstance(steps, int) else 1
    given = operands.mask, operands.carry, operands.xs, [*map(type_of, step.ys)]
    carry, ys = chunks.in_place(turn, size, loop, *given, ends_early=True)
    return [*carry, *ys]


@for_each_member
@_time_major
def differentiable_definition(body: AnyJaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Runs the loop as the plain scan that a user would write, for JAX to transform as usual."""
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
    """Whether an excluded step must not run at all: a lone row's, if it may write a `jax.Ref`."""
    return mask.ndim == 1 and any(not isinstance(v.aval, jax.core.ShapedArray) for v in step.consts)


def _is_worth_hoisting(equation: Equation) -> bool:
    return has_product(equation) or any(contracts(equation, v) for v in equation.original.invars)


def _advancing(
    step: Step, loop: Loop, operands: Operands, stand_in: StandIn | None = None
) -> _Advance:
    """Returns the scan's body, which takes one step of all rows and applies the mask."""
    mask, consts, row_consts, *_ = operands
    excludes = loop.masked or loop.stops

    def one_row(*row: Array) -> list[Array]:
        return interpret(step.equations, step.results, assign(step.inputs, [*consts, *row]))

    def advance(carry: list[Array], now: tuple[Array, list[Array]]) -> CarryAndYs:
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


def _skipping(advance: _Advance, body: AnyJaxpr, loop: Loop) -> _Advance:
    """Wraps `advance` in a `cond` that skips the steps that no row takes."""

    def skipping(carry: list[Array], now: tuple[Array, list[Array]]) -> CarryAndYs:
        run = functools.partial(advance, carry, now)
        return stopping.unless_ended(run, body, loop, now[0] & ~carry[0], carry)

    # Without a checkpoint, the gradient of a `cond` may store the weights at every step. But a
    # checkpoint repeats side effects, which is harmless only for a collective's. Such an effect
    # is recognized by the `name` of its axis.
    may_repeat = all(hasattr(effect, "name") for effect in body.effects)
    return jax.checkpoint(skipping, prevent_cse=False) if may_repeat else skipping


def _scan(advance: _Advance, loop: Loop, operands: Operands, unroll: int = 1) -> list[Array]:
    mask, _, _, carry, xs = operands
    if mask.shape[0] == 1:  # an eager `lax.scan` would compile at every call
        carry, ys = advance(carry, (mask[0], [x[0] for x in xs]))
        return [*carry, *(y[None] for y in ys)]
    carry, ys = lax.scan(advance, carry, (mask, xs), reverse=loop.reverse, unroll=unroll)
    return [*carry, *ys]
