"""One row's step as a flat list of equations, which can be evaluated in parts."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, Self

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from nnjax._jaxpr.equations import PLAIN_CALLS, Equation, Variable, dependents, flatten, needed
from nnjax._jaxpr.interpreter import Known, interpret


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """(consts, row_consts, carry, xs) -> (new carry, ys).

    All rows share the `consts`. Each row has `row_consts` of its own. Neither changes in time.
    """

    consts: list[Variable]
    row_consts: list[Variable]
    carry: list[Variable]
    xs: list[Variable]
    equations: list[Equation]
    results: list[Any]

    @classmethod
    def read(
        cls,
        jaxpr: Any,
        *,
        consts: int = 0,
        row_consts: int = 0,
        carry: int = 0,
        calls: Set[str] = PLAIN_CALLS,
    ) -> Self:
        """Takes a jaxpr that has so many inputs of each kind, in this order, and then the xs."""
        inputs = [Variable(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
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
        """The sources, and all that is computed from any of them or has side effects."""
        return dependents(self.equations, sources)

    def reached(self, sources: Iterable[Variable]) -> set[Variable]:
        """The `dependents` at any step, since the carry hands them on."""
        found = set(sources)
        while True:
            found = self.dependents(found)
            pairs = zip(self.carry, self.results, strict=False)
            carried = {v for v, after in pairs if isinstance(after, Variable) and after in found}
            if carried <= found:
                return found
            found |= carried

    def per_row(self) -> set[Variable]:
        """All that may differ between rows."""
        return self.dependents(self.row_consts + self.carry + self.xs)

    def per_step(self) -> set[Variable]:
        """All that may differ between a row's steps."""
        return self.dependents(self.carry + self.xs)

    def needed(self, wanted: Iterable[Any], known: Iterable[Variable] = ()) -> list[Equation]:
        """The equations that lead from what is known to what is wanted."""
        return needed(self.equations, wanted, known)

    def evaluate(self, wanted: Sequence[Any], known: Known) -> list[Array]:
        """Computes the wanted values in JAX, and nothing else."""
        return interpret(self.needed(wanted, known), wanted, known)


def fingerprint(jaxpr: Any, calls: Set[str]) -> Hashable:
    """Two jaxprs with equal fingerprints compute the same from inputs of the same types.

    The `calls` are inlined at every depth, so the rules that those carry may differ.
    """
    step = Step.read(jaxpr, calls=calls)
    made = (v for equation in step.equations for v in equation.outputs)
    numbers = {v: i for i, v in enumerate([*step.inputs, *made])}

    def operand(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            return _bits(value)
        return numbers[value] if isinstance(value, Variable) else ("object", id(value))

    def parameter(value: Any) -> Hashable:
        if isinstance(value, tuple):  # as of a cond's branches
            return type(value), *map(parameter, value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return fingerprint(value, calls)
        if isinstance(value, float | complex | np.generic):  # -0.0 equals 0.0, and NaN nothing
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


def open_closure(closed: Any) -> Any:
    """The jaxpr, with what it closed over as its first inputs."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
