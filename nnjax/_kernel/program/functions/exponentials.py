"""Exponentials and logarithms."""

import math
from decimal import Context
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    at_least,
    at_most,
    by_width,
    fma,
    format_of,
    from_bits,
    in_two_parts,
    polynomial,
    to_bits,
    where,
)

_LN2 = Fraction(Context(prec=40).ln(2))


def ln2_parts(x: Array) -> tuple[float, float]:
    """log(2) in two parts. The first has so few bits that its product with an exponent is exact."""
    return in_two_parts(_LN2, by_width(x, 9, 32))


def exp_limits(x: Array) -> tuple[float, float]:
    """Just beyond the range in which exp gives a normal number."""
    return by_width(x, (-88.0, 89.0), (-709.0, 710.0))


def _rounded(x: Array, factor: float | None = None) -> tuple[Array, Array]:
    """(e, n): the whole number n next to x * factor, and bits that end in n plus the bias."""
    rounder = format_of(x).rounder + format_of(x).bias
    shifted = x + rounder if factor is None else fma(x, factor, rounder)
    return to_bits(shifted), shifted - rounder


def _power_of_two(e: Array) -> Array:
    return from_bits(e << format_of(e).fraction)


def _series(r: Array) -> Array:
    """(exp(r) - 1 - r) / r**2"""
    return polynomial(r, [1 / math.factorial(k) for k in range(2, by_width(r, 8, 14))])


def _reduced_exp(r: Array) -> Array:
    """exp(r) - 1, for r within log(2) / 2 of zero."""
    return fma(r * r, _series(r), r)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """(e, p) with exp(x) = 2**n * (1 + p), where the low bits of e hold n plus the bias."""
    (e, n), (high, low) = _rounded(x, 1 / math.log(2)), ln2_parts(x)
    return e, _reduced_exp(fma(n, -low, fma(n, -high, x)))


def _scaled(e: Array, p: Array) -> Array:
    """From such parts. 2**n alone may be out of range, so it is applied in two halves."""
    bias = format_of(p).bias
    span = 2 * (bias + 1)
    n = (e & 2 * span - 1 ^ span) - span - bias
    half = _power_of_two((n >> 1) + bias)
    return fma(half, p, half) * _power_of_two(n - (n >> 1) + bias)


def exp(x: Array) -> Array:
    lowest, highest = exp_limits(x)
    return _scaled(*_exp_parts(at_least(at_most(x, highest), lowest)))


def half_exp(x: Array) -> Array:
    """exp(x) / 2 for a positive x, even where exp(x) would overflow."""
    e, p = _exp_parts(at_most(x, exp_limits(x)[1] + 0.5))
    return _scaled(e - 1, p)


def exp_within_range(x: Array) -> Array:
    """For x within 87 of zero."""
    e, p = _exp_parts(x)
    scale = _power_of_two(e)
    return fma(scale, p, scale)


def exp_of_sum(large: Array, small: Array) -> Array:
    """The sum is not rounded to a float first. It may be a tenth below the `exp_limits`."""
    (e, n), (ln2_high, ln2_low) = _rounded(large + small, 1 / math.log(2)), ln2_parts(large)
    high, low = fma(n, -ln2_high, large), fma(n, -ln2_low, small)
    r = high + low
    return _scaled(e, high + fma(r * r, _series(r), low))


def exp2(x: Array) -> Array:
    bias = format_of(x).bias
    x = at_least(at_most(x, bias + 1), -bias)
    e, n = _rounded(x)
    return _scaled(e, _reduced_exp((x - n) * math.log(2)))


def _dwarfs_one(x: Array) -> float:
    """From here on, adding 1 to exp(x) changes nothing."""
    return by_width(x, 20.0, 40.0)


def _expm1_within_range(x: Array) -> Array:
    e, p = _exp_parts(x)
    scale = _power_of_two(e)
    return fma(scale, p, scale - 1)


def expm1(x: Array) -> Array:
    limit = _dwarfs_one(x)
    near = _expm1_within_range(at_least(at_most(x, limit), -limit))
    return jnp.where(x > limit, exp(x), jnp.where(x == 0, x, near))


def logistic(x: Array) -> Array:
    e, p = _exp_parts(at_least(at_most(-x, by_width(x, 88.7, 709.7)), -_dwarfs_one(x)))
    return 1 / fma(_power_of_two(e), p + 1, 1.0)  # at the top, 2**n is infinity


def tanh(x: Array) -> Array:
    size = at_most(lax.abs(x), _dwarfs_one(x) / 2)
    grown = _expm1_within_range(size + size)
    return from_bits(to_bits(grown / (grown + 2)) | to_bits(x) & format_of(x).sign)


def log_parts(x: Array) -> tuple[Array, Array]:
    """(n, f) with x = 2**n * (1 + f), where 1 + f is between the roots of 1/2 and of 2."""
    form = format_of(x)
    n = to_bits(x) - form.bits(math.sqrt(0.5)) >> form.fraction
    # Few CPUs can convert vectors of int64.
    return n.astype(jnp.int32).astype(x.dtype), from_bits(to_bits(x) - (n << form.fraction)) - 1


def log(x: Array, base_two: bool = False, correction: Array | None = None) -> Array:
    whole, f = log_parts(x)
    s = f / (f + 2)  # log(1 + f) = 2 * atanh(s)
    tail = s * s * polynomial(s * s, [2 / k for k in range(3, by_width(x, 11, 23), 2)])
    rest = fma(s, tail - f, f) if correction is None else f + fma(s, tail - f, correction)
    if base_two:
        result = fma(rest, 1 / math.log(2), whole)
    else:
        high, low = ln2_parts(x)
        result = fma(whole, high, fma(whole, low, rest))
    edge = where(x == 0, -np.inf, where(x < 0, np.nan, x))
    return jnp.where((x > 0) & (x < np.inf), result, edge)


def log1p(x: Array) -> Array:
    rounded = 1 + x
    corrected = log(rounded, correction=(x - (rounded - 1)) / rounded)
    return jnp.where(rounded == 1, x, corrected)
