"""A jaxpr as a flat list of the equations that its results need, each with its source line."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from nnjax._base.source import Origin, Source
from nnjax._jaxpr.constants import folded
from nnjax._jaxpr.dead_code import live_nodes
from nnjax._jaxpr.parameters import unhandled

# Primitives that only call the one jaxpr among their parameters.
BARE_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr"})
# Also `jax.checkpoint`, which changes what a derivative stores, but no value.
PLAIN_CALLS = BARE_CALLS | {"remat2"}
# Also the calls that have custom rules for JAX's transformations, which inlining drops.
ALL_CALLS = PLAIN_CALLS | {"composite", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


class Variable:
    """A value that the equations take or compute. Every other operand is a constant."""

    def __init__(self, aval: Any) -> None:
        self.aval = aval


class Body(NamedTuple):
    """The inside of a loop or a branch. Its equations may read the variables around it."""

    inputs: list[Variable]
    equations: list["Equation"]
    results: list[Any]


class Equation(NamedTuple):
    original: Any  # JAX's own equation
    inputs: list[Any]  # the primitive's operands, and then any other variable that `bodies` read
    outputs: list[Any]  # None where nothing reads one
    source: Source
    bodies: tuple[Body, ...] = ()  # of a loop or a branch, once a pass has opened it

    @property
    def name(self) -> str:
        return self.original.primitive.name


def flatten(
    jaxpr: Any, inputs: Sequence[Any], source: Source = (), calls: Set[str] = ALL_CALLS
) -> tuple[list[Equation], list[Any]]:
    """Inlines the `calls` that have no unknown parameter. Returns the equations and the results."""
    equations: list[Equation] = []
    results = _inline(jaxpr, inputs, source, calls, equations)
    return pruned(equations, results), results


def in_place_of(equation: Equation, f: Callable[..., Any], first: Equation) -> list[Equation]:
    """The equations of f on the inputs of `first`. The last gives the result of `equation`."""
    with equation.original.ctx.manager:
        jaxpr = jax.make_jaxpr(f)(*(v.aval for v in first.original.invars))
    (*others, last), _ = flatten(jaxpr, first.inputs, equation.source)
    return [*others, last._replace(outputs=equation.outputs)]


def needed(
    equations: Sequence[Equation],
    wanted: Iterable[Any],
    known: Iterable[Variable] = (),
    *,
    effects: bool = False,
) -> list[Equation]:
    """Those that lead from what is known to what is wanted, and perhaps those with `effects`."""
    known = set(known)
    return live_nodes(
        equations,
        set(variables(wanted)) - known,
        lambda equation: equation.outputs,
        lambda equation: set(variables(equation.inputs)) - known,
        lambda equation: effects and bool(equation.original.effects),
    )


def pruned(equations: Sequence[Equation], results: Sequence[Any]) -> list[Equation]:
    """Drops the dead equations, and puts None for each output that nothing reads."""
    kept = needed(equations, results, effects=True)
    read = {*inputs_of(kept), *variables(results)}
    return [e._replace(outputs=[v if v in read else None for v in e.outputs]) for e in kept]


def dependents(equations: Iterable[Equation], sources: Iterable[Variable]) -> set[Variable]:
    """The sources, and all that is computed from any of them or has side effects."""
    found = set(sources)
    for equation in equations:
        if equation.original.effects or not found.isdisjoint(variables(equation.inputs)):
            found.update(variables(equation.outputs))
    return found


def variables(values: Iterable[Any]) -> list[Variable]:
    """Leaves out constants and repeats."""
    return list(dict.fromkeys(value for value in values if isinstance(value, Variable)))


def inputs_of(equations: Iterable[Equation]) -> list[Variable]:
    return variables(value for equation in equations for value in equation.inputs)


def type_of(value: Any) -> Any:
    """Something with the shape and dtype of a variable or a constant."""
    return value.aval if isinstance(value, Variable) else value


def bytes_in(values: Iterable[Any]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in map(type_of, values))


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    """JAX's own equations, with those of every call, branch and loop among them."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def holds(equations: Iterable[Any], names: Set[str]) -> bool:
    """Whether one of these primitives is among JAX's own equations, or anywhere inside them."""
    return any(equation.primitive.name in names for equation in nested(equations))


def may_not_end(equation: Equation) -> bool:
    """Such an equation must not be moved to where it would get values that it never had."""
    return holds([equation.original], {"while"})


def scan_layout(jaxpr: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[int, int]:
    """How many of a `scan`'s operands are consts, and how many are carried.

    The parameters that say so differ between JAX's versions. In all of them, what is sliced or
    stacked has one more axis outside the loop than inside it.
    """
    whole, carried = (
        sum(a.ndim == inner.ndim for a, inner in zip(*sides, strict=True))
        for sides in ((operands, jaxpr.in_avals), (results, jaxpr.out_avals))
    )
    return whole - carried, carried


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
        elif (value := folded(equation, operands)) is not None:
            outputs = [value]
        else:
            outputs = [Variable(variable.aval) for variable in equation.outvars]
            out.append(Equation(equation, operands, outputs, here))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [*map(read, jaxpr.outvars)]
