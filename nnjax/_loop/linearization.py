"""Linearizing a step so that no product with a weight's tangent hides in a `cond` or a `scan`.

JAX linearizes all other equations. Each of those two is cut in three, as the loop around it is:

1. It runs once, and hands out its records. They are stacked for a scan's turns, and they are zero
   for a branch that is not taken.
2. The products of those records with the weights' tangents follow, as equations of the step.
3. A second `cond` or `scan` takes their results, and computes the tangents that are left.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base.source import Source
from nnjax._jaxpr.equations import (
    PLAIN_CALLS,
    Equation,
    Variable,
    flatten,
    inputs_of,
    may_not_end,
    needed,
    type_of,
    variables,
)
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._loop import inner
from nnjax._loop.records import price
from nnjax._loop.tangents import ON_THE_WAY, Derivative


def is_inexact(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def linearize(step: Step, moving: Sequence[Variable], wanted: Sequence[bool]) -> Derivative:
    """The `moving` inputs get tangents, and so do the `wanted` results that are floats."""
    d_inputs = {v: Variable(v.aval.to_tangent_aval()) for v in moving}
    primals: Known = {v: v for v in step.inputs}
    tangents, gates = dict(d_inputs), dict[Variable, Variable]()
    equations: list[Equation] = []
    kinds = step.per_row(), step.per_step()

    def traced(f: Callable[..., Any], types: Any, inputs: Any, source: Source = ()) -> Any:
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*types)
        made, results = flatten(jaxpr, inputs, source, PLAIN_CALLS)
        equations.extend(made)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def add(piece: _Piece, inputs: list[Variable], outputs: list[Variable], source: Source) -> None:
        moved = [v for v in inputs if v in tangents]
        d_moved, count = [tangents[v] for v in moved], len(equations)

        def both(values: Any, d_values: Any, flags: Any) -> Any:
            return piece(
                assign(inputs, values), assign(moved, d_values), assign(piece.gates, flags)
            )

        types = [[v.aval for v in group] for group in (inputs, d_moved, piece.gates)]
        given = [*map(primals.get, inputs), *d_moved, *piece.gates]
        results, d_results, taken = traced(both, types, given, source)
        nonzero = dataclasses.replace(step, equations=equations[count:]).dependents(d_moved)
        primals.update(assign(outputs, results))
        pairs = zip(outputs, d_results, strict=True)
        tangents.update((v, d) for v, d in pairs if nonzero.intersection(variables([d])))
        gates.update(assign(piece.gates, taken))

    def is_cut(equation: Equation) -> bool:
        return inner.is_region(equation) and not kinds[0].isdisjoint(equation.outputs)

    groups = inner.grouped(step.equations, is_cut)
    for i, group in enumerate(groups):
        made = variables(v for equation in group for v in equation.outputs)
        inputs = [v for v in inputs_of(group) if v in primals]
        later = {*inputs_of(itertools.chain(*groups[i + 1 :]))}
        read = later.union(variables(step.results))
        outputs = [v for v in made if v in read]
        later.update(variables(itertools.compress(step.results, wanted)))
        if is_cut(group[0]) and not tangents.keys().isdisjoint(inputs):
            region = _Cond if group[0].name == "cond" else _Scan
            add(region(group[0], tangents.keys(), *kinds), inputs, outputs, group[0].source)
        else:
            add(_Plain(group, outputs, later), inputs, outputs, ())

    def d_result(result: Any, is_wanted: bool) -> Any:
        if not is_wanted or not is_inexact(aval := type_of(result)):
            return None
        if isinstance(result, Variable) and result in tangents:
            return tangents[result]
        return traced(lambda: inner.zeros(aval), (), [])

    d_results = [*map(d_result, step.results, wanted)]
    results = [primals[r] if isinstance(r, Variable) else r for r in step.results]
    live = needed(equations, [*results, *d_results])
    gates = {gate: taken for gate, taken in gates.items() if gate in {*inputs_of(live)}}
    live = needed(equations, [*results, *d_results, *gates.values()])
    both = dataclasses.replace(step, equations=live, results=results)
    return Derivative(both, d_inputs, d_results, gates)


class _Piece(Protocol):
    """Some equations of a step."""

    gates: list[Variable]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> tuple[Any, Any, Any]:
        """Returns the outputs that are read, their tangents or None, and each gate's value."""


class _Plain:
    def __init__(
        self, equations: list[Equation], outputs: list[Variable], wanted: Set[Variable]
    ) -> None:
        self.gates: list[Variable] = []
        self._equations, self._outputs = equations, outputs
        self._moves = [v in wanted and is_inexact(v.aval) for v in outputs]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> tuple[Any, Any, Any]:
        def f(moved: list[Array]) -> tuple[Any, Any]:
            results = interpret(self._equations, self._outputs, values | assign([*tangents], moved))
            return _chosen(results, self._moves), results

        _, linear, results = jax.linearize(f, [values[v] for v in tangents], has_aux=True)
        return results, linear([*tangents.values()]), []


