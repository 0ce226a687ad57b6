"""A step's derivative, sorted into what is recorded, what leaves the loop and what stays."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._jaxpr.equations import Equation, Variable
from nnjax._jaxpr.step import (
    PRODUCTS,
    Step,
    assign,
    contracts,
    has_product,
    inputs_of,
    run,
    variables,
)
from nnjax._loop.large_products import plain_side
from nnjax._loop.loop import Loop

# Recording one of these takes no more room than recording its operand, and saves computing it.
_WORTH_FOLLOWING = {"add", "add_any", "moving_as", "split", "slice", "logistic", "tanh"}
# These can be mapped over all steps after they are linearized, as `cond` and `custom_vjp` cannot.
_LARGE = {*PRODUCTS, "gather", "dynamic_slice"}
# A tangent may pass through these on its way to one of `_LARGE`.
_ON_THE_WAY = {
    *("convert_element_type", "reshape", "squeeze", "transpose"),
    *("broadcast_in_dim", "slice", "split"),
}


class Linearized:
    """A step together with its derivative.

    The inputs of `step` are the original's, and `d_consts`, `d_carry` and `d_xs` hold the
    tangents of those that have one. `d_results` has those of the moving results.
    """

    def __init__(
        self, body: Any, loop: Loop, moving_inputs: Sequence[bool], moving_results: Sequence[bool]
    ) -> None:
        original = Step.read(body, loop.consts, loop.carry)
        inputs = original.consts + original.carry + original.xs
        moving = [*itertools.compress(inputs, moving_inputs)]

        def both(primals: list[Array], tangents: list[Array]) -> tuple[Any, Any]:
            known = assign(inputs, primals)

            def differentiated(*moved: Array) -> tuple[list[Array], list[Array]]:
                results = run(original.equations, original.results, known | assign(moving, moved))
                return [*itertools.compress(results, moving_results)], results

            _, linear, results = jax.linearize(
                differentiated, *map(known.get, moving), has_aux=True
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
    def hoisted(self) -> list[Variable]:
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
    def plain_products(self) -> dict[Variable, tuple[Equation, Any, Any]]:
        """The hoisted products of a row's vector and a matrix's tangent, with their operands."""
        found = {}
        for equation in self.step.needed(self.hoisted):
            if (side := plain_side(equation)) is not None and equation.outputs[0] in self.hoisted:
                vector, matrix = equation.inputs[1 - side], equation.inputs[side]
                if (self.tangents - self.per_row).intersection(variables([matrix])):
                    found[equation.outputs[0]] = equation, vector, matrix
        return found

    @functools.cached_property
    def carried_weights(self) -> list[Variable]:
        """The tangents of weights that act element by element, such as biases.

        Each row carries a copy. In reverse mode their gradients add up there, and are summed
        over the batch once, so a sharded batch needs no collective at each step.
        """
        shared = [v for v in inputs_of(self.step.equations) if v not in self.per_row]
        read = self._read_by_linear_loop([*self.hoisted, *shared])
        return [v for v in read if v in self.tangents and v not in self.per_row]

    def would_carry_a_matrix(self) -> Equation | None:
        """A call, such as a `cond`, that hides a product with a weight's tangent."""
        inside = self.step.needed(self.d_results, self.hoisted + self.carried_weights)
        return next(filter(self._contracts_weights, inside), None)

    @functools.cached_property
    def operands(self) -> list[Variable]:
        """The values of each step that the hoisted tangents are computed from."""
        equations = [e for e in self.step.needed(self.hoisted) if self._is_linear(e)]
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
        read = self._read_by_linear_loop([*self.hoisted, *self.carried_weights, *kept])
        return variables([*operands, *(v for v in read if v in kept)])

    def _read_by_linear_loop(self, given: Sequence[Variable]) -> list[Variable]:
        return variables([*inputs_of(self.step.needed(self.d_results, given)), *self.d_results])

    def _is_linear(self, equation: Equation) -> bool:
        return not self.tangents.isdisjoint(equation.outputs)

    def _contracts_weights(self, equation: Equation) -> bool:
        tangents = self.tangents.intersection(variables(equation.inputs))
        return any(contracts(equation, v) for v in tangents - self.per_row)


def find_moving_results(body: Any, loop: Loop, moving_inputs: Sequence[bool]) -> list[bool]:
    """Which results get a tangent. A zero one is not safe, since 0 * inf is NaN."""
    step = Step.read(body, loop.consts, loop.carry)
    inputs = step.consts + step.carry + step.xs
    moving = set(itertools.compress(inputs, moving_inputs))
    while True:
        for equation in step.equations:
            if equation.name != "stop_gradient" and moving & {*variables(equation.inputs)}:
                moving.update(v for v in variables(equation.outputs) if is_inexact(v.aval))
        moving_results = [
            isinstance(result, Variable) and result in moving for result in step.results
        ]
        if moving.issuperset(carried := [*itertools.compress(step.carry, moving_results)]):
            return [v in moving for v in step.carry] + moving_results[loop.carry :]
        moving.update(carried)


def is_inexact(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))
