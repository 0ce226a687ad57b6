"""Powers and the cube root."""

import math
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.exponentials import (
    exp_limits,
    exp_of_sum,
    ln2_parts,
    log_parts,
)
from nnjax._kernel.program.functions.scalars import (
    at_least,
    at_most,
    by_width,
    fma,
    format_of,
    from_bits,
    high_half,
    in_two_parts,
    polynomial,
    times_sign,
    to_bits,
    where,
)

# Fitted: the cube root from 1 to 8, within 0.6%.
_CUBE_ROOT = 0.68168944, 0.364522, -0.043308407, 0.0023130875


class _Pair(NamedTuple):
    """A number held as high + low, with almost 1.5 times the digits of a float.

    The high part has only half a float's digits, as `high_half` leaves it.
    """

    high: Array
    low: Array


def _sum(largest: Array, *others: Array) -> _Pair:
    high = high_half(sum(others, largest))
    return _Pair(high, sum(others, largest - high))


def _product(a: _Pair, b: _Pair) -> tuple[Array, Array]:
    """Returns a * b as the sum of two terms, of which the first is exact."""
    return a.high * b.high, fma(a.high, b.low, a.low * (b.high + b.low))


def _precise_log(x: Array) -> _Pair:
    """Returns log(x) with extra precision.

    A power's relative error is up to 88 times the logarithm's, or 709 times in float64.
    """
    n, f = log_parts(x)
    # log(1 + f) = 2 * atanh(s) = 2 / 3 * s * (3 + s**2 + 3 / 5 * s**4 + ...), for s = f / (f + 2).
    inverse, f_high = 1 / (f + 2), high_half(f)
    high = high_half(f * inverse)
    low = fma(-high, f - f_high, fma(-high, f_high, fma(high, -2.0, f))) * inverse
    s = high + low
    square = s * s
    tail = square * square * polynomial(square, [3 / k for k in range(5, by_width(x, 13, 29), 2)])
    series = _sum(jnp.full_like(x, 3), high * high, fma(low, s + high, tail))
    parts = in_two_parts(Fraction(2, 3), format_of(x).digits // 2)
    two_thirds = _Pair(*(jnp.full_like(x, a) for a in parts))
    ln2_high, ln2_low = ln2_parts(x)
    large, small = _product(_sum(*_product(_Pair(high, low), series)), two_thirds)
    return _sum(n * ln2_high, large, fma(n, ln2_low, small))


def _exponent(y: Array, x: Array) -> tuple[_Pair, Array, Array]:
    """Returns the exponent y as a pair in x's dtype, whether it is whole, and whether it is odd."""
    form = format_of(x)
    if y.dtype != x.dtype:
        # y is an integer. Without its low bits it is exact as a float, unless it is so large that
        # every power is out of range.
        low = y & min(form.bias, np.iinfo(y.dtype).max)
        pair = _sum((y - low).astype(x.dtype), low.astype(x.dtype))
        return pair, jnp.ones_like(y, bool), y & 1 != 0
    size = lax.abs(y)
    shift = where(size < 2.0**form.fraction, 2.0**form.fraction, jnp.zeros_like(y))
    shifted = size + shift  # rounded to a whole number, with its units in the last bit
    is_whole = shifted - shift == size
    is_odd = is_whole & (size < 2.0**form.digits) & (to_bits(shifted) & 1 != 0)
    # A larger exponent, even an infinite one, gives the same power: 0, 1 or infinity.
    return _sum(at_least(at_most(y, 2.0**form.width), -(2.0**form.width))), is_whole, is_odd


def power(x: Array, y: Array) -> Array:
    size = lax.abs(x)
    exponent, is_whole, is_odd = _exponent(y, x)
    large, small = _product(exponent, _precise_log(size))
    is_ordinary = (size > 0) & (size < np.inf)
    total = where(is_ordinary, large + small, (exponent.high + exponent.low) * (size - 1) * np.inf)
    lowest, highest = exp_limits(x)
    result = where(total > highest, np.inf, where(total < lowest, 0.0, exp_of_sum(large, small)))
    result = where(is_odd, times_sign(result, x), result)
    is_undefined = (total != total) | is_ordinary & (x < 0) & ~is_whole
    return where((x == 1) | (y == 0), 1.0, where(is_undefined, np.nan, result))


def cbrt(x: Array) -> Array:
    bits = to_bits(lax.abs(x))
    _, fraction, bias = format_of(x)
    # |x| = 8**n * m, with m from 1 to 8. The product and the shift divide by three.
    n = (((bits >> fraction) + -bias % 3) * math.ceil(2**16 / 3) >> 16) - math.ceil(bias / 3)
    m = from_bits(bits - (3 * n << fraction))
    root = polynomial(m, _CUBE_ROOT)
    for _ in range(by_width(x, 2, 3)):  # Newton's method
        square = root * root
        root -= fma(square, root, -m) / (3 * square)
    result = times_sign(from_bits(to_bits(root) + (n << fraction)), x)
    return where((x != 0) & (lax.abs(x) < np.inf), result, x)
