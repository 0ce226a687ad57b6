"""Linearizing a `cond`, so that the products with the weights' tangents are outside it.

The primal `cond` also returns the records of every branch, with zeros for the branches that are not
taken. The products of all branches follow, unconditionally, and a linear `cond` reads them. Because
of the zeros, a branch adds nothing to a weight's gradient where it is not taken.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.equations import Atom, Equation, Variable, may_not_end, variables
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._loop.linear.pieces import (
    Around,
    Linearize,
    PieceResults,
    passed_in,
    sorted_inputs,
    spread,
)
from nnjax._loop.linear.records import price
from nnjax._loop.linear.regions import among, bodies, zeros
from nnjax._loop.linear.tangents import ON_THE_WAY, READS, Derivative, is_inexact


class Cond:
    """The `Piece` for a `cond`. The constructor plans three parts, and a call runs them."""

    def __init__(self, equation: Equation, around: Around, linearize: Linearize) -> None:
        self._index = equation.inputs[0]
        self._branches: list[_Branch] = []
        read = [v is not None for v in equation.outputs]
        for body, outer in bodies(equation):
            results = [*itertools.compress(body.results, read)]
            body = dataclasses.replace(body, equations=body.needed(results), results=results)
            body = sorted_inputs(body, among(outer, around.per_row), among(outer, around.per_step))
            derivative = linearize(body, among(outer, around.moving), [True] * len(results))
            self._branches.append(_Branch(derivative, outer))
        flags = ([*map(b.derivative.is_tangent, b.derivative.d_results)] for b in self._branches)
        self._moves = [*map(any, zip(*flags, strict=True))]
        self.gates = [gate for b in self._branches for gate in (*b.derivative.gates, b.gate)]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> PieceResults:
        (index,) = interpret([], [self._index], values)
        branches = self._branches
        records = [v for branch in branches for v in branch.records]
        count = len(self._moves)

        def forward(branch: _Branch) -> tuple[list[Array], list[Array]]:
            step, known = branch.derivative.step, branch.inputs(values, {})
            found = step.evaluate(step.results + branch.records, known)
            own = assign(branch.records, found[count:])
            return found[:count], [own[v] if v in own else zeros(v.aval) for v in records]

        results, found = lax.switch(index, [functools.partial(forward, b) for b in branches])
        recorded, linear, taken = assign(records, found), [], []
        for number, branch in enumerate(branches):
            step, known = branch.derivative.step, branch.inputs(values, tangents) | gates
            outside = step.evaluate(branch.outside, branch.gated(known) | recorded)
            known |= recorded | assign(branch.outside, outside)
            d_results = [*itertools.compress(branch.derivative.d_results, self._moves)]
            linear.append(functools.partial(step.evaluate, d_results, known))
            taken += [recorded[v] for v in branch.derivative.gates.values()]
            taken.append(jnp.clip(index, 0, len(branches) - 1) == number)
        return results, spread(lax.switch(index, linear), self._moves), taken


class _Branch:
    """One linearized branch. `outer` maps its inputs to the operands of the `cond`.

    `outside` lists the tangents that are computed before the linear `cond`, `records` the values
    that the primal `cond` returns for this branch, and `gate` tells whether any row ever takes it.
    """

    def __init__(self, derivative: Derivative, outer: Known) -> None:
        self.derivative, self._outer = derivative, outer
        step = derivative.step
        self.gate = Variable(jax.core.ShapedArray((), bool))
        # A `while_loop` stays in the branch, since it may never end with other values.
        loops = variables(v for e in step.equations if may_not_end(e) for v in e.outputs)
        inside = derivative.per_row | step.dependents(loops)
        hoisted = derivative.hoistable(inside)
        self.outside = hoisted + derivative.fixed(inside, hoisted)
        # A hoisted product's residual is recorded even if it is an input. The input may be NaN in
        # a row that takes another branch, whereas the record is zero there.
        kept = [
            *(v for v in derivative.hoisted_residuals(hoisted) if v in inside),
            *derivative.gates.values(),
        ]
        found = derivative.records(inside, self.outside, kept, {v: price(v) for v in step.xs})
        self.records = [v for v in found if v in kept or v not in outer]

    def inputs(self, values: Known, tangents: Known) -> Known:
        return passed_in(self.derivative, self._outer, values, tangents)

    def gated(self, known: Known) -> Known:
        """Returns `known`, with zeros for the weights of hoisted arithmetic if the gate is False.

        The arithmetic may be singular just when no row takes the branch, as in
        `cond(w > 0, lambda: jnp.log(w) * h, ...)`. The `where` on the weight then keeps the NaN out
        of its gradient.
        """
        step, per_row = self.derivative.step, self.derivative.per_row
        read, computed = list[Variable](), set[Variable]()
        for equation in step.needed(self.outside):
            inputs, outputs = map(_floats, (equation.inputs, equation.outputs))
            only_moves = equation.name in (*ON_THE_WAY, *READS) and computed.isdisjoint(inputs)
            if outputs and per_row.isdisjoint(outputs) and not only_moves:
                read += [v for v in inputs if v not in computed and v not in read]
                computed.update(outputs)
        gate, values = known[self.gate], step.evaluate(read, known)
        return known | assign(read, (jnp.where(gate, a, jnp.zeros_like(a)) for a in values))


def _floats(values: Iterable[Atom | None]) -> list[Variable]:
    return [v for v in variables(values) if is_inexact(v.aval)]
