"""Marks by which `explain` finds a loop that has fallen back to a plain `lax.scan`.

JAX transforms such a scan without calling any rule of ours, and may turn it into several scans. So
under `explain`, the step's values pass through a mark: an identity primitive that ends up in each
of those scans. Its JVP, transpose and batching rules keep track of the scan's role and its number
of rows.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from nnjax._jaxpr.equations import BARE_CALLS, Atom, Equation, Variable
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._loop.loop import Loop, MaybeZero
from nnjax._loop.outcomes import Outcome
from nnjax._loop.roles import tangent_of, transpose_of


@dataclasses.dataclass(frozen=True, eq=False)
class Fallback:
    """The loop that a mark is in."""

    loop: Loop
    steps: int
    outcome: Callable[[str, mlir.ModuleContext], Outcome]  # takes the platform and module


# Its parameters are the `fallback`, the value's `role`, and for how many `rows` it is computed.
mark_p = Primitive("nnjax_mark")


def marked(
    body: Jaxpr, loop: Loop, mask: Array, outcome: Callable[[str, mlir.ModuleContext], Outcome]
) -> ClosedJaxpr:
    """Returns the body with a mark on each per-step result, or operand of a side effect."""
    step = loop.read(body, BARE_CALLS)
    changing = step.per_step()
    fallback = Fallback(loop, loop.counts(mask)[0], outcome)

    def mark(names: Sequence[Atom], values: Sequence[Array]) -> list[Array]:
        return [
            mark_p.bind(a, fallback=fallback, role=loop.role, rows=1)
            if isinstance(v, Variable) and v in changing
            else a
            for v, a in zip(names, values, strict=True)
        ]

    def apply(equation: Equation, *operands: Array) -> Sequence[Array]:
        has_effect = equation.original.effects
        return bind(equation, *(mark(equation.inputs, operands) if has_effect else operands))

    def run(*inputs: Array) -> list[Array]:
        known = assign(step.inputs, inputs)
        return mark(step.results, interpret(step.equations, step.results, known, apply))

    return jax.make_jaxpr(run)(*(v.aval for v in step.inputs))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, role: str, **params: object
) -> tuple[Array, Array]:
    return (
        mark_p.bind(*primals, role=role, **params),
        mark_p.bind(*tangents, role=tangent_of(role), **params),
    )


def _transpose(
    cotangent: MaybeZero, _: ad.UndefinedPrimal, *, role: str, **params: object
) -> list[MaybeZero]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [mark_p.bind(cotangent, role=transpose_of(role), **params)]


def _batch(
    operands: Sequence[Array], axes: Sequence[int], *, rows: int, **params: object
) -> tuple[Array, int]:
    (a,), (axis,) = operands, axes
    return mark_p.bind(a, rows=rows * a.shape[axis], **params), axis


DEFINITIONS[mark_p.name] = lambda a, *, fallback, role, rows: a
mark_p.def_impl(lambda a, **_: a)
mark_p.def_abstract_eval(lambda aval, **_: aval)
ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
batching.primitive_batchers[mark_p] = _batch
