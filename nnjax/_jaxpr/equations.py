"""A jaxpr as a flat list of the equations that its results need, each with its source line."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from nnjax._base.source import Origin, Source
from nnjax._jaxpr.parameters import unhandled

# Primitives that only call the one jaxpr among their parameters.
PLAIN_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr", "remat2"})
# Also the calls that have custom rules for JAX's transformations, which inlining drops.
ALL_CALLS = PLAIN_CALLS | {"composite", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


class Variable:
    """A value that the equations take or compute. Every other operand is a constant."""

    def __init__(self, aval: Any) -> None:
        self.aval = aval


class Equation(NamedTuple):
    original: Any
    inputs: list[Any]
    outputs: list[Any]  # None where nothing reads one
    source: Source

    @property
    def name(self) -> str:
        return self.original.primitive.name


def flatten(
    jaxpr: Any, inputs: Sequence[Any], source: Source = (), calls: Set[str] = ALL_CALLS
) -> tuple[list[Equation], list[Any]]:
    """Inlines the `calls` that have no unknown parameter. Returns the equations and the results."""
    equations: list[Equation] = []
    results = _inline(jaxpr, inputs, source, calls, equations)
    needed, kept = {id(result) for result in results}, []
    for equation in reversed(equations):
        outputs = [output if id(output) in needed else None for output in equation.outputs]
        if any(outputs) or equation.original.effects:
            needed.update(map(id, equation.inputs))
            kept.append(equation._replace(outputs=outputs))
    return kept[::-1], results


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    """JAX's own equations, with those of every call, branch and loop among them."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def constant(value: Any, aval: Any) -> Any:
    """A NumPy array, unless it is a PRNG key or a mutable reference."""
    plain = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    return np.asarray(value, aval.dtype) if plain else value


def _is_jaxpr(parameter: Any) -> bool:
    return any(jaxprs_in_params({"parameter": parameter}))


def _inline(
    closed: Any, inputs: Sequence[Any], source: Source, calls: Set[str], out: list[Equation]
) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = constant(value, variable.aval)

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands, here = [*map(read, equation.invars)], (Origin.of(equation, jaxpr), *source)
        if equation.primitive.name in calls and not unhandled(equation):
            (called,) = (p for p in equation.params.values() if _is_jaxpr(p))
            outputs = _inline(called, operands, here, calls, out)
        else:
            outputs = [Variable(variable.aval) for variable in equation.outvars]
            out.append(Equation(equation, operands, outputs, here))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]
