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
    """Returns log(2) as high + low. High is so short that its product with an exponent is exact."""
    return in_two_parts(_LN2, by_width(x, 9, 32))


def exp_limits(x: Array) -> tuple[float, float]:
    """Returns limits for x just outside the range in which exp(x) is a normal number."""
    return by_width(x, (-88.0, 89.0), (-709.0, 710.0))


def _rounded(x: Array, factor: float | None = None) -> tuple[Array, Array]:
    """Returns (e, n): n is x * factor rounded to an integer, as a float.

    The low bits of the integer e hold n plus the exponent's bias.
    """
    rounder = format_of(x).rounder + format_of(x).bias
    shifted = x + rounder if factor is None else fma(x, factor, rounder)
    return to_bits(shifted), shifted - rounder


def _power_of_two(e: Array) -> Array:
    """Returns 2**n, where the low bits of e hold n plus the exponent's bias."""
    return from_bits(e << format_of(e).fraction)


def _series(r: Array) -> Array:
    """(exp(r) - 1 - r) / r**2"""
    return polynomial(r, [1 / math.factorial(k) for k in range(2, by_width(r, 8, 14))])


def _reduced_exp(r: Array) -> Array:
    """exp(r) - 1, for r within log(2) / 2 of zero."""
    return fma(r * r, _series(r), r)


def _exp_parts(x: Array) -> tuple[Array, Array]:
    """Returns (e, p) with exp(x) = 2**n * (1 + p). The low bits of e hold n plus the bias."""
    e, n = _rounded(x, 1 / math.log(2))
    high, low = ln2_parts(x)
    return e, _reduced_exp(fma(n, -low, fma(n, -high, x)))


def _scaled(e: Array, p: Array) -> Array:
    """Returns 2**n * (1 + p), from the results of `_exp_parts`.

    2**n alone may be out of range, so it is applied in two halves.
    """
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
    """exp(x) with no clamping, for |x| up to 87."""
    e, p = _exp_parts(x)
    scale = _power_of_two(e)
    return fma(scale, p, scale)


def exp_of_sum(large: Array, small: Array) -> Array:
    """exp(large + small), without first rounding the sum to a float.

    The sum is not clamped. It may be as much as a tenth below the lower of the `exp_limits`.
    """
    e, n = _rounded(large + small, 1 / math.log(2))
    ln2_high, ln2_low = ln2_parts(large)
    high, low = fma(n, -ln2_high, large), fma(n, -ln2_low, small)
    r = high + low
    return _scaled(e, high + fma(r * r, _series(r), low))


def exp2(x: Array) -> Array:
    bias = format_of(x).bias
    x = at_least(at_most(x, bias + 1), -bias)
    e, n = _rounded(x)
    return _scaled(e, _reduced_exp((x - n) * math.log(2)))


def _dwarfs_one(x: Array) -> float:
    """Returns a limit above which exp(x) + 1 rounds to exp(x)."""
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
    """Returns (n, f) with x = 2**n * (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2)."""
    form = format_of(x)
    n = to_bits(x) - form.bits(math.sqrt(0.5)) >> form.fraction
    # Few CPUs can convert vectors of int64.
    return n.astype(jnp.int32).astype(x.dtype), from_bits(to_bits(x) - (n << form.fraction)) - 1


def log(x: Array, base_two: bool = False, correction: Array | None = None) -> Array:
    """The natural or base-2 logarithm. A small `correction` is added to the natural logarithm."""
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
