"""Exponentials and logarithms."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    SIGN,
    at_least,
    at_most,
    fma,
    from_bits,
    polynomial,
    to_bits,
)

LN2_HIGH = 0.693359375  # it has so few bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to a whole number
_SERIES = [1 / math.factorial(k) for k in range(2, 8)]  # of (exp(r) - 1 - r) / r**2


def _reduced_exp(r: Array) -> Array:
    """exp(r) - 1, for r within log(2) / 2 of zero."""
    return fma(r * r, polynomial(r, _SERIES), r)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """(e, p) with exp(x) = 2**n * (1 + p), where the low bits of e hold n + 127."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    return to_bits(shifted), _reduced_exp(fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x)))


def _scaled(e: Array, p: Array) -> Array:
    """From such parts. 2**n alone may be out of range, so it is applied in two halves."""
    n = (e & 511 ^ 256) - 256 - 127
    half = from_bits((n >> 1) + 127 << 23)
    return fma(half, p, half) * from_bits(n - (n >> 1) + 127 << 23)


def exp(x: Array) -> Array:
    return _scaled(*_exp_parts(at_least(at_most(x, 89.0), -88.0)))


def half_exp(x: Array) -> Array:
    """exp(x) / 2 for a positive x, even where exp(x) would overflow."""
    e, p = _exp_parts(at_most(x, 89.5))
    return _scaled(e - 1, p)


def exp_within_range(x: Array) -> Array:
    """For x within 87 of zero."""
    e, p = _exp_parts(x)
    scale = from_bits(e << 23)
    return fma(scale, p, scale)


def exp_of_sum(large: Array, small: Array) -> Array:
    """For a sum from -100 to 89, which is not rounded to a float first."""
    shifted = fma(large + small, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    high, low = fma(n, -LN2_HIGH, large), fma(n, -LN2_LOW, small)
    r = high + low
    return _scaled(to_bits(shifted), high + fma(r * r, polynomial(r, _SERIES), low))


def exp2(x: Array) -> Array:
    x = at_least(at_most(x, 128.0), -127.0)
    shifted = x + _ROUNDER
    return _scaled(to_bits(shifted), _reduced_exp((x - (shifted - _ROUNDER)) * math.log(2)))


def _expm1_within_range(x: Array) -> Array:
    e, p = _exp_parts(x)
    scale = from_bits(e << 23)
    return fma(scale, p, scale - 1)


def expm1(x: Array) -> Array:
    near = _expm1_within_range(at_least(at_most(x, 20.0), -20.0))
    return jnp.where(x > 20, exp(x), jnp.where(x == 0, x, near))


def logistic(x: Array) -> Array:
    e, p = _exp_parts(at_least(at_most(-x, 88.7), -20.0))
    return 1 / fma(from_bits(e << 23), p + 1, 1.0)  # at the top, 2**n is infinity


def tanh(x: Array) -> Array:
    size = at_most(lax.abs(x), 10.0)
    grown = _expm1_within_range(size + size)
    return from_bits(to_bits(grown / (grown + 2)) | to_bits(x) & SIGN)


def log_parts(x: Array) -> tuple[Array, Array]:
    """(n, f) with x = 2**n * (1 + f), where 1 + f is between the roots of 1/2 and of 2."""
    n = to_bits(x) - np.float32(math.sqrt(0.5)).view(np.int32) >> 23
    return n.astype(jnp.float32), from_bits(to_bits(x) - (n << 23)) - 1


def log(x: Array, base_two: bool = False, correction: Array | None = None) -> Array:
    whole, f = log_parts(x)
    s = f / (f + 2)  # log(1 + f) = 2 * atanh(s)
    tail = s * s * polynomial(s * s, [2 / k for k in (3, 5, 7, 9)])
    rest = fma(s, tail - f, f) if correction is None else f + fma(s, tail - f, correction)
    if base_two:
        result = fma(rest, 1 / math.log(2), whole)
    else:
        result = fma(whole, LN2_HIGH, fma(whole, LN2_LOW, rest))
    edge = jnp.where(x == 0, np.float32(-np.inf), jnp.where(x < 0, np.float32(np.nan), x))
    return jnp.where((x > 0) & (x < np.inf), result, edge)


def log1p(x: Array) -> Array:
    rounded = 1 + x
    corrected = log(rounded, correction=(x - (rounded - 1)) / rounded)
    return jnp.where(rounded == 1, x, corrected)
