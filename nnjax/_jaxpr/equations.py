"""A jaxpr as a flat list of equations, which is the form that nnjax's passes work on.

`flatten` inlines calls such as `jit`, folds integer constants and drops dead code. Each equation
wraps JAX's own, and remembers the source line that it came from, for error messages. An operand is
a `Variable` or a constant. Constants are NumPy arrays, which are not hashable, so operands go
through `variables` before they are looked up in a set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from nnjax._base.source import Origin, Source
from nnjax._base.types import AnyArray
from nnjax._jaxpr.constants import folded
from nnjax._jaxpr.dead_code import live_nodes
from nnjax._jaxpr.parameters import JaxEquation as JaxEquation
from nnjax._jaxpr.parameters import unhandled

# Primitives that only call the one jaxpr among their parameters.
BARE_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr"})
# The bare calls and `jax.checkpoint`, which changes the residuals of a derivative, but no value.
PLAIN_CALLS = BARE_CALLS | {"remat2"}
# The plain calls, and those with custom rules for JAX's transformations. Inlining drops the rules.
ALL_CALLS = PLAIN_CALLS | {"composite", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}

# A jaxpr with or without its consts. Newer versions of JAX have one class for both.
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
# A value of which only the shape and the dtype are read.
Shaped: TypeAlias = ShapedArray | jax.ShapeDtypeStruct | AnyArray


class Variable:
    """An input of a list of equations, or the output of one. It compares by identity."""

    def __init__(self, aval: ShapedArray) -> None:
        self.aval = aval


# An operand or a result of equations: a variable, or a constant.
Atom = Variable | np.ndarray


class Body(NamedTuple):
    """The body of a loop, or one branch of a `cond`. It may read the variables around it."""

    inputs: list[Variable]
    equations: list["Equation"]
    results: list[Atom]


class Equation(NamedTuple):
    """One of JAX's equations, rewired to read and write our own variables."""

    original: JaxEquation
    inputs: list[Atom]  # the primitive's operands, and then any other variable that `bodies` read
    outputs: list[Any]  # a `Variable` for each result, or None for one that nothing reads
    source: Source
    bodies: tuple[Body, ...] = ()  # of a loop or a `cond`, once a pass has flattened them

    @property
    def name(self) -> str:
        return self.original.primitive.name


def flatten(
    jaxpr: AnyJaxpr, inputs: Sequence[Atom], source: Source = (), calls: Set[str] = ALL_CALLS
) -> tuple[list[Equation], list[Atom]]:
    """Returns the live equations of `jaxpr` applied to `inputs`, and its results.

    The primitives named in `calls` are inlined, except for a call with a parameter that we do not
    know. `source` locates the call of the jaxpr itself.
    """
    equations: list[Equation] = []
    results = _inline(jaxpr, inputs, source, calls, equations)
    return pruned(equations, results), results


def in_place_of(equation: Equation, f: Callable[..., Any], first: Equation) -> list[Equation]:
    """Returns equations that replace `equation` by `f`, applied to the inputs of `first`.

    `first` is `equation` itself, or the start of a chain that it ends. The last of the new
    equations writes the outputs of `equation`, so their readers need no change.
    """
    with equation.original.ctx.manager:
        jaxpr = jax.make_jaxpr(f)(*(v.aval for v in first.original.invars))
    (*others, last), _ = flatten(jaxpr, first.inputs, equation.source)
    return [*others, last._replace(outputs=equation.outputs)]


def needed(
    equations: Sequence[Equation],
    wanted: Iterable[Atom | None],
    known: Iterable[Variable] = (),
    *,
    effects: bool = False,
) -> list[Equation]:
    """Returns the equations needed to compute `wanted` from `known`, in their order.

    With `effects`, it also keeps the equations that have side effects, and all that they need.
    """
    known = set(known)
    return live_nodes(
        equations,
        set(variables(wanted)) - known,
        lambda equation: equation.outputs,
        lambda equation: set(variables(equation.inputs)) - known,
        lambda equation: effects and bool(equation.original.effects),
    )


def pruned(equations: Sequence[Equation], results: Sequence[Atom]) -> list[Equation]:
    """Drops dead code, and replaces each output that nothing reads by None."""
    kept = needed(equations, results, effects=True)
    read = {*inputs_of(kept), *variables(results)}
    return [e._replace(outputs=[v if v in read else None for v in e.outputs]) for e in kept]


def dependents(equations: Iterable[Equation], sources: Iterable[Variable]) -> set[Variable]:
    """Returns the `sources` and every variable that is computed from them.

    The outputs of an equation with side effects always count, since it may read anything.
    """
    found = set(sources)
    for equation in equations:
        if equation.original.effects or not found.isdisjoint(variables(equation.inputs)):
            found.update(variables(equation.outputs))
    return found


def variables(values: Iterable[object]) -> list[Variable]:
    """Returns the distinct variables among `values`, in order, without constants or None."""
    return list(dict.fromkeys(value for value in values if isinstance(value, Variable)))


def inputs_of(equations: Iterable[Equation]) -> list[Variable]:
    return variables(value for equation in equations for value in equation.inputs)


def type_of(value: Atom) -> ShapedArray | np.ndarray:
    """Returns the aval of a variable, or the constant itself. Both have a shape and a dtype."""
    return value.aval if isinstance(value, Variable) else value


def bytes_in(values: Iterable[Atom]) -> int:
    return sum(aval.size * aval.dtype.itemsize for aval in map(type_of, values))


def nested(equations: Iterable[JaxEquation]) -> Iterator[JaxEquation]:
    """Yields JAX's equations, each followed by those inside its calls, branches and loops."""
    for equation in equations:
        yield equation
        for jaxpr in jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def holds(equations: Iterable[JaxEquation], names: Set[str]) -> bool:
    """Whether any of JAX's equations, at any depth, applies a primitive in `names`."""
    return any(equation.primitive.name in names for equation in nested(equations))


def may_not_end(equation: Equation) -> bool:
    """Whether the equation is or contains a `while`, which might not terminate on other inputs.

    A pass must not move it to where it would get values that the original program never gave it.
    """
    return holds([equation.original], {"while"})


def scan_layout(
    jaxpr: ClosedJaxpr, operands: Sequence[Shaped], results: Sequence[Shaped]
) -> tuple[int, int]:
    """Returns the number of a `scan`'s consts, and the number of arrays in its carry.

    The parameters that hold these counts differ between versions of JAX, so they are inferred from
    ranks: only the xs and the ys have one more axis outside the loop than inside it.
    """
    unsliced, carried = (
        sum(a.ndim == inner.ndim for a, inner in zip(*sides, strict=True))
        for sides in ((operands, jaxpr.in_avals), (results, jaxpr.out_avals))
    )
    return unsliced - carried, carried


def constant(value: object, aval: AbstractValue) -> Any:
    """Returns `value` as a NumPy array. A PRNG key or a mutable reference is returned as it is."""
    if isinstance(aval, ShapedArray) and isinstance(aval.dtype, np.dtype):
        return np.asarray(value, aval.dtype)
    return value


def _is_jaxpr(parameter: object) -> bool:
    return any(jaxprs_in_params({"parameter": parameter}))


def _inline(
    closed: AnyJaxpr, inputs: Sequence[Atom], source: Source, calls: Set[str], out: list[Equation]
) -> list[Atom]:
    """Appends the equations of a jaxpr to `out`, and returns its results."""
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = constant(value, variable.aval)

    def read(atom: Var | Literal) -> Atom:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [*map(read, equation.invars)]
        here = Origin.of(equation, jaxpr), *source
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
