"""Element-wise primitives as JAX functions of simpler ones, for scalars.

A renderer traces each once, and writes its equations out for whole vectors. Results below
float32's normal range may be anything down to zero: XLA's threads flush them anyway.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from nnjax._jaxpr.rewrites import ELEMENT_WISE

# a * b + c, with one rounding where the CPU can. Nothing else in a kernel is ever contracted.
_multiply_add_p = Primitive("multiply_add")
_multiply_add_p.def_abstract_eval(lambda a, b, c: a)

_SIGN = np.int32(-(2**31))
_LN2_HIGH = 0.693359375  # it has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to a whole number


def _fma(*operands: Array | float) -> Array:
    return _multiply_add_p.bind(*(np.float32(a) if isinstance(a, float) else a for a in operands))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _at_most(x: Array, limit: float) -> Array:
    """NaN passes through, and this is one instruction where `minimum` takes several."""
    return lax.select(np.float32(limit) < x, np.float32(limit), x)


def _at_least(x: Array, limit: float) -> Array:
    return lax.select(np.float32(limit) > x, np.float32(limit), x)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """From the lowest power up, in pairs, so that few steps wait for one another."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [_fma(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _reduced_exp(r: Array) -> Array:
    """exp(r) - 1, for r within log(2) / 2 of zero."""
    return _fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """(e, p) with exp(x) = 2**n * (1 + p), where the low bits of e hold n + 127."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return _bits(shifted), _reduced_exp(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)))


def _scaled(e: Array, p: Array) -> Array:
    """From such parts. 2**n alone may be out of range, so it is applied in two halves."""
    n = (e & 511 ^ 256) - 256 - 127
    half = _float((n >> 1) + 127 << 23)
    return _fma(half, p, half) * _float(n - (n >> 1) + 127 << 23)


def _exp(x: Array) -> Array:
    return _scaled(*_exp_parts(_at_least(_at_most(x, 89.0), -88.0)))


def _exp2(x: Array) -> Array:
    x = _at_least(_at_most(x, 128.0), -127.0)
    shifted = x + _ROUNDER
    return _scaled(_bits(shifted), _reduced_exp((x - (shifted - _ROUNDER)) * math.log(2)))


def _expm1_within_range(x: Array) -> Array:
    e, p = _exp_parts(x)
    scale = _float(e << 23)
    return _fma(scale, p, scale - 1)


def _expm1(x: Array) -> Array:
    near = _expm1_within_range(_at_least(_at_most(x, 20.0), -20.0))
    return jnp.where(x > 20, _exp(x), jnp.where(x == 0, x, near))


def _logistic(x: Array) -> Array:
    e, p = _exp_parts(_at_least(_at_most(-x, 88.7), -20.0))
    return 1 / _fma(_float(e << 23), p + 1, 1.0)  # at the top, 2**n is infinity


def _tanh(x: Array) -> Array:
    size = _at_most(lax.abs(x), 10.0)
    grown = _expm1_within_range(size + size)
    return _float(_bits(grown / (grown + 2)) | _bits(x) & _SIGN)


def _log(x: Array, base_two: bool = False) -> Array:
    # x = 2**n * m, with m between the roots of 1/2 and of 2.
    n = _bits(x) - np.float32(math.sqrt(0.5)).view(np.int32) >> 23
    f = _float(_bits(x) - (n << 23)) - 1
    s = f / (f + 2)  # log(m) = 2 * atanh(s)
    tail = s * s * _polynomial(s * s, [2 / k for k in (3, 5, 7, 9)])
    whole, rest = n.astype(jnp.float32), _fma(s, tail - f, f)
    if base_two:
        result = _fma(rest, 1 / math.log(2), whole)
    else:
        result = _fma(whole, _LN2_HIGH, _fma(whole, _LN2_LOW, rest))
    edge = jnp.where(x == 0, np.float32(-np.inf), jnp.where(x < 0, np.float32(np.nan), x))
    return jnp.where((x > 0) & (x < np.inf), result, edge)


def _log1p(x: Array) -> Array:
    rounded = 1 + x
    corrected = _log(rounded) * (x / (rounded - 1))
    return jnp.where((rounded == 1) | (x == np.inf), x, corrected)


def _horner(x: Array, *coefficients: Array) -> Array:
    """`lax.polynomial`, which fixes the order of the roundings."""
    return functools.reduce(lambda total, low: _fma(x, total, low), reversed(coefficients))


def _sign(x: Array) -> Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def widen(x: Array) -> Array:
    """From float16 or bfloat16 to float32. Not every CPU has an instruction for it."""
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32)
    if x.dtype == jnp.bfloat16:
        return _float(bits << 16)
    size = bits & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
    small = _bits(size.astype(jnp.float32) * 2.0**-24)
    return _float(jnp.where(size < 0x400, small, normal) | (bits << 16) & _SIGN)


def narrow(x: Array, *, dtype: np.dtype) -> Array:
    """From float32 to float16 or bfloat16, with halves rounded to even."""
    size = _bits(x) & ~_SIGN
    if dtype == jnp.bfloat16:
        bits, nan = size + 0x7FFF + (size >> 16 & 1) >> 16, 0x7FC0
    else:
        normal = jnp.minimum(size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)
        small = _bits(_float(size) + 0.5) - np.float32(0.5).view(np.int32)
        bits, nan = jnp.where(size < 113 << 23, small, normal), 0x7E00
    bits = jnp.where(x != x, nan, bits) | _bits(x) >> 16 & 0x8000
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)


FOR_FLOATS: dict[str, Callable[..., Array]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "logistic": _logistic,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "log2": functools.partial(_log, base_two=True),
    "polynomial": _horner,
    "fmuladd": _fma,
    "is_finite": lambda x: lax.abs(x) < np.inf,
}
FOR_NUMBERS: dict[str, Callable[..., Array]] = {**ELEMENT_WISE, "sign": _sign}
