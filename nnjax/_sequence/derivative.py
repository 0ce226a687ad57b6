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
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from nnjax._base.equations import Equation, Variable
from nnjax._kernel.loop import (
    Loop,
    Operands,
    differentiable_definition,
    for_each_member,
    where_rows,
)
from nnjax._kernel.lowering import refuse_or_fall_back
from nnjax._kernel.primitive import row_scan, row_scan_p, row_types
from nnjax._kernel.step import (
    PRODUCTS,
    Step,
    assign,
    contracts,
    has_product,
    inputs_of,
    over_rows,
    run,
    variables,
)

# The result of one of these takes no more room than its costly operand, and saves more work.
_WORTH_FOLLOWING = {"add", "add_any", "split", "slice", "logistic", "tanh"}
# These can be mapped over all steps after they are linearized, as `cond` and `custom_vjp` cannot.
_LARGE = {*PRODUCTS, "gather", "dynamic_slice"}
_ON_THE_WAY = {
    "convert_element_type",
    "reshape",
    "squeeze",
    "transpose",
    "broadcast_in_dim",
    "slice",
    "split",
}


class Linearized:
    """A step together with its derivative.

    The inputs of `step` are the original's, and `d_consts`, `d_carry` and `d_xs` hold the
    tangents of those that have one. `d_results` has those of the results that `move`.
    """

    def __init__(self, body: Any, loop: Loop, moves: Sequence[bool], move: Sequence[bool]) -> None:
        original = Step.read(body, loop.consts, loop.carry)
        inputs = original.consts + original.carry + original.xs
        moving = [v for v, does in zip(inputs, moves, strict=True) if does]

        def both(primals: list[Array], tangents: list[Array]) -> tuple[Any, Any]:
            known = assign(inputs, primals)

            def moving_results(*moved: Array) -> tuple[list[Array], list[Array]]:
                results = run(original.equations, original.results, known | assign(moving, moved))
                return [*itertools.compress(results, move)], results

            _, linear, results = jax.linearize(
                moving_results, *map(known.get, moving), has_aux=True
            )
            return results, linear(*tangents)

        types = [v.aval for v in inputs], [v.aval.to_tangent_aval() for v in moving]
        step = Step.read(jax.make_jaxpr(both)(*types), loop.consts, loop.carry)
        count, known = len(original.xs), len(original.results)
        tangent = dict(zip(moving, step.xs[count:], strict=True))
        self.step = dataclasses.replace(step, xs=step.xs[:count], results=step.results[:known])
        self.d_results = step.results[known:]
        self.d_consts, self.d_carry, self.d_xs = (
            [tangent[v] for v in group if v in tangent]
            for group in (original.consts, original.carry, original.xs)
        )
        self.tangents = step.dependents(tangent.values())
        self.per_row = step.dependents(self.step.carry + self.step.xs + self.d_carry + self.d_xs)

    @functools.cached_property
    def streams(self) -> list[Variable]:
        """The tangents that are computed for all steps at once, and that the linear loop reads."""
        early, found = (self.tangents - self.per_row) | set(self.d_xs), list(self.d_xs)
        for equation in self.step.equations:
            moving = self.tangents.intersection(variables(equation.inputs))
            if moving and moving <= early and not self.per_row.isdisjoint(equation.outputs):
                if equation.name in _ON_THE_WAY:
                    early.update(variables(equation.outputs))
                if equation.name in _LARGE:
                    found += variables(equation.outputs)
        read = self._read_by_linear_loop(found)
        return [v for v in found if v in read]

    @functools.cached_property
    def riders(self) -> list[Variable]:
        """The tangents of weights that act element by element, such as biases.

        Each row carries a copy. In reverse mode their gradients add up there, and are summed
        over the batch once, so a sharded batch needs no collective at each step.
        """
        shared = [v for v in inputs_of(self.step.equations) if v not in self.per_row]
        read = self._read_by_linear_loop([*self.streams, *shared])
        return [v for v in read if v in self.tangents and v not in self.per_row]

    def would_carry_a_matrix(self) -> Equation | None:
        """A call, such as a `cond`, that hides a product with a weight's tangent."""
        inside = self.step.needed(self.d_results, self.streams + self.riders)
        return next(filter(self._contracts_weights, inside), None)

    @functools.cached_property
    def operands(self) -> list[Variable]:
        """The values of each step that the streams are computed from."""
        equations = [e for e in self.step.needed(self.streams) if self._is_linear(e)]
        return [v for v in inputs_of(equations) if v in self.per_row and v not in self.tangents]

    @functools.cached_property
    def records(self) -> list[Variable]:
        """What the first loop keeps of each step. The rest is computed again from it."""
        step, costly = self.step, set[Variable]()
        for equation in step.equations:
            follows = equation.name in _WORTH_FOLLOWING
            if has_product(equation) or (follows and costly & {*variables(equation.inputs)}):
                costly.update(self.per_row.intersection(equation.outputs) - self.tangents)
        remembered = step.dependents([*step.carry, *costly])
        operands = [v for v in self.operands if v in remembered]
        kept = {*step.carry, *costly, *operands}
        read = self._read_by_linear_loop([*self.streams, *self.riders, *kept])
        return variables([*operands, *(v for v in read if v in kept)])

    def _read_by_linear_loop(self, given: Sequence[Variable]) -> list[Variable]:
        return variables([*inputs_of(self.step.needed(self.d_results, given)), *self.d_results])

    def _is_linear(self, equation: Equation) -> bool:
        return not self.tangents.isdisjoint(equation.outputs)

    def _contracts_weights(self, equation: Equation) -> bool:
        tangents = self.tangents.intersection(variables(equation.inputs))
        return any(contracts(equation, v) for v in tangents - self.per_row)


