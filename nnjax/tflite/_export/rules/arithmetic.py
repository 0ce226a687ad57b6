"""Rules for element-wise primitives."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base.types import AnyArray
from nnjax._jaxpr.rewrites import multiply
from nnjax.tflite._export.builtin import (
    NUMBERS,
    STORABLE,
    Rule,
    Site,
    Unsupported,
    builtin,
    by_rewriting,
    compact,
    is_constant,
    typed,
)

_FLOAT, _BOOL = ("float32",), ("bool",)


def _element_wise(kind: str, takes: tuple[str, ...], site: Site, *operands: AnyArray) -> Array:
    """Binds an element-wise operator, and leaves the broadcasting of constants to run time."""
    operands = tuple(map(compact, operands))
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    result = builtin(kind, typed(shape, site.result.dtype), *operands, takes=takes)
    return jnp.broadcast_to(result, site.result.shape)


def _commutative(kind: str, neutral: float, site: Site, a: AnyArray, b: AnyArray) -> Array:
    """Binds a commutative operator, unless one operand is its `neutral` element, as in x + 0."""
    x, other = (b, compact(a)) if is_constant(a) else (a, compact(b))
    number = other.item() if is_constant(other) and not other.ndim else None
    if number == neutral:
        return jnp.broadcast_to(x, site.result.shape)
    if (kind, number) == ("MAXIMUM", 0) and x.dtype == np.float32:
        return _element_wise("RELU", _FLOAT, site, x)
    return _element_wise(kind, NUMBERS, site, x, other)


def _multiply(site: Site, a: Array, b: Array, *, out_dtype: DTypeLike | None = None) -> Array:
    if out_dtype is None:
        return _commutative("MUL", 1, site, a, b)
    if site.result.dtype.name not in (*STORABLE, "complex64"):
        raise Unsupported(f"with out_dtype={site.result.dtype}")
    return multiply(a, b, out_dtype=site.result.dtype)


def _compare(kind: str, site: Site, a: AnyArray, b: AnyArray) -> Array:
    """Binds a comparison. LiteRT's cannot order bools, or broadcast over more than four axes."""
    if a.dtype == bool:
        a, b = a.astype(np.int32), b.astype(np.int32)
    if site.result.ndim <= 4:
        return _element_wise(kind, NUMBERS, site, a, b)
    a, b = (jnp.broadcast_to(side, site.result.shape) for side in (a, b))
    return builtin(kind, site.result, a, b, takes=NUMBERS)


def _select(site: Site, which: AnyArray, *cases: AnyArray) -> AnyArray:
    if is_constant(which) and not compact(which).ndim:
        return cases[int(compact(which))]
    if which.dtype != bool:
        chosen = cases[0]
        for i, case in enumerate(cases[1:], 1):
            chosen = lax.select(which >= i, case, chosen)
        return chosen
    return _element_wise("SELECT_V2", _BOOL, site, which, cases[-1], cases[0])


def _convert(site: Site, x: Array) -> Array:
    if x.dtype == site.result.dtype:
        return x
    if site.result.dtype.name not in STORABLE:
        raise Unsupported(f"to {site.result.dtype}")
    return builtin("CAST", site.result, x, takes=STORABLE)


def _power(site: Site, x: AnyArray, y: AnyArray) -> Array:
    return _element_wise("POW", _FLOAT, site, x, y.astype(x.dtype))


def _divide(site: Site, a: AnyArray, b: AnyArray) -> Array:
    if a.dtype == np.float32:
        return _element_wise("DIV", _FLOAT, site, a, b)

    def quotient(b: AnyArray) -> Array:
        """Negates where b is -1, since LiteRT crashes on the lowest integer divided by -1."""
        negates = (b < 0) & (b + 1 == 0)
        return jnp.where(
            negates, -a, _element_wise("DIV", ("int32",), site, a, jnp.where(negates, 1, b))
        )

    return _unless_zero(b, quotient, np.array(-1).astype(a.dtype))


