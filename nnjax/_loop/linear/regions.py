"""Helpers for regions: the `cond`s and `scan`s in a step that we linearize and transpose."""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.equations import Equation, Shaped, Variable, scan_layout
from nnjax._jaxpr.interpreter import Known, assign
from nnjax._jaxpr.step import Step
from nnjax._kernel.program import rules


def is_region(equation: Equation) -> bool:
    """Whether the equation is a `cond` or a `scan` that can be rebuilt with other bodies."""
    params = equation.original.params
    if equation.name == "scan":
        is_plain = isinstance(params["length"], int) and params["length"] > 0
    else:
        is_plain = equation.name == "cond" and params.get("branches_platforms") is None
    return is_plain and not rules.unhandled(equation)


def grouped(
    equations: Sequence[Equation], is_alone: Callable[[Equation], bool]
) -> list[list[Equation]]:
    """Splits the equations, in order, into single ones that are `is_alone` and the runs between."""
    groups: list[list[Equation]] = []
    for alone, run in itertools.groupby(equations, is_alone):
        group = [*run]
        groups += [[equation] for equation in group] if alone else [group]
    return groups


def bodies(equation: Equation) -> list[tuple[Step, Known]]:
    """Returns the branches of a `cond`, or the one body of a `scan`.

    Each comes with a dict, called `outer` elsewhere, that maps its inputs to the equation's
    operands.
    """
    original = equation.original
    if equation.name == "cond":
        branches = map(Step.read, original.params["branches"])
        return [(body, assign(body.inputs, equation.inputs[1:])) for body in branches]
    types = ([v.aval for v in side] for side in (original.invars, original.outvars))
    consts, carry = scan_layout(original.params["jaxpr"], *types)
    body = Step.read(original.params["jaxpr"], consts=consts, carry=carry)
    return [(body, assign(body.inputs, equation.inputs))]


def among(outer: Known, group: Container[Variable]) -> list[Variable]:
    """Returns the inputs of a body whose operands are in `group`."""
    return [v for v, operand in outer.items() if isinstance(operand, Variable) and operand in group]


def scan_like(equation: Equation, *, backward: bool = False) -> Callable[..., Any]:
    """Returns `lax.scan` with the settings of this `scan`. `backward` flips its direction."""
    params = equation.original.params
    reverse = params["reverse"] != backward
    hint = params["unroll"]
    return functools.partial(lax.scan, length=params["length"], reverse=reverse, unroll=hint)


def zeros(aval: Shaped) -> Array:
    """Returns zeros of an aval's type, with its sharding and its varying mesh axes, if any."""
    if not isinstance(aval, jax.core.ShapedArray):
        return jnp.zeros(aval.shape, aval.dtype)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    plain = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    axes = tuple(sorted(aval.manual_axis_type.varying, key=str))
    return lax.pcast(plain, axes, to="varying") if axes else plain
