"""A step's equations together with those of its tangents, and what can be told from them."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from typing import Any

import jax.numpy as jnp

from nnjax._jaxpr.equations import Equation, Variable, inputs_of, type_of, variables
from nnjax._jaxpr.products import PRODUCTS
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import records
from nnjax._loop.linear.ties import ties

READS = ("dynamic_slice", "gather")
# These can be mapped over all steps after they are linearized, as `cond` and `custom_vjp` cannot.
_LARGE = {*PRODUCTS, *READS}
# These keep every element of their operand, so the operand can be recorded in the result's place.
_REARRANGING = {"reshape", "squeeze", "transpose", "broadcast_in_dim"}
# A tangent may pass through these on its way to one of `_LARGE`.
ON_THE_WAY = _REARRANGING | {"convert_element_type", "slice", "split"}
_FEW_TERMS = 8  # for each element of a product's largest operand or result


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """Of a loop's step, or of the body of a `cond` or a `scan` inside one."""

    step: Step  # with the original's inputs and results, and the tangents' equations too
    d_inputs: dict[Variable, Variable]  # for the inputs that have a tangent
    d_results: list[Any]  # None for a result that is not a float, or whose tangent is not wanted
    # More inputs, which only work on the weights' tangents reads. Each tells whether any row ever
    # takes a certain branch, and maps to the value that tells it for one row at one step.
    gates: dict[Variable, Variable]

    def tangents_of(self, inputs: Iterable[Variable]) -> list[Variable]:
        return [self.d_inputs[v] for v in inputs if v in self.d_inputs]

    def dependents(self, inputs: Sequence[Variable]) -> set[Variable]:
        """All that is computed from these inputs or from their tangents."""
        return self.step.dependents([*inputs, *self.tangents_of(inputs)])

    @functools.cached_property
    def tangents(self) -> set[Variable]:
        return self.step.dependents(self.d_inputs.values())

    @functools.cached_property
    def per_step(self) -> set[Variable]:
        return self.dependents(self.step.carry + self.step.xs)

    @functools.cached_property
    def per_row(self) -> set[Variable]:
        return self.per_step | self.dependents(self.step.row_consts)

    def is_tangent(self, value: Any) -> bool:
        """If not, it is a value of the step itself, or a tangent that is always zero."""
        return isinstance(value, Variable) and value in self.tangents

    def read_given(self, known: Iterable[Variable]) -> list[Variable]:
        """All that is read on the way from the known values to `d_results`."""
        return variables([*inputs_of(self.step.needed(self.d_results, known)), *self.d_results])

    def hoistable(
        self,
        varying: Set[Variable],
        d_xs: Sequence[Variable] = (),
        staying: Container[Variable] = (),
    ) -> list[Variable]:
        """The products and look-ups of tangents that are best taken for all steps at once.

        Those tangents are `d_xs`, or are not `varying` from step to step. The results that are
        `staying` are left out.
        """
        early, found = (self.tangents - varying) | set(d_xs), list(d_xs)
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
        """Hoisting stores the other operand and the result's cotangent, so it must save more."""
        if equation.name != "dot_general":
            return True
        tangent, other = equation.inputs[:: 1 if self.is_tangent(equation.inputs[0]) else -1]
        if tangent in varying:
            # With a vector of weights, the transpose is only an outer product.
            terms, size = records.terms(equation.original), records.elements(type_of(other).shape)
            return 1 < terms < size and varying.isdisjoint(variables([other]))
        return not _is_light(equation.original, records.elements(tangent.aval.shape))

    def fixed(self, varying: Set[Variable], hoisted: Sequence[Variable]) -> list[Variable]:
        """The tangents that are read besides the hoisted ones, and that do not vary.

        One that is only broadcast is taken before that, while it is small.
        """
        fixed = self.tangents - varying
        for equation in self.step.equations:
            if equation.name == "broadcast_in_dim":
                fixed.difference_update(equation.outputs)
        return [v for v in self.read_given([*hoisted, *fixed]) if v in fixed]

    def factors(self, equations: Iterable[Equation]) -> list[Variable]:
        """The values of the step itself that the linear ones among these equations read."""
        linear = (e for e in equations if not self.tangents.isdisjoint(e.outputs))
        return [v for v in inputs_of(linear) if v not in self.tangents]

    def operands(self, hoisted: Sequence[Variable]) -> list[Variable]:
        """The factors of the hoisted tangents, before they are rearranged."""
        found = self.factors(self.step.needed(hoisted))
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
        others: Sequence[Any] = (),
    ) -> list[Variable]:
        """What to record for the tangents that are not computed `outside`, with all that is `kept`.

        The `given` values cannot be computed again, and are recorded at these prices. The `others`
        are needed too.
        """
        wanted = [
            v
            for v in variables([*self.factors(self.step.needed(self.d_results, outside)), *others])
            if v in varying
        ]
        kept = [*kept, *(v for v in ties(self.step, wanted, kept) if v in varying)]
        equations = [e for e in self.step.needed(wanted, kept) if not varying.isdisjoint(e.outputs)]
        prices = {**given, **dict.fromkeys(kept, 0)}
        return variables([*kept, *records.cheapest_records(equations, wanted, prices)])


def is_inexact(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _is_light(product: Any, weights: int) -> bool:
    """Whether a `dot_general` with so many weights is about as cheap as element-wise work.

    Their gradient then adds up in the loop, as a bias's does.
    """
    a, b, result = (records.elements(v.aval.shape) for v in (*product.invars, *product.outvars))
    largest = max(b if a == weights else a, result)
    return weights <= largest and result * records.terms(product) <= _FEW_TERMS * largest
