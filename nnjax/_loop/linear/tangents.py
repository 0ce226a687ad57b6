"""A linearized step, and the analyses that find its hoistable tangents and its residuals.

The same analyses serve the loop's step, a branch of a `cond` and the body of an inner `scan`. Their
argument `varying` holds the variables that cannot simply be computed once, outside that body. For
the loop's step, those are the variables that change from step to step.
"""

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from typing import Any

import jax.numpy as jnp

from nnjax._jaxpr.equations import (
    Atom,
    Equation,
    JaxEquation,
    Shaped,
    Variable,
    inputs_of,
    type_of,
    variables,
)
from nnjax._jaxpr.products import PRODUCTS
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import records
from nnjax._loop.linear.ties import ties

READS = ("dynamic_slice", "gather")  # reads by index
# The primitives that are worth hoisting. Unlike a `cond` or a `custom_vjp`, they can be vmapped
# over all steps after they are linearized.
_LARGE = {*PRODUCTS, *READS}
# These keep every element of their operand, so the operand can be recorded in the result's place.
_REARRANGING = {"reshape", "squeeze", "transpose", "broadcast_in_dim"}
# A tangent may pass through these on its way to one of `_LARGE`, and they are hoisted with it.
ON_THE_WAY = _REARRANGING | {"convert_element_type", "slice", "split"}
# A light product has at most this many multiplications per element of its largest array.
_FEW_TERMS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """A linearized step: of a loop, or of the body of a `cond` or a `scan` inside one."""

    step: Step  # with the original's inputs and results, and the tangents' equations too
    d_inputs: dict[Variable, Variable]  # for the inputs that have a tangent
    d_results: list[Any]  # None for a result that is not a float, or whose tangent is not wanted
    # A gate is an extra boolean input: whether any row at any step takes a certain branch of a
    # `cond`. Work that is hoisted out of that branch reads it; see `branches.py`. Each gate maps to
    # its flag, the primal value that tells whether this row takes the branch at this step.
    gates: dict[Variable, Variable]

    def tangents_of(self, inputs: Iterable[Variable]) -> list[Variable]:
        return [self.d_inputs[v] for v in inputs if v in self.d_inputs]

    def dependents(self, inputs: Sequence[Variable]) -> set[Variable]:
        """Returns the variables that depend on these inputs or on their tangents."""
        return self.step.dependents([*inputs, *self.tangents_of(inputs)])

    @functools.cached_property
    def tangents(self) -> set[Variable]:
        """All variables that depend on an input's tangent. The other variables are primals."""
        return self.step.dependents(self.d_inputs.values())

    @functools.cached_property
    def per_step(self) -> set[Variable]:
        return self.dependents(self.step.carry + self.step.xs)

    @functools.cached_property
    def per_row(self) -> set[Variable]:
        return self.per_step | self.dependents(self.step.row_consts)

    def is_tangent(self, value: Atom | None) -> bool:
        """Whether the value depends on an input's tangent, unlike a primal or a constant zero."""
        return isinstance(value, Variable) and value in self.tangents

    def read_given(self, known: Iterable[Variable]) -> list[Variable]:
        """Returns the variables that are read to compute `d_results` from the `known` ones."""
        return variables([*inputs_of(self.step.needed(self.d_results, known)), *self.d_results])

    def hoistable(
        self,
        varying: Set[Variable],
        d_xs: Sequence[Variable] = (),
        staying: Container[Variable] = (),
    ) -> list[Variable]:
        """Returns the tangents that are best computed for all steps at once, outside the body.

        They are the `d_xs`, and the results of products and reads by index whose tangent operands
        are available before the loop: those that come from `d_xs` or are not `varying`. `dW @ h` is
        one, and `W @ dh` is not. Results in `staying` are left out, and so are tangents that the
        body would not read.
        """
        early = (self.tangents - varying) | set(d_xs)
        found = list(d_xs)
        for equation in self.step.equations:
            moving = self.tangents.intersection(variables(equation.inputs))
            if moving and moving <= early and not varying.isdisjoint(equation.outputs):
                if equation.name in ON_THE_WAY:
                    early.update(variables(equation.outputs))
                if equation.name in _LARGE and self._is_large(equation, varying):
                    found += [v for v in variables(equation.outputs) if v not in staying]
        read = set(self.read_given(found))
        return [v for v in found if v in read]

    def _is_large(self, equation: Equation, varying: Set[Variable]) -> bool:
        """Whether hoisting the equation repays storing its residual and its result's cotangent."""
        if equation.name != "dot_general":
            return True
        tangent, other = equation.inputs[:: 1 if self.is_tangent(equation.inputs[0]) else -1]
        if tangent in varying:
            # This is `W @ dx`, and W must be an invariant matrix. With a vector of weights, the
            # transpose is only an outer product.
            terms = records.terms(equation.original)
            size = records.elements(type_of(other).shape)
            return 1 < terms < size and varying.isdisjoint(variables([other]))
        return not _is_light(equation.original, records.elements(type_of(tangent).shape))

    def fixed(self, varying: Set[Variable], hoisted: Sequence[Variable]) -> list[Variable]:
        """Returns the tangents that the body reads besides the `hoisted`, and that do not vary.

        A bias's tangent is one. If it is broadcast, this returns the small array before the
        broadcast.
        """
        fixed = self.tangents - varying
        for equation in self.step.equations:
            if equation.name == "broadcast_in_dim":
                fixed.difference_update(equation.outputs)
        return [v for v in self.read_given([*hoisted, *fixed]) if v in fixed]

    def residuals(self, equations: Iterable[Equation]) -> list[Variable]:
        """Returns the primal values that the linear ones among these equations read."""
        linear = (e for e in equations if not self.tangents.isdisjoint(e.outputs))
        return [v for v in inputs_of(linear) if v not in self.tangents]

    def hoisted_residuals(self, hoisted: Sequence[Variable]) -> list[Variable]:
        """Returns the residuals of the `hoisted` tangents, as they are before any rearranging."""
        found = self.residuals(self.step.needed(hoisted))
        for equation in reversed(self.step.equations):
            if equation.name in _REARRANGING:
                found = [equation.inputs[0] if v is equation.outputs[0] else v for v in found]
        return variables(found)

    def records(
        self,
        varying: Set[Variable],
        outside: Sequence[Variable],
        kept: Sequence[Variable],
        given: Mapping[Variable, float],
        others: Sequence[Atom] = (),
    ) -> list[Variable]:
        """Returns the values to store, from which the body's linear equations get their residuals.

        - `outside` lists the tangents that are computed outside the body, and need nothing from
          here.
        - `kept` lists the values that are stored in any case. The result includes them.
        - `given` has the values that cannot be recomputed, each with the price of storing it.
        - `others` lists further primal values that must be stored or recomputable.
        """
        wanted = [
            v
            for v in variables(
                [*self.residuals(self.step.needed(self.d_results, outside)), *others]
            )
            if v in varying
        ]
        kept = [*kept, *(v for v in ties(self.step, wanted, kept) if v in varying)]
        equations = [e for e in self.step.needed(wanted, kept) if not varying.isdisjoint(e.outputs)]
        prices = {**given, **dict.fromkeys(kept, 0)}
        return variables([*kept, *records.cheapest_records(equations, wanted, prices)])


def is_inexact(aval: Shaped) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _is_light(product: JaxEquation, weights: int) -> bool:
    """Whether a `dot_general` is about as cheap as element-wise work.

    `weights` is the number of elements in its tangent operand. A light product is not hoisted: the
    weights' cotangent accumulates in the loop, as a bias's does.
    """
    a, b, result = (records.elements(v.aval.shape) for v in (*product.invars, *product.outvars))
    largest = max(b if a == weights else a, result)
    return weights <= largest and result * records.terms(product) <= _FEW_TERMS * largest
