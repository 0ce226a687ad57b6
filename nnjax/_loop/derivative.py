"""The derivative of `row_scan`, for any step.

Differentiating a scan in the ordinary way adds up a full-size weight gradient at every
step. The rule here linearizes the step, and cuts the result in three:

1. The loop runs once, and records what would be costly to compute again.
2. The products with the weights' tangents do not depend on the carry's tangent, so they
   become a few large products over all steps, outside any loop.
3. A second loop carries the linear recurrence that is left.

Both loops are `row_scan`s, and so is the transpose of the second. One rule therefore serves
both modes and every order, and the kernel runs them all.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from nnjax._jaxpr.step import Step, assign, over_rows
from nnjax._loop import large_products
from nnjax._loop.linearized import Linearized, find_moving_results, is_inexact
from nnjax._loop.loop import (
    Loop,
    Operands,
    differentiable_definition,
    for_each_member,
    where_rows,
)
from nnjax._loop.lowering import refuse_or_fall_back
from nnjax._loop.primitive import row_scan, row_scan_p, row_types


@for_each_member
def _jvp(
    body: Any, loop: Loop, primals: Operands, tangents: Operands, *, moving_results: Sequence[bool]
) -> tuple[Any, Any]:
    """Returns the results, and the tangents of the moving ones. None stands for zero."""
    mask, consts, carry, xs = primals
    parts = Linearized(body, loop, _moving(tangents), moving_results)
    if equation := parts.would_carry_a_matrix():
        cause = f"a weight's gradient is formed inside {equation.name}"
        refuse_or_fall_back(loop, cause, equation.source)
        return _jvp_of_definition(body, loop, primals, tangents, moving_results)
    step, (_, d_consts, d_carry, d_xs) = parts.step, map(jax.tree.leaves, tangents)
    weights = assign(step.consts, consts)
    d_weights = weights | assign(parts.d_consts, d_consts)

    def forward(carry: list[Array], xs: list[Array]) -> tuple[Any, Any]:
        known = weights | assign(step.carry + step.xs, carry + xs)
        results = step.evaluate(step.results + parts.records, known)
        return results[: loop.carry], results[loop.carry :]

    last, outputs = row_scan(forward, loop, mask, carry, xs)
    count = len(outputs) - len(parts.records)
    ys, seen, seen_names = outputs[:count], xs + outputs[count:], step.xs + parts.records

    by_xla = loop.implementation == "scan" or any(jax.typeof(mask).sharding.spec)
    plain = {} if by_xla else parts.plain_products

    def hoisted_or_vectors(included: Array, seen: list[Array], d_xs: list[Array]) -> list[Array]:
        known = d_weights | assign(seen_names + parts.d_xs, seen + d_xs)
        if loop.masked:
            # Padding may hold NaN, and 0 * NaN would spoil the weights' gradients.
            inputs = [v for v in parts.operands if v not in parts.records]
            known |= assign(inputs, where_rows(included, step.evaluate(inputs, known)))
        return step.evaluate([plain[v][1] if v in plain else v for v in parts.hoisted], known)

    def linear(carried: tuple[Any, Any], now: tuple[Any, Any]) -> tuple[Any, Any]:
        (d_carry, carried_weights), (seen, hoisted) = carried, now
        names = parts.d_carry + parts.carried_weights + seen_names + parts.hoisted
        known = weights | assign(names, d_carry + carried_weights + seen + hoisted)
        d_results = step.evaluate(parts.d_results, known)
        return (d_results[: len(d_carry)], carried_weights), d_results[len(d_carry) :]

    found = assign(parts.hoisted, over_rows(hoisted_or_vectors, mask, mask, seen, d_xs))
    for v, (equation, _, matrix) in plain.items():
        found[v] = large_products.multiply(equation, found[v], *step.evaluate([matrix], d_weights))
    hoisted = [*found.values()]
    shared = step.evaluate(parts.carried_weights, d_weights)
    carried_weights = over_rows(lambda: shared, mask.any(loop.time_axis(mask)))
    (d_last, _), d_ys = row_scan(linear, loop, mask, (d_carry, carried_weights), (seen, hoisted))
    return last + ys, d_last + d_ys


def _jvp_of_definition(
    body: Any, loop: Loop, primals: Operands, tangents: Operands, moving_results: Sequence[bool]
) -> Any:
    moving = {i: t for i, t in enumerate(tangents.flat()) if t is not None}

    def differentiated(moved: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        operands = [moved.get(i, a) for i, a in enumerate(primals.flat())]
        results = differentiable_definition(body, loop, loop.split(operands))
        return [*itertools.compress(results, moving_results)], results

    at = {i: primals.flat()[i] for i in moving}
    _, d_results, results = jax.jvp(differentiated, (at,), (moving,), has_aux=True)
    return results, d_results


@for_each_member
def _transpose(
    body: Any, loop: Loop, operands: Operands, d_last: list[Array], d_ys: list[Any]
) -> tuple[Any, Any]:
    """The same loop in the other direction. The carry is linear, as are the xs that are None."""
    mask, consts, _, xs = operands
    step = Step.read(body, loop.consts, loop.carry)
    unknown = [v for v, x in zip(step.xs, xs, strict=True) if x is None]
    ys = [y for y, d_y in zip(step.results[loop.carry :], d_ys, strict=True) if d_y is not None]

    def transposed(d_carry: list[Array], now: tuple[Any, Any]) -> tuple[Any, Any]:
        xs, d_ys = now

        def linear(carry: list[Array], moved: list[Array]) -> list[Array]:
            known = assign(step.consts + step.carry + step.xs, consts + carry + xs)
            return step.evaluate(step.results[: loop.carry] + ys, known | assign(unknown, moved))

        types = row_types(d_carry, 0), [v.aval for v in unknown]
        return jax.linear_transpose(linear, *types)(d_carry + d_ys)

    backward = dataclasses.replace(loop, reverse=not loop.reverse)
    return row_scan(transposed, backward, mask, d_last, (xs, jax.tree.leaves(d_ys)))


def _moving(tangents: Operands) -> list[bool]:
    return [t is not None for t in tangents.flat()[1:]]


def _jvp_rule(primals: Any, tangents: Any, *, body: Any, loop: Loop) -> tuple[Any, Any]:
    operands = loop.split(primals)
    given = loop.split(
        [
            t if is_inexact(jax.typeof(a)) and not isinstance(t, ad.Zero) else None
            for a, t in zip(primals, tangents, strict=True)
        ]
    )
    moving_results = find_moving_results(body, loop, _moving(given))
    if any(moving_results):
        d_carry = [
            jnp.zeros_like(a) if t is None and moves else t
            for a, t, moves in zip(operands.carry, given.carry, moving_results, strict=False)
        ]
        results, found = _jvp(
            body, loop, operands, given._replace(carry=d_carry), moving_results=moving_results
        )
    else:
        results, found = row_scan_p.bind(*primals, body=body, loop=loop), []
    found = iter(found)
    return results, [
        next(found) if moves else ad.Zero(jax.typeof(a).to_tangent_aval())
        for a, moves in zip(results, moving_results, strict=True)
    ]


def _transpose_rule(cotangents: Any, *arguments: Any, body: Any, loop: Loop) -> list[Any]:
    operands = loop.split([None if ad.is_undefined_primal(a) else a for a in arguments])
    if any(a is None for a in operands.consts):
        raise NotImplementedError("A recurrence cannot be transposed in its weights. Use jax.vjp.")
    d_last = [*map(ad.instantiate_zeros, cotangents[: loop.carry])]
    d_ys = [None if isinstance(c, ad.Zero) else c for c in cotangents[loop.carry :]]
    d_carry, d_xs = _transpose(body, loop, operands, d_last, d_ys)
    found = iter(d_xs)
    return Operands(
        None,
        [None] * loop.consts,
        [d if a is None else None for a, d in zip(operands.carry, d_carry, strict=True)],
        [next(found) if x is None else None for x in operands.xs],
    ).flat()


ad.primitive_jvps[row_scan_p] = _jvp_rule
ad.primitive_transposes[row_scan_p] = _transpose_rule