class _Cond:
    def __init__(
        self,
        equation: Equation,
        moving: Set[Variable],
        per_row: Set[Variable],
        per_step: Set[Variable],
    ) -> None:
        self._index = equation.inputs[0]
        self._branches, read = [], [v is not None for v in equation.outputs]
        for step, outer in inner.bodies(equation):
            results = [*itertools.compress(step.results, read)]
            step = dataclasses.replace(step, equations=step.needed(results), results=results)
            step = _sorted(step, inner.among(outer, per_row), inner.among(outer, per_step))
            derivative = linearize(step, inner.among(outer, moving), [True] * len(results))
            self._branches.append(_Branch(derivative, outer))
        self.gates = [gate for branch in self._branches for gate in branch.gates]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> tuple[Any, Any, Any]:
        (index,), branches = interpret([], [self._index], values), self._branches
        records = [v for branch in branches for v in branch.records]
        moves = [
            any(map(Derivative.is_tangent, (b.derivative for b in branches), d_results))
            for d_results in zip(*(b.derivative.d_results for b in branches), strict=True)
        ]

        def forward(branch: _Branch) -> tuple[Any, Any]:
            step, known = branch.derivative.step, branch.inputs(values, {})
            found = step.evaluate(step.results + branch.records, known)
            own = assign(branch.records, found[len(moves) :])
            return found[: len(moves)], [
                own[v] if v in own else inner.zeros(v.aval) for v in records
            ]

        results, found = lax.switch(index, [functools.partial(forward, b) for b in branches])
        recorded, taken = assign(records, found), []
        linear = []
        for number, branch in enumerate(branches):
            step, known = branch.derivative.step, branch.inputs(values, tangents) | gates
            own = {v: recorded[v] for v in branch.records}
            outside = step.evaluate(branch.outside, branch.gated(known) | own)
            known |= own | assign(branch.outside, outside)
            d_results = [*itertools.compress(branch.derivative.d_results, moves)]
            linear.append(functools.partial(step.evaluate, d_results, known))
            taken += [own[v] for v in branch.derivative.gates.values()]
            taken.append(jnp.clip(index, 0, len(branches) - 1) == number)
        return results, _spread(lax.switch(index, linear), moves), taken


class _Branch:
    """`outer` has the operand for each of its inputs."""

    def __init__(self, derivative: Derivative, outer: Known) -> None:
        self.derivative, self._outer = derivative, outer
        step = derivative.step
        # A `while_loop` stays in the branch, since it may never end with other values.
        loops = variables(v for e in step.equations if may_not_end(e) for v in e.outputs)
        per_row = derivative.per_row | step.dependents(loops)
        hoisted = derivative.hoistable(per_row)
        self.outside = hoisted + derivative.fixed(per_row, hoisted)
        # A product's operand is recorded even if it is an input, which may be NaN in a row that
        # takes another branch.
        kept = [v for v in derivative.operands(hoisted) if v in per_row]
        kept = variables([*kept, *derivative.gates.values()])
        found = derivative.records(per_row, self.outside, kept, {v: price(v) for v in step.xs})
        self.records = [v for v in found if v in kept or v not in outer]
        self.gates = [*derivative.gates, Variable(jax.core.ShapedArray((), bool))]

    def inputs(self, values: Known, tangents: Known) -> Known:
        return _passed_in(self.derivative, self._outer, values, tangents)

    def gated(self, known: Known) -> Known:
        """Zeroes the weights that arithmetic outside the branch reads, if no row ever takes it.

        That arithmetic may be singular, as in `cond(w > 0, lambda: jnp.log(w) * h, ...)`.
        """
        derivative, step = self.derivative, self.derivative.step
        shared = [e for e in step.needed(self.outside) if derivative.per_row.isdisjoint(e.outputs)]
        work = [v for e in shared if e.name not in ON_THE_WAY for v in e.outputs]
        read = [v for v in inputs_of(step.needed(work)) if v in known and is_inexact(v.aval)]
        gate = known[self.gates[-1]]
        return known | {v: jnp.where(gate, known[v], jnp.zeros_like(known[v])) for v in read}


