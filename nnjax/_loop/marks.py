"""Marks by which `explain` finds a loop that has become a plain `lax.scan`.

JAX transforms such a scan without any rule of ours, and may make several of it. So under `explain`
the step's values pass through an identity, which goes wherever they go and follows what is done
to them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from nnjax._jaxpr.equations import BARE_CALLS, Equation, Variable
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._loop.loop import Loop
from nnjax._loop.outcomes import Outcome
from nnjax._loop.roles import tangent_of, transpose_of


@dataclasses.dataclass(frozen=True, eq=False)
class Fallback:
    """The loop that a mark is in."""

    loop: Loop
    steps: int
    outcome: Callable[[str, Any], Outcome]  # from the platform and the module that is lowered


# Its parameters are the `fallback`, the value's `role`, and for how many `rows` it is computed.
mark_p = Primitive("nnjax_mark")


def marked(body: Any, loop: Loop, mask: Array, outcome: Callable[[str, Any], Outcome]) -> Any:
    """The body, with a mark on each changing value that it returns or gives to a side effect."""
    step = loop.read(body, BARE_CALLS)
    changing, fallback = step.per_step(), Fallback(loop, loop.counts(mask)[0], outcome)

    def mark(names: Sequence[Any], values: Sequence[Array]) -> list[Array]:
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


def _jvp(primals: Any, tangents: Any, *, role: str, **params: Any) -> tuple[Array, Array]:
    return (
        mark_p.bind(*primals, role=role, **params),
        mark_p.bind(*tangents, role=tangent_of(role), **params),
    )


def _transpose(cotangent: Any, _: Any, *, role: str, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [mark_p.bind(cotangent, role=transpose_of(role), **params)]


def _batch(operands: Any, axes: Any, *, rows: int, **params: Any) -> tuple[Array, int]:
    (a,), (axis,) = operands, axes
    return mark_p.bind(a, rows=rows * a.shape[axis], **params), axis


DEFINITIONS[mark_p.name] = lambda a, *, fallback, role, rows: a
mark_p.def_impl(lambda a, **_: a)
mark_p.def_abstract_eval(lambda aval, **_: aval)
ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
batching.primitive_batchers[mark_p] = _batch
