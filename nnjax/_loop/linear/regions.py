"""The `cond`s and `scan`s inside a step, as linearizing and transposing both need them."""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.equations import Equation, Variable, scan_layout
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program import rules


def is_region(equation: Equation) -> bool:
    """Whether it is a `cond` or a `scan` that a new one with other bodies can stand in for."""
    params = equation.original.params
    if equation.name == "scan":
        is_plain = isinstance(params["length"], int) and params["length"] > 0
    else:
        is_plain = equation.name == "cond" and params.get("branches_platforms") is None
    return is_plain and not rules.unhandled(equation)


def grouped(
    equations: Sequence[Equation], is_alone: Callable[[Equation], bool]
) -> list[list[Equation]]:
    """Some equations each by itself, and the runs of others between them."""
    groups: list[list[Equation]] = []
    for alone, run in itertools.groupby(equations, is_alone):
        group = [*run]
        groups += [[equation] for equation in group] if alone else [group]
    return groups


def bodies(equation: Equation) -> list[tuple[Step, Known]]:
    """The branches of a `cond` or the one body of a `scan`, each with its inputs' operands."""
    original = equation.original
    if equation.name == "cond":
        branches = map(Step.read, original.params["branches"])
        return [(body, assign(body.inputs, equation.inputs[1:])) for body in branches]
    types = ([v.aval for v in side] for side in (original.invars, original.outvars))
    consts, carry = scan_layout(original.params["jaxpr"], *types)
    body = Step.read(original.params["jaxpr"], consts=consts, carry=carry)
    return [(body, assign(body.inputs, equation.inputs))]


def among(outer: Known, group: Container[Variable]) -> list[Variable]:
    """The inputs of a body whose operands are in the group."""
    return [v for v, operand in outer.items() if isinstance(operand, Variable) and operand in group]


def scan_like(equation: Equation, *, backward: bool = False) -> Callable[..., Any]:
    """`lax.scan` with the length and the direction of this one, or with the other direction."""
    params = equation.original.params
    reverse = params["reverse"] != backward
    hint = params["unroll"]
    return functools.partial(lax.scan, length=params["length"], reverse=reverse, unroll=hint)


def zeros(aval: Any) -> Array:
    """Placed as the type says. A NumPy array will do for the type."""
    if not isinstance(aval, jax.core.ShapedArray):
        return jnp.zeros(aval.shape, aval.dtype)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    plain = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    axes = tuple(sorted(aval.manual_axis_type.varying, key=str))
    return lax.pcast(plain, axes, to="varying") if axes else plain
