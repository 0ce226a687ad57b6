"""The transpose of a `row_scan` that is linear in some operands: the same loop, backwards."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from nnjax._base.placement import varying_like
from nnjax._jaxpr.equations import Equation, Variable, inputs_of, variables
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.rewrites import widened
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import writes
from nnjax._loop.linear.pieces import spread
from nnjax._loop.linear.pullback import pull_back
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.primitive import row_scan_p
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
    history = _History(step, [v for v in step.carry if v not in linear])

    def transposed(row_consts: Any, carried: Any, now: Any) -> tuple[Any, Any]:
        (sums, d_carry, arrays), (given_xs, d_ys, seen) = carried, now
        known, arrays = history.recall(arrays, seen)
        known |= weights | assign(step.row_consts + step.xs, row_consts + given_xs)
        d_results = spread(d_carry + d_ys, moves)
        # A sum in a wider type than its terms' is taken afterwards.
        in_place = {v: a for v, a in zip(fixed, sums, strict=True) if a.dtype == v.aval.dtype}
        inputs = fixed + carry + xs
        found = assign(inputs, pull_back(step, known, inputs, d_results, in_place))
        pairs = zip(fixed, sums, strict=True)
        sums = [found[v] if v in in_place else a + widened(found[v]) for v, a in pairs]
        return (sums, [found[v] for v in carry], arrays), [found[v] for v in xs]

    def zeros() -> list[Array]:
        return [widened(jnp.zeros(v.aval.shape, v.aval.dtype)) for v in fixed]

    sums = [varying_like(mask, a) for a in over_rows(zeros, mask.any(loop.time_axis(mask)))]
    arrays, seen = history.record(loop, given)
    rows = Rows(given.row_consts, (sums, d_last, arrays), (given.xs, jax.tree.leaves(d_ys), seen))
    (sums, d_first, _), d_xs = row_scan(transposed, as_backward(loop), mask, rows)
    return sums + d_first + d_xs


class _History:
    """Gives the backward loop the parts of the carry that are not linear, such as a counter.

    Most are stored at every step. Of a large one that a step changes in a few places, only the
    elements that it overwrites are stored. The backward loop carries it, and undoes those writes.
    """

    def __init__(self, step: Step, carry: list[Variable]) -> None:
        self._step, self._carry = step, carry
        self._writes = {v: found for v in carry if (found := writes.small_writes(step, v))}
        self._stored = [v for v in carry if v not in self._writes]

    def record(self, loop: Loop, given: Operands) -> tuple[list[Array], Any]:
        """Returns what the backward loop carries at first, and what it reads at each step."""
        step, carry = self._step, self._carry
        if not carry:
            return [], ([], [])
        chosen, weights = [v in carry for v in step.carry], assign(step.consts, given.consts)
        all_writes = [write for found in self._writes.values() for write in found]

        def forward(row_consts: Any, before: Any, xs: Any) -> tuple[Any, Any]:
            known = weights | assign(step.row_consts + carry + step.xs, row_consts + before + xs)
            after = [*itertools.compress(step.results, chosen)]
            wanted = variables([*after, *inputs_of(all_writes)])
            known |= assign(wanted, step.evaluate(wanted, known))

            def entry(write: Equation) -> tuple[Any, Array]:
                array, *at = step.evaluate([write.inputs[0], *writes.place(write)], known)
                return at, writes.overwritten(write, array, at)

            stored = [known[v] for v in self._stored]
            return step.evaluate(after, known), (stored, [*map(entry, all_writes)])

        first = [*itertools.compress(given.carry, chosen)]
        last, seen = row_scan(forward, loop, given.mask, Rows(given.row_consts, first, given.xs))
        return [last[carry.index(v)] for v in self._writes], seen

    def recall(self, carried: list[Array], seen: Any) -> tuple[Known, list[Array]]:
        """Returns the values at one step, and what the backward loop carries on."""
        known, entries = assign(self._stored, seen[0]), [*seen[1]]
        for found, array in reversed([*zip(self._writes.values(), carried, strict=True)]):
            known[found[-1].outputs[0]] = array
            for write in reversed(found):
                known[write.inputs[0]] = array = writes.undone(write, array, *entries.pop())
        return known, [known[v] for v in self._writes]


ad.primitive_transposes[row_scan_p] = _transpose_rule
