"""Marks by which `explain` finds a loop that has become a plain `lax.scan`.

JAX transforms such a scan without any rule of ours, and may make several of it. So under `explain`
the step's results pass through an identity, which goes wherever they go and follows what is done
to them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from nnjax._jaxpr.equations import BARE_CALLS, Variable
from nnjax._jaxpr.interpreter import assign, interpret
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
    """The body, with a mark on each result that changes from step to step."""
    step = loop.read(body, BARE_CALLS)
    changing, fallback = step.per_step(), Fallback(loop, loop.counts(mask)[0], outcome)
    role = getattr(loop, "role", "forward")

    def run(*inputs: Array) -> list[Array]:
        results = interpret(step.equations, step.results, assign(step.inputs, inputs))
        return [
            mark_p.bind(a, fallback=fallback, role=role, rows=1)
            if isinstance(v, Variable) and v in changing
            else a
            for v, a in zip(step.results, results, strict=True)
        ]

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