@for_each_member
def _jvp(
    body: Any, loop: Loop, primals: Operands, tangents: Operands, *, move: Sequence[bool]
) -> tuple[Any, Any]:
    """Returns the results, and the tangents of those that `move`. None stands for zero."""
    mask, consts, carry, xs = primals
    parts = Linearized(body, loop, [t is not None for t in tangents.flat()[1:]], move)
    if equation := parts.would_carry_a_matrix():
        cause = f"a weight's gradient is formed inside {equation.name}"
        refuse_or_fall_back(loop, cause, equation.source)
        return _jvp_of_definition(body, loop, primals, tangents, move)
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

    def large_products(included: Array, seen: list[Array], d_xs: list[Array]) -> list[Array]:
        known = d_weights | assign(seen_names + parts.d_xs, seen + d_xs)
        if loop.masked:
            # Padding may hold NaN, and 0 * NaN would spoil the weights' gradients.
            inputs = [v for v in parts.operands if v not in parts.records]
            known |= assign(inputs, where_rows(included, step.evaluate(inputs, known)))
        return step.evaluate(parts.streams, known)

    def linear(carried: tuple[Any, Any], now: tuple[Any, Any]) -> tuple[Any, Any]:
        (d_carry, riders), (seen, streams) = carried, now
        names = parts.d_carry + parts.riders + seen_names + parts.streams
        known = weights | assign(names, d_carry + riders + seen + streams)
        d_results = step.evaluate(parts.d_results, known)
        return (d_results[: len(d_carry)], riders), d_results[len(d_carry) :]

    streams = over_rows(large_products, mask, mask, seen, d_xs)
    shared = step.evaluate(parts.riders, d_weights)
    riders = over_rows(lambda: shared, mask.any(loop.time_axis(mask)))
    (d_last, _), d_ys = row_scan(linear, loop, mask, (d_carry, riders), (seen, streams))
    return last + ys, d_last + d_ys


def _jvp_of_definition(
    body: Any, loop: Loop, primals: Operands, tangents: Operands, move: Sequence[bool]
) -> Any:
    moving = {i: t for i, t in enumerate(tangents.flat()) if t is not None}

    def moving_results(moved: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        operands = [moved.get(i, a) for i, a in enumerate(primals.flat())]
        results = differentiable_definition(body, loop, loop.split(operands))
        return [*itertools.compress(results, move)], results

    at = {i: primals.flat()[i] for i in moving}
    _, d_results, results = jax.jvp(moving_results, (at,), (moving,), has_aux=True)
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


def _moving_results(body: Any, loop: Loop, tangents: Operands) -> list[bool]:
    """Which results get a tangent. One of zeros is not harmless: it meets infinite slopes."""
    step = Step.read(body, loop.consts, loop.carry)
    inputs = step.consts + step.carry + step.xs
    moving = {v for v, t in zip(inputs, tangents.flat()[1:], strict=True) if t is not None}
    while True:
        for equation in step.equations:
            if equation.name != "stop_gradient" and moving & {*variables(equation.inputs)}:
                moving.update(v for v in variables(equation.outputs) if _is_inexact(v.aval))
        move = [isinstance(result, Variable) and result in moving for result in step.results]
        if moving.issuperset(carried := [*itertools.compress(step.carry, move)]):
            return [v in moving for v in step.carry] + move[loop.carry :]
        moving.update(carried)


def _is_inexact(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _jvp_rule(primals: Any, tangents: Any, *, body: Any, loop: Loop) -> tuple[Any, Any]:
    operands = loop.split(primals)
    given = loop.split(
        [
            t if _is_inexact(jax.typeof(a)) and not isinstance(t, ad.Zero) else None
            for a, t in zip(primals, tangents, strict=True)
        ]
    )
    move = _moving_results(body, loop, given)
    if any(move):
        d_carry = [
            jnp.zeros_like(a) if t is None and moves else t
            for a, t, moves in zip(operands.carry, given.carry, move, strict=False)
        ]
        results, found = _jvp(body, loop, operands, given._replace(carry=d_carry), move=move)
    else:
        results, found = row_scan_p.bind(*primals, body=body, loop=loop), []
    found = iter(found)
    return results, [
        next(found) if moves else ad.Zero(jax.typeof(a).to_tangent_aval())
        for a, moves in zip(results, move, strict=True)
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
