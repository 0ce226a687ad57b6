"""Linearizing an inner `scan`, so that the products with the weights' tangents are outside it.

The primal scan stacks its records as extra ys. The products are vmapped over those stacks, and a
linear scan reads their results as xs. A *turn* is one iteration of the inner scan, as opposed to a
step of the outer loop.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import unmapped_aval

from nnjax._jaxpr.equations import Atom, Equation, Variable, inputs_of, variables
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._loop.linear.pieces import (
    Around,
    Linearize,
    PieceResults,
    chosen,
    passed_in,
    sorted_inputs,
    spread,
)
from nnjax._loop.linear.records import price
from nnjax._loop.linear.regions import among, bodies, scan_like, zeros


class Scan:
    """The `Piece` for an inner `scan`. The constructor plans three parts, and a call runs them."""

    def __init__(self, equation: Equation, around: Around, linearize: Linearize) -> None:
        ((body, outer),) = bodies(equation)
        self._equation, self._body, self._outer = equation, body, outer
        self._length = equation.original.params["length"]
        self._read = [v is not None for v in equation.outputs]
        # A counter is an integer in the carry that depends on no row's values. The weights that
        # it picks, as in `w[i]`, are then shared by all rows too.
        others = [v for v in body.carry if not jnp.issubdtype(v.aval.dtype, jnp.integer)]
        per_row = body.reached(among(outer, around.per_row) + others)
        self._counters = [v for v in body.carry if v not in per_row]
        step = sorted_inputs(body, per_row, body.reached(among(outer, around.per_step) + others))

        count = len(body.carry)
        moving = among(outer, around.moving)
        while True:  # until no further part of the carry gets a tangent
            derivative = linearize(step, moving, [True] * count + self._read[count:])
            moves = [*map(derivative.is_tangent, derivative.d_results)]
            if not (more := [v for v in itertools.compress(body.carry, moves) if v not in moving]):
                break
            moving += more
        self._moves = [v in moving for v in body.carry] + moves[count:]
        d_results = chosen(derivative.d_results, self._moves)
        self._derivative = derivative = dataclasses.replace(derivative, d_results=d_results)

        # A gate that guards different weights at each turn becomes a vector, with one entry a turn.
        own_weights = derivative.dependents(body.carry + body.xs) - derivative.per_row
        self._turn_gates = [g for g in derivative.gates if own_weights & derivative.dependents([g])]
        self.gates = [
            Variable(cast(ShapedArray, unmapped_aval(self._length, 0, g.aval)))
            if g in self._turn_gates
            else g
            for g in derivative.gates
        ]

        # The linear scan computes what differs both by turn and by row. The tangents in `_outside`
        # are computed before it.
        self._per_turn = derivative.dependents(body.carry + body.xs + self._turn_gates)
        self._inside = self._per_turn & derivative.per_row
        hoisted = [v for v in derivative.hoistable(derivative.per_row) if v in self._per_turn]
        self._outside = hoisted + derivative.fixed(self._inside, hoisted)
        self._records = self._records_for(hoisted)

    def _records_for(self, hoisted: list[Variable]) -> list[Variable]:
        """Returns the values that the primal scan stacks, for `hoisted` and for the linear scan."""
        derivative, body = self._derivative, self._body
        own = self._inside.difference(body.xs)
        kept = [
            *(v for v in derivative.hoisted_residuals(hoisted) if v in own),
            *derivative.gates.values(),
        ]
        # A value that is the same at every turn is stored once, so the turns share its price.
        once = (v for v in inputs_of(derivative.step.equations) if v not in self._per_turn)
        prices = {v: price(v) // self._length for v in once} | {v: price(v) for v in body.xs}
        given = {v: cost for v, cost in prices.items() if v in derivative.per_step}
        given |= {v: price(v) for v in body.carry if v in own}
        found = derivative.records(self._inside, self._outside, kept, given)
        return [v for v in found if v in kept or v in own]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> PieceResults:
        derivative, body, step = self._derivative, self._body, self._derivative.step
        given = passed_in(derivative, self._outer, values, tangents)
        given |= assign([*derivative.gates], gates.values())
        consts = {v: a for v, a in given.items() if v not in self._per_turn}
        stacked = {
            v: given[v] for v in body.xs + derivative.tangents_of(body.xs) + self._turn_gates
        }

        def scan(carry: list[Variable], results: Sequence[Atom]) -> tuple[list[Array], list[Array]]:
            """Scans the equations for `results`, the first of which are the next `carry`.

            It passes only the xs that are read, since the outer loop may have to record them.
            """
            read = variables([*inputs_of(step.needed(results, [*consts, *stacked])), *results])
            xs = [v for v in read if v in stacked]

            def turn(before: list[Array], now: list[Array]) -> tuple[list[Array], list[Array]]:
                found = step.evaluate(results, consts | assign(carry + xs, before + now))
                return found[: len(carry)], found[len(carry) :]

            first = [given[v] if v in given else zeros(v.aval) for v in carry]
            return scan_like(self._equation)(turn, first, [stacked[v] for v in xs])

        # Part 1: the primal scan. The counters get a scan of their own, which all rows share.
        last, ys = scan(body.carry, step.results + self._records)
        counted = [step.results[body.carry.index(v)] for v in self._counters]
        stacked |= assign(self._counters, scan(self._counters, counted + self._counters)[1])
        stacked |= assign(self._records, ys[len(body.ys) :])

        # Part 2: the hoisted tangents for all turns at once, and then what no turn changes.
        each = [v for v in self._outside if v in self._per_turn]

        def outside(now: list[Array]) -> list[Array]:
            return step.evaluate(each, consts | assign([*stacked], now))

        stacked |= assign(each, jax.vmap(outside, axis_size=self._length)([*stacked.values()]))
        once = [v for v in derivative.read_given(stacked) if v not in self._per_turn]
        once = [v for v in once if v in self._outside or v not in derivative.tangents]
        consts |= assign(once, step.evaluate(once, consts))

        # Part 3: the linear scan.
        d_results = [*itertools.compress(derivative.d_results, self._moves)]
        d_last, d_ys = scan(derivative.tangents_of(body.carry), d_results)
        taken = {gate: stacked[v] for gate, v in derivative.gates.items()}
        return (
            [*itertools.compress(last + ys, self._read)],
            [*itertools.compress(spread(d_last + d_ys, self._moves), self._read)],
            [a if gate in self._turn_gates else a.any(0) for gate, a in taken.items()],
        )
