"""Deciding whether the backward rule of a `custom_vjp` is linear in its cotangent.

A loop's derivative sums a weight's cotangents over all steps, and applies the weight's rule once,
to the sum. That is right only for a linear rule, and wrong for one that clips, for example. The
check traces the backward rule and interprets it abstractly, with a `_Kind` in place of each value.
It is conservative: what it cannot prove linear counts as nonlinear.
"""

from collections.abc import Sequence
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from nnjax._jaxpr.equations import ALL_CALLS, Equation, nested
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.step import Step, open_closure


class _Kind(IntEnum):
    """How a value depends on the cotangents."""

    ZERO = 0
    LINEAR = 1
    CONSTANT = 2  # independent of the cotangents, and perhaps not zero
    OTHER = 3  # perhaps nonlinear


# Primitives that are linear in all their operands at once.
_SUMS = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type"),
    *("broadcast_in_dim", "concatenate", "copy", "pad", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "transpose", "unstack", "psum_invariant", "pvary", "reshard"),
}
# Primitives that are linear in these operands, while the others are constant.
_FACTORS = {"mul": (0, 1), "dot_general": (0, 1), "conv_general_dilated": (0, 1), "div": (0,)}


def has_nonlinear_rule(equation: Equation) -> bool:
    """Whether the equation is or contains a `custom_vjp` that cannot be proved linear."""
    calls = (e for e in nested([equation.original]) if e.primitive.name == "custom_vjp_call")
    return any(_is_nonlinear(equation._replace(original=call)) for call in calls)


def _is_nonlinear(equation: Equation) -> bool:
    types = [v.aval for v in equation.original.invars]

    def pulled_back(*operands: Array) -> None:
        results, pullback = jax.vjp(lambda *a: _floats(bind(equation, *a)), *operands)
        rules.append(jax.make_jaxpr(lambda results: _floats(pullback(results)))(results))

    rules: list[ClosedJaxpr] = []
    try:
        jax.make_jaxpr(pulled_back)(*types)
    except Exception:  # the user's rule may fail, and the caller may never ask for a gradient
        return True
    count = len(rules[0].consts)
    step = Step.read(open_closure(rules[0]), consts=count, calls=ALL_CALLS)
    known = assign(step.inputs, [_Kind.CONSTANT] * count + [_Kind.LINEAR] * len(step.xs))
    narrowest = min((v.aval.dtype.itemsize for v in step.xs), default=0)

    def apply(equation: Equation, *operands: object) -> list[_Kind]:
        return [_result(equation, [*map(_kind, operands)], narrowest)] * len(equation.outputs)

    results = interpret(step.equations, step.results, known, apply)
    return any(_kind(result) > _Kind.LINEAR for result in results)


def _floats(values: Sequence[Array]) -> list[Array]:
    return [a for a in values if jnp.issubdtype(a.dtype, jnp.inexact)]


def _kind(value: object) -> _Kind:
    if isinstance(value, _Kind):
        return value
    return _Kind.ZERO if isinstance(value, np.ndarray) and not value.any() else _Kind.CONSTANT


def _result(equation: Equation, kinds: list[_Kind], narrowest: int) -> _Kind:
    """Returns the kind of an equation's outputs, given the kinds of its operands.

    `narrowest` is the item size of the narrowest cotangent. Rounding to a still narrower type, or
    to an integer, counts as nonlinear.
    """
    name = equation.name
    moving = [i for i, kind in enumerate(kinds) if kind is _Kind.LINEAR]
    if _Kind.OTHER in kinds:
        return _Kind.OTHER
    # A select is linear in its cases, like a sum, if its predicate does not depend on a cotangent.
    terms = kinds[1:] if name == "select_n" and 0 not in moving else kinds if name in _SUMS else []
    if not moving:
        return max(terms, default=_Kind.CONSTANT)
    dtype = equation.original.outvars[0].aval.dtype
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < narrowest:
        return _Kind.OTHER
    is_sum = bool(terms) and _Kind.CONSTANT not in terms
    is_product = len(moving) == 1 and moving[0] in _FACTORS.get(name, ())
    return _Kind.LINEAR if is_sum or is_product else _Kind.OTHER