def _remainder(site: Site, a: AnyArray, b: AnyArray) -> Array:
    """Computes `lax.rem`, which has the sign of a, from FLOOR_MOD, which has the sign of b."""

    def remainder(b: AnyArray) -> Array:
        if a.dtype == np.float32:
            size = _element_wise("FLOOR_MOD", NUMBERS, site, jnp.abs(a), jnp.abs(b))
            return jnp.where(a < 0, -size, size)
        b = b if b.dtype.kind == "u" else jnp.where(b == -1, 1, b)
        floored = _element_wise("FLOOR_MOD", NUMBERS, site, a, b)
        return jnp.where((floored != 0) & ((a < 0) != (b < 0)), floored - b, floored)

    return _unless_zero(b, remainder, np.float32(math.nan) if a.dtype == np.float32 else a)


def _unless_zero(
    divisor: AnyArray, f: Callable[[Array], Array], otherwise: AnyArray | np.float32
) -> Array:
    """Returns `f(divisor)`, or `otherwise` where the divisor is zero. f never sees a zero.

    LiteRT fails on a division by zero, even if a `where` would discard its result.
    """
    zero = divisor == 0
    return jnp.where(zero, otherwise, f(jnp.where(zero, 1, divisor)))


def _logistic(site: Site, x: Array) -> Array:
    """Clips x first, since XNNPACK gives NaN for huge numbers, such as a mask's -1e30."""
    return builtin("LOGISTIC", site.result, jnp.clip(x, -100, 100), takes=_FLOAT)


def _abs(site: Site, x: Array) -> Array:
    return builtin("ABS", site.result, x) if x.dtype == np.float32 else lax.max(x, -x)


def _sign(site: Site, x: Array) -> Array:
    if x.dtype == np.float32:
        return builtin("SIGN", site.result, x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _round(site: Site, x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    even = builtin("ROUND", site.result, x, takes=_FLOAT)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(abs(x - even) == 0.5, x + 0.5 * jnp.sign(x), even)


def _near_zero(x: Array, second: float, third: float, elsewhere: Array) -> Array:
    """Returns the series `x + second * x**2 + third * x**3` for small x, and else `elsewhere`.

    Near zero, `log(1 + x)` and `exp(x) - 1` lose most of their digits.
    """
    return jnp.where(abs(x) < 0.01, x * (1 + x * (second + x * third)), elsewhere)


def _erfc(x: Array) -> Array:
    """Computes erfc by Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = jnp.zeros((), x.dtype)
    for coefficient in 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        series = (series + coefficient) * t
    tail = series * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


# The primitives that are exactly one operator, by the types that the operator takes.
_KINDS = {
    _FLOAT: {n: n.upper() for n in ("exp", "log", "sqrt", "sin", "cos", "tanh", "floor", "ceil")},
    NUMBERS: {"sub": "SUB", "neg": "NEG"},
    _BOOL: {"and": "LOGICAL_AND", "or": "LOGICAL_OR", "not": "LOGICAL_NOT", "xor": "NOT_EQUAL"},
}
_COMPARISONS = {
    **{"eq": "EQUAL", "lt": "LESS", "le": "LESS_EQUAL"},
    **{"ne": "NOT_EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL"},
}

RULES: dict[str, Rule] = {
    **{
        name: functools.partial(_element_wise, kind, takes)
        for takes, kinds in _KINDS.items()
        for name, kind in kinds.items()
    },
    **{name: functools.partial(_compare, kind) for name, kind in _COMPARISONS.items()},
    **dict.fromkeys(("add", "add_any"), functools.partial(_commutative, "ADD", 0)),
    "mul": _multiply,
    "max": functools.partial(_commutative, "MAXIMUM", -math.inf),
    "min": functools.partial(_commutative, "MINIMUM", math.inf),
    "div": _divide,
    "logistic": _logistic,
    "select_n": _select,
    "convert_element_type": _convert,
    "pow": _power,
    "rem": _remainder,
    "abs": _abs,
    "sign": _sign,
    "round": _round,
    # LiteRT's kernels clamp infinity to the largest float, so that counts as infinite too.
    "is_finite": by_rewriting(lambda x: abs(x) < np.finfo(np.float32).max),
    "exp2": by_rewriting(lambda x: jnp.exp(x * math.log(2))),
    "log1p": by_rewriting(lambda x: _near_zero(x, -1 / 2, 1 / 3, jnp.log(1 + x))),
    "expm1": by_rewriting(lambda x: _near_zero(x, 1 / 2, 1 / 6, jnp.exp(x) - 1)),
    "erf": by_rewriting(lambda x: 1 - _erfc(x)),
    "erfc": by_rewriting(_erfc),
}
