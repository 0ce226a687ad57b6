"""The transpose of a `row_scan` that is linear in some operands: the same loop, backwards."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from nnjax._base.placement import varying_like
from nnjax._jaxpr.equations import Variable, variables
from nnjax._jaxpr.interpreter import assign
from nnjax._jaxpr.rewrites import widened
from nnjax._jaxpr.step import Step
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.primitive import row_scan_p
from nnjax._loop.pullback import pull_back
from nnjax._loop.roles import as_backward
from nnjax._loop.rows import over_rows
from nnjax._loop.tracing import Rows, row_scan


def _transpose_rule(cotangents: Any, *arguments: Any, body: Any, loop: Loop) -> list[Any]:
    given = loop.split([None if ad.is_undefined_primal(a) else a for a in arguments])
    step = loop.read(body)
    linear = _linear_values(step, given)
    d_last = [
        ad.instantiate_zeros(c) for v, c in zip(step.carry, cotangents, strict=False) if v in linear
    ]
    d_ys = [
        None if isinstance(c, ad.Zero) or linear.isdisjoint(variables([y])) else c
        for y, c in zip(step.ys, cotangents[loop.carry :], strict=True)
    ]
    found = assign(
        [v for v in step.inputs if v in linear], _transpose(step, loop, given, d_last, d_ys)
    )
    for i, v in enumerate(step.consts + step.row_consts):
        if v in linear:  # its cotangent is still apart for each member and row
            axes = [axis for axis, flags in enumerate(loop.members) if not flags[i]]
            axes += range(len(loop.members), given.mask.ndim - 1) if i < loop.consts else []
            found[v] = found[v].sum(axes).astype(v.aval.dtype)
    pairs = zip(step.inputs, given.inputs(), strict=True)
    return [None, *(found[v] if a is None else None for v, a in pairs)]


def _linear_values(step: Step, given: Operands) -> set[Variable]:
    """All that depends on the operands that are None."""
    return step.reached(v for v, a in zip(step.inputs, given.inputs(), strict=True) if a is None)


@for_each_member
def _transpose(
    step: Step, loop: Loop, given: Operands, d_last: list[Array], d_ys: list[Any]
) -> list[Array]:
    """Returns a cotangent for each linear input. That of a const is a sum for each row."""
    mask, linear = given.mask, _linear_values(step, given)
    fixed, carry, xs = (
        [v for v in group if v in linear]
        for group in (step.consts + step.row_consts, step.carry, step.xs)
    )
    moves = [v in linear for v in step.carry] + [d_y is not None for d_y in d_ys]
    weights = assign(step.consts, given.consts)
    others = [v for v in step.carry if v not in linear]

    def transposed(row_consts: Any, carried: Any, now: Any) -> tuple[Any, Any]:
        (sums, d_carry), (seen, d_ys) = carried, now
        known = weights | assign(step.row_consts + step.xs + others, row_consts + seen)
        given = iter(d_carry + d_ys)
        d_results = [next(given) if is_moving else None for is_moving in moves]
        # A sum in a wider type than its terms' is taken afterwards.
        in_place = {v: a for v, a in zip(fixed, sums, strict=True) if a.dtype == v.aval.dtype}
        inputs = fixed + carry + xs
        found = assign(inputs, pull_back(step, known, inputs, d_results, in_place))
        pairs = zip(fixed, sums, strict=True)
        sums = [found[v] if v in in_place else a + widened(found[v]) for v, a in pairs]
        return (sums, [found[v] for v in carry]), [found[v] for v in xs]

    def zeros() -> list[Array]:
        return [widened(jnp.zeros(v.aval.shape, v.aval.dtype)) for v in fixed]

    sums = [varying_like(mask, a) for a in over_rows(zeros, mask.any(loop.time_axis(mask)))]
    seen = given.xs + _history(step, loop, given, others)
    rows = Rows(given.row_consts, (sums, d_last), (seen, jax.tree.leaves(d_ys)))
    return jax.tree.leaves(row_scan(transposed, as_backward(loop), mask, rows))


def _history(step: Step, loop: Loop, given: Operands, carry: list[Variable]) -> list[Array]:
    """What each step sees of these parts of the carry, such as a counter, which are not linear."""
    if not carry:
        return []
    chosen, weights = [v in carry for v in step.carry], assign(step.consts, given.consts)

    def forward(row_consts: Any, before: Any, xs: Any) -> tuple[Any, Any]:
        known = weights | assign(step.row_consts + carry + step.xs, row_consts + before + xs)
        return step.evaluate([*itertools.compress(step.results, chosen)], known), before

    first = [*itertools.compress(given.carry, chosen)]
    return row_scan(forward, loop, given.mask, Rows(given.row_consts, first, given.xs))[1]


ad.primitive_transposes[row_scan_p] = _transpose_rule
