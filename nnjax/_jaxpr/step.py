"""One row's step as a flat list of equations, which can be evaluated in parts."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, Self

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from nnjax._jaxpr.equations import (
    PLAIN_CALLS,
    AnyJaxpr,
    Atom,
    Equation,
    Variable,
    dependents,
    flatten,
    needed,
)
from nnjax._jaxpr.interpreter import Known, interpret


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """What one row computes at one time: `(consts, row_consts, carry, xs) -> (new carry, ys)`.

    A row is one sequence of the batch. All rows share the `consts`, such as weights, and each row
    has its own `row_consts`. Both are loop-invariant.
    """

    consts: list[Variable]
    row_consts: list[Variable]
    carry: list[Variable]
    xs: list[Variable]
    equations: list[Equation]
    results: list[Any]  # an `Atom` for each part of the new carry, then for each of the ys

    @classmethod
    def read(
        cls,
        jaxpr: AnyJaxpr,
        *,
        consts: int = 0,
        row_consts: int = 0,
        carry: int = 0,
        calls: Set[str] = PLAIN_CALLS,
    ) -> Self:
        """Flattens a jaxpr into a step, with the `calls` inlined.

        `consts`, `row_consts` and `carry` count the jaxpr's leading inputs of each kind, in that
        order. The remaining inputs are the xs.
        """
        invars: list[Any] = getattr(jaxpr, "jaxpr", jaxpr).invars
        inputs = [Variable(variable.aval) for variable in invars]
        a, b, c = itertools.accumulate([consts, row_consts, carry])
        groups = inputs[:a], inputs[a:b], inputs[b:c], inputs[c:]
        return cls(*groups, *flatten(jaxpr, inputs, calls=calls))

    @property
    def inputs(self) -> list[Variable]:
        return [*self.consts, *self.row_consts, *self.carry, *self.xs]

    @property
    def ys(self) -> list[Any]:
        return self.results[len(self.carry) :]

    def dependents(self, sources: Iterable[Variable]) -> set[Variable]:
        """Returns the `sources`, and all that one step computes from them or by side effects."""
        return dependents(self.equations, sources)

    def reached(self, sources: Iterable[Variable]) -> set[Variable]:
        """Returns the variables that depend on `sources` at this step or at any later one.

        This is the fixed point of `dependents`, as a dependence passes through the carry.
        """
        found = set(sources)
        while True:
            found = self.dependents(found)
            pairs = zip(self.carry, self.results, strict=False)
            carried = {v for v, after in pairs if isinstance(after, Variable) and after in found}
            if carried <= found:
                return found
            found |= carried

    def per_row(self) -> set[Variable]:
        """Returns the variables that may differ between rows."""
        return self.dependents(self.row_consts + self.carry + self.xs)

    def per_step(self) -> set[Variable]:
        """Returns the variables that may differ between a row's steps: all but the invariants."""
        return self.dependents(self.carry + self.xs)

    def needed(
        self, wanted: Iterable[Atom | None], known: Iterable[Variable] = ()
    ) -> list[Equation]:
        """Returns the equations needed to compute `wanted` from `known` and the inputs."""
        return needed(self.equations, wanted, known)

    def evaluate(self, wanted: Sequence[Atom], known: Known) -> list[Array]:
        """Computes the `wanted` values in JAX from the `known` ones, and skips all other work."""
        return interpret(self.needed(wanted, known), wanted, known)


def fingerprint(jaxpr: AnyJaxpr, calls: Set[str]) -> Hashable:
    """Returns a key that is equal for jaxprs with the same equations and constants.

    Two such jaxprs compute the same results from inputs of the same types. The `calls` are inlined
    at every depth, so any custom rules on those calls may differ.
    """
    step = Step.read(jaxpr, calls=calls)
    made = (v for equation in step.equations for v in equation.outputs)
    numbers = {v: i for i, v in enumerate([*step.inputs, *made])}

    def operand(value: Atom) -> Hashable:
        if isinstance(value, np.ndarray):
            return _bits(value)
        return numbers[value] if isinstance(value, Variable) else ("object", id(value))

    def parameter(value: Hashable) -> Hashable:
        if isinstance(value, tuple):  # such as the branches of a `cond`
            return type(value), *map(parameter, value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return fingerprint(value, calls)
        if isinstance(value, float | complex | np.generic):  # `==` gets -0.0 and NaN wrong
            return _bits(np.asarray(value))
        return value

    equations = (
        (
            e.original.primitive,
            *((name, parameter(value)) for name, value in e.original.params.items()),
            *map(operand, e.inputs),
        )
        for e in step.equations
    )
    return *equations, *map(operand, step.results)


def _bits(value: np.ndarray) -> Hashable:
    return value.dtype, value.shape, value.tobytes()


def open_closure(closed: ClosedJaxpr) -> Jaxpr:
    """Returns the jaxpr with the consts that it closed over as its first inputs."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
