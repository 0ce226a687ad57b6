"""A step's derivative, sorted into what is recorded, what leaves the loop and what stays."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base.source import Source
from nnjax._jaxpr.equations import Equation, Variable, bytes_in, holds, inputs_of, variables
from nnjax._jaxpr.interpreter import assign, interpret
from nnjax._jaxpr.linearity import has_nonlinear_rule
from nnjax._jaxpr.products import PRODUCTS, contracts, has_product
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

    The inputs of `step` are the original's, and `d_consts`, `d_row_consts`, `d_carry` and `d_xs`
    hold the tangents of those that have one. `d_results` has those of the moving results.
    """

    def __init__(
        self, body: Any, loop: Loop, moving_inputs: Sequence[bool], moving_results: Sequence[bool]
    ) -> None:
        original = loop.read(body)
        inputs = original.inputs
        # A chunk of the loop may have a mask even without this, but it then hides real inputs.
        self.has_padding = loop.masked
        self._has_checkpoint = holds(body.eqns, {"remat2"})
        moving = [*itertools.compress(inputs, moving_inputs)]

        def both(primals: list[Array], tangents: list[Array]) -> tuple[Any, Any]:
            known = assign(inputs, primals)

            def differentiated(*moved: Array) -> tuple[list[Array], list[Array]]:
                known_now = known | assign(moving, moved)
                results = interpret(original.equations, original.results, known_now)
                return [*itertools.compress(results, moving_results)], results

            _, linear, results = jax.linearize(
                differentiated, *map(known.get, moving), has_aux=True
            )
            return results, linear(*tangents)

        types = [v.aval for v in inputs], [v.aval.to_tangent_aval() for v in moving]
        step = loop.read(jax.make_jaxpr(both)(*types))
        count, known = len(original.xs), len(original.results)
        tangent = dict(zip(moving, step.xs[count:], strict=True))
        self.step = dataclasses.replace(step, xs=step.xs[:count], results=step.results[:known])
        self.d_results = step.results[known:]
        self.d_consts, self.d_row_consts, self.d_carry, self.d_xs = (
            [tangent[v] for v in group if v in tangent]
            for group in (original.consts, original.row_consts, original.carry, original.xs)
        )
        self.tangents = step.dependents(tangent.values())
        self.per_step = step.dependents(self.step.carry + self.step.xs + self.d_carry + self.d_xs)
        self.per_row = self.per_step | step.dependents(step.row_consts + self.d_row_consts)

        # The equations in which a `custom_vjp` may act on weights alone.
        weights = original.dependents(moving) - original.per_step()
        self._on_weights = [
            e
            for e in original.equations
            if not weights.isdisjoint(e.outputs)
            or (e.name != "custom_vjp_call" and not weights.isdisjoint(variables(e.inputs)))
        ]

    def obstacle(self) -> tuple[str, Source] | None:
        """What keeps the weights' gradients from being formed outside the loop, if anything."""
        for equation in filter(has_nonlinear_rule, self._on_weights):
            return "a custom_vjp must see a weight's gradient at each step", equation.source
        for equation in self.step.needed(self.d_results, self.hoisted + self.fixed_tangents):
            # A call, such as a `cond`, may hide a product with a weight's tangent.
            weights = self.tangents.intersection(variables(equation.inputs)) - self.per_row
            if any(contracts(equation, v) for v in weights):
                return f"a weight's gradient is formed inside {equation.name}", equation.source
        return None

    @functools.cached_property
    def hoisted(self) -> list[Variable]:
        """The tangents that are computed for all steps at once, and that the linear loop reads."""
        early, found = (self.tangents - self.per_step) | set(self.d_xs), list(self.d_xs)
        for equation in self.step.equations:
            moving = self.tangents.intersection(variables(equation.inputs))
            if moving and moving <= early and not self.per_step.isdisjoint(equation.outputs):
                if equation.name in _ON_THE_WAY:
                    early.update(variables(equation.outputs))
                if equation.name in _LARGE:
                    found += variables(equation.outputs)
        read = set(self._read_by_linear_loop(found))
        return [v for v in found if v in read]

    @functools.cached_property
    def plain_products(self) -> dict[Variable, tuple[Equation, Any, Any]]:
        """The hoisted products of a row's vector and a matrix's tangent, with their operands."""
        found, shared = {}, self.tangents - self.per_row
        for equation in self.step.needed(self.hoisted):
            if (side := plain_side(equation)) is not None and equation.outputs[0] in self.hoisted:
                vector, matrix = equation.inputs[1 - side], equation.inputs[side]
                if shared.intersection(variables([matrix])):
                    found[equation.outputs[0]] = equation, vector, matrix
        return found

    @functools.cached_property
    def fixed_tangents(self) -> list[Variable]:
        """The tangents that the linear loop reads unchanged at every step, such as a bias's.

        Each row has a copy. In reverse mode their gradients add up for each row, and are summed
        over the batch once, so a sharded batch needs no collective at each step.
        """
        fixed = self.tangents - self.per_step
        return [v for v in self._read_by_linear_loop([*self.hoisted, *fixed]) if v in fixed]

    @functools.cached_property
    def records(self) -> list[Variable]:
        """What the first loop keeps of each step. The rest is computed again from it."""
        step, costly = self.step, set[Variable]()
        for equation in step.equations:
            follows = equation.name in _WORTH_FOLLOWING
            if has_product(equation) or (follows and costly & {*variables(equation.inputs)}):
                costly.update(self.per_step.intersection(equation.outputs) - self.tangents)
        remembered = step.dependents([*step.carry, *costly])
        if self.has_padding:
            # Outside the loop, arithmetic on the padding would reach the gradients.
            others = (e for e in step.equations if e.name not in _ON_THE_WAY)
            remembered |= step.dependents(self.per_step & {v for e in others for v in e.outputs})
        operands = [v for v in self._factors(step.needed(self.hoisted)) if v in remembered]
        kept = {*step.carry, *costly, *operands}
        read = self._read_by_linear_loop([*self.hoisted, *self.fixed_tangents, *kept])
        return min(
            variables([*operands, *(v for v in read if v in kept)]), self._residuals, key=_bytes
        )

    @functools.cached_property
    def inputs_outside(self) -> list[Variable]:
        """The xs and their tangents that the hoisted tangents are computed from."""
        read = inputs_of(self.step.needed(self.hoisted, self.records))
        return [v for v in read if v in {*self.step.xs, *self.d_xs}]

    @functools.cached_property
    def copied_bytes(self) -> int:
        """What the weights' `fixed_tangents` take for each row, beyond the size of its carry."""
        shared = [v for v in self.fixed_tangents if v not in self.per_row]
        return 2 * (_bytes(shared) - _bytes(self.step.carry))  # going into a loop, and coming out

    @functools.cached_property
    def forward_bytes(self) -> int:
        """What forward mode stores for a row at a step. A `lax.scan` would store nothing."""
        return _bytes([*self.records, *(v for v in self.hoisted if v not in self.d_xs)])

    @functools.cached_property
    def excess_bytes(self) -> int:
        """What reverse mode stores for a row at a step, beyond twice what a `lax.scan` stores."""
        # Terms of one sum have the same cotangent, which is stored once.
        sums: dict[Variable, Any] = {}
        readers = Counter(v for e in self.step.equations for v in variables(e.inputs))
        for e in reversed(self.step.equations):
            if e.name in ("add", "add_any"):
                total = sums.get(e.outputs[0], e.outputs[0])
                sums |= {v: total for v in variables(e.inputs) if readers[v] == 1}
        cotangents = {sums.get(v, v) for v in self.hoisted if v not in self.d_xs}
        # With a `jax.checkpoint` in the step, a scan may store no more than the carry.
        theirs = self.step.carry if self._has_checkpoint else self._residuals
        return _bytes([*self.records, *cotangents]) - 2 * _bytes(theirs)

    @functools.cached_property
    def _residuals(self) -> list[Variable]:
        """What JAX keeps of each step when it differentiates a scan."""
        return [v for v in self._factors(self.step.needed(self.d_results)) if v not in self.step.xs]

    def _factors(self, equations: Sequence[Equation]) -> list[Variable]:
        """The values of each step that the linear ones among these equations read."""
        linear = (e for e in equations if not self.tangents.isdisjoint(e.outputs))
        return [v for v in inputs_of(linear) if v in self.per_step and v not in self.tangents]

    def _read_by_linear_loop(self, given: Sequence[Variable]) -> list[Variable]:
        return variables([*inputs_of(self.step.needed(self.d_results, given)), *self.d_results])


def _bytes(values: Sequence[Variable]) -> int:
    """A symbolic size counts for nothing."""
    return bytes_in(v for v in values if not jax.export.is_symbolic_dim(v.aval.size))


def find_moving_results(body: Any, loop: Loop, moving_inputs: Sequence[bool]) -> list[bool]:
    """Which results get a tangent. A zero one is not safe, since 0 * inf is NaN."""
    step = loop.read(body)
    moving = set(itertools.compress(step.inputs, moving_inputs))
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