class _Scan:
    def __init__(
        self,
        equation: Equation,
        moving: Set[Variable],
        per_row: Set[Variable],
        per_step: Set[Variable],
    ) -> None:
        self._scan, self._length = inner.scan_like(equation), equation.original.params["length"]
        self._read = [v is not None for v in equation.outputs]
        ((body, outer),) = inner.bodies(equation)
        self._body, self._outer = body, outer
        # A counter is the same for all rows, so the weights that it picks are too.
        others = [v for v in body.carry if not jnp.issubdtype(v.aval.dtype, jnp.integer)]
        own = body.reached(inner.among(outer, per_row) + others)
        self._counters = [v for v in body.carry if v not in own]
        step = _sorted(body, own, body.reached(inner.among(outer, per_step) + others))

        wanted = [True] * len(body.carry) + self._read[len(body.carry) :]
        moved = inner.among(outer, moving)
        while True:
            derivative = linearize(step, moved, wanted)
            moves = [*map(derivative.is_tangent, derivative.d_results)]
            if not (more := [v for v in itertools.compress(body.carry, moves) if v not in moved]):
                break
            moved += more
        self._moves = [v in moved for v in body.carry] + moves[len(body.carry) :]
        d_results = _chosen(derivative.d_results, self._moves)
        self._derivative = derivative = dataclasses.replace(derivative, d_results=d_results)
        self.gates = [*derivative.gates]

        self._per_turn = per_turn = derivative.dependents(body.carry + body.xs)
        varying = per_turn & derivative.per_row
        hoisted = [v for v in derivative.hoistable(derivative.per_row) if v in per_turn]
        self._outside = hoisted + derivative.fixed(varying, hoisted)
        kept = [v for v in derivative.operands(hoisted) if v in varying and v not in body.xs]
        # What does not change between turns is kept once for all of them.
        once = [v for v in inputs_of(derivative.step.equations) if v not in per_turn]
        given = {v: price(v) // self._length for v in once if v in derivative.per_step}
        given |= {v: price(v) for v in body.carry if v in varying}
        given |= {v: price(v) for v in body.xs if v in derivative.per_step}
        kept = variables([*kept, *derivative.gates.values()])
        found = derivative.records(varying, self._outside, kept, given)
        self._records = [v for v in found if v in kept or (v in varying and v not in body.xs)]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> tuple[Any, Any, Any]:
        derivative, body, step = self._derivative, self._body, self._derivative.step
        given = _passed_in(derivative, self._outer, values, tangents) | gates
        consts = {v: a for v, a in given.items() if v not in self._per_turn}
        d_carry, d_xs = derivative.tangents_of(body.carry), derivative.tangents_of(body.xs)
        stacked = {v: given[v] for v in body.xs + d_xs}

        def scan(carry: list[Variable], after: list[Any], ys: list[Any]) -> tuple[Any, Any]:
            known = {v for v in (*consts, *stacked) if v not in carry}
            read = {*inputs_of(step.needed(after + ys, known.union(carry))), *variables(after + ys)}
            xs = [v for v in stacked if v in read and v in known]

            def turn(before: list[Array], now: list[Array]) -> tuple[Any, Any]:
                found = step.evaluate(after + ys, consts | assign(carry + xs, before + now))
                return found[: len(carry)], found[len(carry) :]

            first = [given[v] if v in given else inner.zeros(v.aval) for v in carry]
            return self._scan(turn, first, [stacked[v] for v in xs])

        count = len(body.carry)
        last, ys = scan(body.carry, step.results[:count], step.results[count:] + self._records)
        following = [
            r for v, r in zip(body.carry, step.results, strict=False) if v in self._counters
        ]
        stacked |= assign(self._counters, scan(self._counters, following, self._counters)[1])
        stacked |= assign(self._records, ys[len(body.ys) :])

        each = [v for v in self._outside if v in self._per_turn]

        def outside(now: list[Array]) -> list[Array]:
            return step.evaluate(each, consts | assign([*stacked], now))

        stacked |= assign(each, jax.vmap(outside, axis_size=self._length)([*stacked.values()]))
        once = [v for v in derivative.read_given(stacked) if v not in self._per_turn]
        once = [v for v in once if v in self._outside or v not in derivative.tangents]
        consts |= assign(once, step.evaluate(once, consts))
        d_results = [*itertools.compress(derivative.d_results, self._moves)]
        d_last, d_ys = scan(d_carry, d_results[: len(d_carry)], d_results[len(d_carry) :])
        return (
            [*itertools.compress(last + ys, self._read)],
            [*itertools.compress(_spread(d_last + d_ys, self._moves), self._read)],
            [stacked[v] for v in derivative.gates.values()],
        )


def _sorted(body: Step, per_row: Any, per_step: Any) -> Step:
    """Sorts a body's inputs by how they differ between the outer loop's rows and steps."""
    return dataclasses.replace(
        body,
        consts=[v for v in body.inputs if v not in per_row],
        row_consts=[v for v in body.inputs if v in per_row and v not in per_step],
        carry=[],
        xs=[v for v in body.inputs if v in per_step],
    )


def _passed_in(derivative: Derivative, outer: Known, values: Known, tangents: Known) -> Known:
    """The values of a body's inputs, and of their tangents where the operands have one."""
    known = assign([*outer], interpret([], [*outer.values()], values))
    return known | {
        derivative.d_inputs[v]: tangents[outer[v]] for v in inner.among(outer, tangents)
    }


def _chosen(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value if flag else None for value, flag in zip(values, flags, strict=True)]


def _spread(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Puts the values where the flags are set, and None elsewhere."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]
