"""What describes a loop over time, and the `lax.scan` that defines it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.hoisting import hoist
from nnjax._jaxpr.step import Step, assign, contracts, has_product, over_rows, run


class Operands(NamedTuple):
    """The mask is `[T, *batch]` or `[*batch, T]`. The xs start so, and the carry with the batch."""

    mask: Any
    consts: list[Any]
    carry: list[Any]
    xs: list[Any]

    def flat(self) -> list[Any]:
        return [self.mask, *self.consts, *self.carry, *self.xs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """All of a loop but its step and its operands."""

    consts: int = 0  # how many there are
    carry: int = 0
    # Where the mask is False, a row holds its carry and its ys are zero. If not `masked`,
    # only the mask's shape is used.
    masked: bool
    reverse: bool
    time_major: bool
    members: int = 0  # axes in front of every operand, from a vmap over weights
    implementation: str
    caller: str | None  # the source line to blame, if the kernel is demanded and cannot run

    def split(self, operands: Sequence[Any]) -> Operands:
        mask, *rest = operands
        end = self.consts + self.carry
        return Operands(mask, rest[: self.consts], rest[self.consts : end], rest[end:])

    def time_axis(self, mask: Any) -> int:
        return 0 if self.time_major else mask.ndim - 1


def for_each_member(f: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `f(body, loop, *pytrees)` ignore `loop.members`."""

    @functools.wraps(f)
    def mapped(body: Any, loop: Loop, *arguments: Any, **static: Any) -> Any:
        if not loop.members:
            return f(body, loop, *arguments, **static)
        inner = dataclasses.replace(loop, members=loop.members - 1)
        return jax.vmap(functools.partial(mapped, body, inner, **static))(*arguments)

    return mapped


def where_rows(mask: Array, chosen: Any, other: Any = None) -> Any:
    """Selects between pytrees along their leading axes. None stands for zeros."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    other = jax.tree.map(jnp.zeros_like, chosen) if other is None else other
    return jax.tree.map(select, chosen, other)


def _is_worth_hoisting(equation: Equation) -> bool:
    return has_product(equation) or any(contracts(equation, v) for v in equation.original.invars)


@for_each_member
def definition(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Returns the last carry, then the ys.

    The inputs' products come before the scan, since on an accelerator each kernel inside it
    costs a launch at every step.
    """
    mask, consts, carry, xs = operands
    axis = loop.time_axis(mask)
    mask, xs = jax.tree.map(lambda a: jnp.moveaxis(a, axis, 0), (mask, xs))
    step, consts, xs = hoist(
        Step.read(body, loop.consts, loop.carry), mask, consts, xs, _is_worth_hoisting
    )

    def one_row(*row: Array) -> list[Array]:
        known = assign(step.consts + step.carry + step.xs, [*consts, *row])
        return run(step.equations, step.results, known)

    def advance(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[Any, Any]:
        included, xs = now
        results = over_rows(one_row, included, *carry, *xs)
        after, ys = results[: loop.carry], results[loop.carry :]
        if loop.masked:
            return where_rows(included, after, carry), where_rows(included, ys)
        return after, ys

    carry, ys = lax.scan(advance, carry, (mask, xs), reverse=loop.reverse)
    return [*carry, *(jnp.moveaxis(y, 0, axis) for y in ys)]


@for_each_member
def differentiable_definition(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """`definition`, for JAX to differentiate in its ordinary way.

    The scan computes excluded steps too, and 0 * NaN there would spoil the weights' gradients.
    Padding may hold NaN, and a step may be singular at zero, so those steps read the input of an
    included one instead. If there is none, they read ones.
    """
    if not loop.masked:
        return definition(body, loop, operands)
    mask = operands.mask
    positions = jnp.zeros_like(mask, jnp.int32)
    for axis, size in enumerate(mask.shape):
        positions = positions * size + lax.broadcasted_iota(jnp.int32, mask.shape, axis)
    chosen = mask & (positions == jnp.where(mask, positions, 0).max(initial=0))

    def filled(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        example = where_rows(chosen, lax.stop_gradient(x)).sum(range(mask.ndim), keepdims=True)
        return where_rows(mask, x, jnp.where(mask.any(), example, 1))

    return definition(body, loop, operands._replace(xs=[*map(filled, operands.xs)]))
