"""Linearizing a step so that no product with a weight's tangent hides in a `cond` or a `scan`.

A product such as `dW @ h` can be hoisted out of the loop only if it is one of the step's own
equations. JAX would leave it inside a linearized `cond` or inner `scan`. So each of those is cut in
three, as the loop around it is:

1. The primal `cond` or `scan` runs once, and also returns the residuals that it records.
2. The products of those residuals with the weights' tangents follow, as equations of the step.
3. A linear `cond` or `scan` takes their results, and computes the tangents that are left.

`jax.linearize` handles each run of other equations.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
from jax import Array

from nnjax._base.source import Source
from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import (
    PLAIN_CALLS,
    Atom,
    Equation,
    Variable,
    dependents,
    flatten,
    inputs_of,
    needed,
    type_of,
    variables,
)
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._jaxpr.linearity import has_nonlinear_rule
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import regions
from nnjax._loop.linear.branches import Cond
from nnjax._loop.linear.pieces import Around, Piece, PieceResults, chosen
from nnjax._loop.linear.scans import Scan
from nnjax._loop.linear.tangents import Derivative, is_inexact
from nnjax._loop.linear.writes import bind_without_repeats


def linearize(step: Step, moving: Sequence[Variable], wanted: Sequence[bool]) -> Derivative:
    """Linearizes a step with respect to its `moving` inputs.

    `wanted` has a flag for each result. A float result whose flag is set gets a tangent, which may
    be a constant zero.
    """
    d_inputs = {v: Variable(v.aval.to_tangent_aval()) for v in moving}
    new = _Equations(step.inputs, d_inputs)
    around = Around(new.tangents, step.per_row(), step.per_step())

    def is_cut(equation: Equation) -> bool:
        if equation.name == "scan" and has_nonlinear_rule(equation):
            return False  # a rule that clips must see each iteration's cotangent by itself
        return regions.is_region(equation) and any(v in around.per_row for v in equation.outputs)

    groups = regions.grouped(step.equations, is_cut)
    for i, group in enumerate(groups):
        inputs = [v for v in inputs_of(group) if v in new.primals]
        later = inputs_of(itertools.chain(*groups[i + 1 :]))
        read = {*later, *variables(step.results)}
        outputs = [v for equation in group for v in equation.outputs if v in read]
        if is_cut(first := group[0]) and any(v in new.tangents for v in inputs):
            region = (Cond if first.name == "cond" else Scan)(first, around, linearize)
            new.add(region, inputs, outputs, first.source)
        else:
            moves = {*later, *variables(itertools.compress(step.results, wanted))}
            new.add(_Plain(group, outputs, moves), inputs, outputs)

    pairs = zip(step.results, wanted, strict=True)
    d_results = [new.tangent(r) if w and is_inexact(type_of(r)) else None for r, w in pairs]
    results = interpret([], step.results, new.primals)
    read = {*inputs_of(needed(new.equations, d_results))}
    gates = {gate: taken for gate, taken in new.gates.items() if gate in read}
    equations = needed(new.equations, [*results, *d_results, *gates.values()])
    both = dataclasses.replace(step, equations=equations, results=results)
    return Derivative(both, d_inputs, d_results, gates)


class _Equations:
    """The linearized step as it is built, with the primal and tangent of each original variable."""

    def __init__(self, inputs: Sequence[Variable], d_inputs: Known) -> None:
        self.equations: list[Equation] = []
        self.primals: Known = assign(inputs, inputs)
        self.tangents = dict(d_inputs)  # a variable whose tangent is zero has no entry
        self.gates: Known = {}

    def add(
        self, piece: Piece, inputs: list[Variable], outputs: list[Variable], source: Source = ()
    ) -> None:
        """Traces a piece, appends its equations, and notes its outputs' primals and tangents."""
        moved = [v for v in inputs if v in self.tangents]
        d_moved = [self.tangents[v] for v in moved]
        count = len(self.equations)

        def both(*groups: list[Array]) -> PieceResults:
            return piece(*map(assign, (inputs, moved, piece.gates), groups))

        types = [[v.aval for v in group] for group in (inputs, d_moved, piece.gates)]
        given = [*map(self.primals.get, inputs), *d_moved, *piece.gates]
        results, d_results, taken = self._traced(both, types, given, source)
        nonzero = dependents(self.equations[count:], d_moved)
        pairs = zip(outputs, d_results, strict=True)
        self.tangents.update((v, d) for v, d in pairs if nonzero.intersection(variables([d])))
        self.primals |= assign(outputs, results)
        self.gates |= assign(piece.gates, taken)

    def tangent(self, value: Atom) -> Atom:
        """Returns the tangent of an original value, or zeros if it does not move."""
        if isinstance(value, Variable) and value in self.tangents:
            return self.tangents[value]
        return self._traced(lambda: regions.zeros(type_of(value)), [], [], ())

    def _traced(
        self,
        f: Callable[..., PyTree],
        types: Sequence[PyTree],
        inputs: Sequence[Any],
        source: Source,
    ) -> PyTree:
        """Appends the equations of `f` applied to the flat `inputs`, and returns its results."""
        jaxpr, shapes = jax.make_jaxpr(f, return_shape=True)(*types)
        equations, results = flatten(jaxpr, inputs, source, PLAIN_CALLS)
        self.equations += equations
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Plain:
    """A `Piece` of ordinary equations, which `jax.linearize` handles."""

    def __init__(
        self, equations: list[Equation], outputs: list[Variable], wanted: Set[Variable]
    ) -> None:
        self.gates: list[Variable] = []
        self._equations, self._outputs = equations, outputs
        self._moves = [v in wanted and is_inexact(v.aval) for v in outputs]

    def __call__(self, values: Known, tangents: Known, gates: Known) -> PieceResults:
        def f(moved: list[Array]) -> tuple[list[Array | None], list[Array]]:
            known = values | assign([*tangents], moved)
            results = interpret(self._equations, self._outputs, known, _bind)
            return chosen(results, self._moves), results

        _, linear, results = jax.linearize(f, [values[v] for v in tangents], has_aux=True)
        return results, linear([*tangents.values()]), []


def _bind(equation: Equation, *operands: Array) -> Sequence[Array]:
    """Binds an equation in the form that is best to differentiate.

    A `scan` of length zero is dropped, so that the weights in its body get no tangent equations.
    """
    if equation.name != "scan" or equation.original.params["length"] != 0:
        return bind_without_repeats(equation, *operands)
    ((body, _),) = regions.bodies(equation)
    ys = [regions.zeros(v.aval) for v in equation.original.outvars[len(body.carry) :]]
    return [*operands[len(body.consts) :][: len(body.carry)], *ys]
