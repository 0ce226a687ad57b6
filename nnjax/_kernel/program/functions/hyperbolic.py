"""The hyperbolic functions and their inverses. tanh is in `exponentials`."""

import math

import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.exponentials import half_exp, log1p
from nnjax._kernel.program.functions.scalars import by_width, fma, polynomial, times_sign, where


def sinh(x: Array) -> Array:
    size, square = lax.abs(x), x * x
    series = polynomial(square, [1 / math.factorial(k) for k in range(3, by_width(x, 13, 21), 2)])
    half = half_exp(size)
    return times_sign(where(size < 1, fma(size * square, series, size), half - 0.25 / half), x)


def cosh(x: Array) -> Array:
    size, square = lax.abs(x), x * x
    series = polynomial(square, [1 / math.factorial(k) for k in range(2, by_width(x, 12, 20), 2)])
    half = half_exp(size)
    return where(size < 1, fma(square, series, 1.0), half + 0.25 / half)


def _inverse(size: Array, grown: Array) -> Array:
    """Returns log(1 + grown), the last step of asinh and acosh.

    For a huge `size`, `grown` may have overflowed, so the result is computed as log(2 * size).
    """
    is_huge = size > by_width(size, 2.0**25, 2.0**54)  # so that adding 1 changes nothing
    result = log1p(where(is_huge, size, grown))
    return where(is_huge, result + math.log(2), result)


def asinh(x: Array) -> Array:
    size, square = lax.abs(x), x * x
    return times_sign(_inverse(size, size + square / (1 + lax.sqrt(1 + square))), x)


def acosh(x: Array) -> Array:
    excess = x - 1
    grown = excess + lax.sqrt(fma(excess, excess, 2 * excess))
    return where(x < 1, np.nan, _inverse(x, grown))


def atanh(x: Array) -> Array:
    size = lax.abs(x)
    ratio = size / (1 - size)
    # This equals 2 * ratio. In this form, for a small x, the division's error affects only a small
    # term.
    grown = 2 * fma(size, ratio, size)
    return where(size > 1, np.nan, times_sign(0.5 * log1p(grown), x))
