"""The transpose rule of `row_scan`, which turns a linear loop into a backward loop.

JAX calls the rule for a loop that is linear in some operands, its undefined primals. The backward
loop runs through time in the other direction, and transposes the step's linear equations at each
step. It carries the cotangent of the carry, reads the cotangents of the ys as its xs, and puts out
those of the xs as its ys. The cotangent of a linear const is a sum over all steps, so it is carried
too, as an accumulator for each row.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr
from jax.interpreters import ad

from nnjax._base.placement import varying_like
from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import Equation, Variable, inputs_of, variables
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.rewrites import widened
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import writes
from nnjax._loop.linear.pieces import spread
from nnjax._loop.linear.pullback import pull_back
from nnjax._loop.loop import Loop, MaybeZero, Operands, for_each_member
from nnjax._loop.primitive import row_scan_p
from nnjax._loop.roles import as_backward
from nnjax._loop.rows import over_rows
from nnjax._loop.tracing import Rows, row_scan


def _transpose_rule(
    cotangents: Sequence[MaybeZero], *arguments: Array | ad.UndefinedPrimal, body: Jaxpr, loop: Loop
) -> list[Array | None]:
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
        if v in linear:  # sum its cotangent over the members and rows that share it
            axes = [axis for axis, flags in enumerate(loop.members) if not flags[i]]
            axes += range(len(loop.members), given.mask.ndim - 1) if i < loop.consts else []
            found[v] = found[v].sum(axes).astype(v.aval.dtype)
    pairs = zip(step.inputs, given.inputs(), strict=True)
    return [None, *(found[v] if a is None else None for v, a in pairs)]


def _linear_values(step: Step, given: Operands) -> set[Variable]:
    """Returns the variables that depend on the linear operands, which are None in `given`."""
    return step.reached(v for v, a in zip(step.inputs, given.inputs(), strict=True) if a is None)


@for_each_member
def _transpose(
    step: Step, loop: Loop, given: Operands, d_last: list[Array], d_ys: list[Array | None]
) -> list[Array]:
    """Runs the backward loop, and returns a cotangent for each linear input, in their order.

    `d_last` has the cotangents of the linear parts of the last carry, and `d_ys` those of the ys,
    with None for zero. A const's cotangent is summed over the steps, but not yet over the rows.
    """
    mask = given.mask
    linear = _linear_values(step, given)
    fixed, carry, xs = (
        [v for v in group if v in linear]
        for group in (step.consts + step.row_consts, step.carry, step.xs)
    )
    moves = [v in linear for v in step.carry] + [d_y is not None for d_y in d_ys]
    weights = assign(step.consts, given.consts)
    history = _History(step, [v for v in step.carry if v not in linear])

    def transposed(
        row_consts: list[Array], carried: PyTree, now: PyTree
    ) -> tuple[PyTree, list[Array]]:
        sums, d_carry, arrays = carried
        given_xs, d_ys, seen = now
        known, arrays = history.recall(arrays, seen)
        known |= weights | assign(step.row_consts + step.xs, row_consts + given_xs)
        d_results = spread(d_carry + d_ys, moves)
        # `pull_back` adds to an accumulator in place, unless that is wider than its terms.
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
    """Gives the backward loop the primal parts of the carry at each step, such as a counter.

    An extra forward loop stores most of them at every step. For a large array that a step changes
    in only a few places, it stores just the elements that are overwritten. The backward loop then
    carries the array, starting from its last value, and undoes the writes one step at a time.
    """

    def __init__(self, step: Step, carry: list[Variable]) -> None:
        self._step, self._carry = step, carry
        self._writes = {v: found for v in carry if (found := writes.small_writes(step, v))}
        self._stored = [v for v in carry if v not in self._writes]

    def record(self, loop: Loop, given: Operands) -> tuple[list[Array], PyTree]:
        """Runs the forward loop. Returns the large arrays' last values, and each step's log.

        A log has the parts that are stored whole, and the indices and old elements of each write.
        """
        step, carry = self._step, self._carry
        if not carry:
            return [], ([], [])
        chosen = [v in carry for v in step.carry]
        weights = assign(step.consts, given.consts)
        all_writes = [write for found in self._writes.values() for write in found]

        def forward(
            row_consts: list[Array], before: list[Array], xs: list[Array]
        ) -> tuple[list[Array], PyTree]:
            known = weights | assign(step.row_consts + carry + step.xs, row_consts + before + xs)
            after = [*itertools.compress(step.results, chosen)]
            wanted = variables([*after, *inputs_of(all_writes)])
            known |= assign(wanted, step.evaluate(wanted, known))

            def entry(write: Equation) -> tuple[list[Array], Array]:
                array, *at = step.evaluate([write.inputs[0], *writes.place(write)], known)
                return at, writes.overwritten(write, array, at)

            stored = [known[v] for v in self._stored]
            return step.evaluate(after, known), (stored, [*map(entry, all_writes)])

        first = [*itertools.compress(given.carry, chosen)]
        last, seen = row_scan(forward, loop, given.mask, Rows(given.row_consts, first, given.xs))
        return [last[carry.index(v)] for v in self._writes], seen

    def recall(self, carried: list[Array], seen: PyTree) -> tuple[Known, list[Array]]:
        """Undoes one step's writes to the `carried` arrays, given the log `seen` for that step.

        Returns the primal values within the step, and the large arrays as they were before it.
        """
        known, entries = assign(self._stored, seen[0]), [*seen[1]]
        for found, array in reversed([*zip(self._writes.values(), carried, strict=True)]):
            known[found[-1].outputs[0]] = array
            for write in reversed(found):
                known[write.inputs[0]] = array = writes.undone(write, array, *entries.pop())
        return known, [known[v] for v in self._writes]


ad.primitive_transposes[row_scan_p] = _transpose_rule
