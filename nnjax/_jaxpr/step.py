"""One row's step as a flat list of equations, which can be evaluated in parts."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr

from nnjax._base.placement import sharded_as
from nnjax._base.source import Source, user_line
from nnjax._jaxpr.equations import PLAIN_CALLS, Equation, Variable, flatten, nested

Known = dict[Variable, Array]

PRODUCTS = {"dot_general", "conv_general_dilated", "integer_product"}


class Unsupported(Exception):
    """The kernel cannot run a loop."""

    def __init__(self, cause: str, source: Source = ()) -> None:
        super().__init__(cause)
        self.cause, self.source = cause, source


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """(consts, carry, xs) -> (new carry, ys). All rows and all steps share the consts."""

    consts: list[Variable]
    carry: list[Variable]
    xs: list[Variable]
    equations: list[Equation]
    results: list[Any]

    @classmethod
    def read(cls, jaxpr: Any, consts: int, carry: int, calls: Set[str] = PLAIN_CALLS) -> Self:
        """Takes a jaxpr with so many consts and carries first among its inputs."""
        inputs = [Variable(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
        groups = inputs[:consts], inputs[consts : consts + carry], inputs[consts + carry :]
        return cls(*groups, *flatten(jaxpr, inputs, calls=calls))

    def dependents(self, sources: Iterable[Variable]) -> set[Variable]:
        """The sources, and all that is computed from any of them or has side effects."""
        found = set(sources)
        for equation in self.equations:
            if equation.original.effects or not found.isdisjoint(variables(equation.inputs)):
                found.update(variables(equation.outputs))
        return found

    def needed(self, wanted: Iterable[Any], known: Iterable[Variable] = ()) -> list[Equation]:
        """The equations that lead from what is known to what is wanted."""
        known = set(known)
        missing, found = set(variables(wanted)) - known, []
        for equation in reversed(self.equations):
            if not missing.isdisjoint(equation.outputs):
                missing.update(set(variables(equation.inputs)) - known)
                found.append(equation)
        return found[::-1]

    def evaluate(self, wanted: Sequence[Any], known: Known) -> list[Array]:
        """Computes the wanted values in JAX, and nothing else."""
        return run(self.needed(wanted, known), wanted, known)

    def fingerprint(self) -> Hashable:
        """Two steps with equal fingerprints compute the same from inputs of the same types."""
        made = (v for equation in self.equations for v in equation.outputs)
        numbers = {v: i for i, v in enumerate([*self.consts, *self.carry, *self.xs, *made])}

        def describe(value: Any) -> Hashable:
            if isinstance(value, np.ndarray):
                return value.dtype, value.shape, value.tobytes()
            return numbers[value] if isinstance(value, Variable) else ("object", id(value))

        def parameter(name: str, value: Any) -> Hashable:
            if isinstance(value, tuple):  # as of a cond's branches
                return name, *(parameter(name, part) for part in value)
            if isinstance(value, Jaxpr | ClosedJaxpr):
                return name, Step.read(value, 0, 0, frozenset()).fingerprint()
            return name, value

        equations = (
            (
                e.original.primitive,
                *itertools.starmap(parameter, e.original.params.items()),
                *map(describe, e.inputs),
            )
            for e in self.equations
        )
        return *equations, *map(describe, self.results)


def open_closure(closed: Any) -> Any:
    """The jaxpr, with what it closed over as its first inputs."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def variables(values: Iterable[Any]) -> list[Variable]:
    """Leaves out constants and repeats."""
    return list(dict.fromkeys(value for value in values if isinstance(value, Variable)))


def assign(names: Sequence[Variable], values: Iterable[Any]) -> Known:
    return dict(zip(names, values, strict=True))


def inputs_of(equations: Iterable[Equation]) -> list[Variable]:
    return variables(value for equation in equations for value in equation.inputs)


def bind(equation: Equation, *operands: Any) -> Any:
    primitive = equation.original.primitive
    return primitive.bind(*operands, **primitive.get_bind_params(equation.original.params))


def run(
    equations: Iterable[Equation],
    wanted: Sequence[Any],
    known: Mapping[Variable, Array],
    apply: Callable[..., Any] = bind,
) -> list[Array]:
    """Applies the equations in order. The new equations keep the old ones' source lines."""
    values: dict[Any, Array] = dict(known)

    def read(value: Any) -> Any:
        return values[value] if isinstance(value, Variable) else value

    for equation in equations:
        *inner, outermost = equation.source
        traceback = next((origin for origin in inner if user_line((origin,))), outermost).traceback
        with source_info_util.user_context(traceback), equation.original.ctx.manager:
            results = apply(equation, *map(read, equation.inputs))
        results = results if equation.original.primitive.multiple_results else [results]
        for output, result in zip(equation.outputs, results, strict=True):
            values.setdefault(output, result)
    return [*map(read, wanted)]


def has_product(equation: Equation) -> bool:
    """Whether it is a matrix product or a convolution, or calls one."""
    return any(inner.primitive.name in PRODUCTS for inner in nested([equation.original]))


def multiplications(equation: Equation) -> int:
    """Those of a `dot_general`."""
    original = equation.original
    (summed, _), _ = original.params["dimension_numbers"]
    depth = math.prod(original.invars[0].aval.shape[axis] for axis in summed)
    return depth * original.outvars[0].aval.size


def contracts(equation: Equation, operand: Any) -> bool:
    """Whether it takes a matrix among its operands to something smaller, as an embedding does."""
    rank = max((v.aval.ndim for v in equation.original.outvars), default=0)
    return operand.aval.ndim > (1 if equation.name in ("gather", "dynamic_slice") else max(rank, 1))


def over_rows(f: Callable[..., Any], mask: Array, *arguments: Any) -> Any:
    """Maps a function of one row over the leading axes, which are those of `mask`."""

    def mapped(_: Array, *arguments: Any) -> Any:
        return f(*arguments)

    for _ in range(mask.ndim):
        mapped = jax.vmap(mapped)
    # vmap leaves unsplit a result that is the same for all rows, if it has no mesh yet.
    sharding = jax.typeof(mask).sharding
    return jax.tree.map(
        lambda a: sharded_as(a, sharding.spec, sharding.mesh), mapped(mask, *arguments)
    )
