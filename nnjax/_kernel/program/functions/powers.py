"""Powers and the cube root."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.exponentials import LN2_HIGH, LN2_LOW, exp_of_sum, log_parts
from nnjax._kernel.program.functions.scalars import (
    at_least,
    at_most,
    fma,
    from_bits,
    high_half,
    polynomial,
    times_sign,
    to_bits,
    where,
)

# Fitted: the cube root from 1 to 8, within 0.6%.
_CUBE_ROOT = 0.68168944, 0.364522, -0.043308407, 0.0023130875


class _Pair(NamedTuple):
    """A sum with about 34 bits. The high part has 12, so the product of two such is exact."""

    high: Array
    low: Array


def _sum(largest: Array, *others: Array) -> _Pair:
    high = high_half(sum(others, largest))
    return _Pair(high, sum(others, largest - high))


def _product(a: _Pair, b: _Pair) -> tuple[Array, Array]:
    """As two terms, of which the first is exact."""
    return a.high * b.high, fma(a.high, b.low, a.low * (b.high + b.low))


def _precise_log(x: Array) -> _Pair:
    """A power's error is that of the logarithm times up to 88, so a float is not enough."""
    n, f = log_parts(x)
    # log(1 + f) = 2 * atanh(s) = 2 / 3 * s * (3 + s**2 + 3 / 5 * s**4 + ...), for s = f / (f + 2).
    inverse, f_high = 1 / (f + 2), high_half(f)
    high = high_half(f * inverse)
    low = fma(-high, f - f_high, fma(-high, f_high, fma(high, -2.0, f))) * inverse
    s = high + low
    square = s * s
    tail = square * square * polynomial(square, [3 / k for k in (5, 7, 9, 11)])
    series = _sum(jnp.full_like(x, 3), high * high, fma(low, s + high, tail))
    two_thirds = _Pair(jnp.full_like(x, 2730 / 4096), jnp.full_like(x, 2 / 3 - 2730 / 4096))
    large, small = _product(_sum(*_product(_Pair(high, low), series)), two_thirds)
    return _sum(n * LN2_HIGH, large, fma(n, LN2_LOW, small))


def _exponent(y: Array) -> tuple[_Pair, Array, Array]:
    """A power's exponent of any type, with whether it is whole and whether it is odd."""
    if y.dtype != jnp.float32:
        low = y & 127  # float32 holds the rest exactly, up to where every power is out of range
        pair = _sum((y - low).astype(jnp.float32), low.astype(jnp.float32))
        return pair, jnp.ones_like(y, bool), y & 1 != 0
    size = lax.abs(y)
    shift = where(size < 2**23, 2.0**23, jnp.zeros_like(y))
    shifted = size + shift  # rounded to a whole number, with its units in the last bit
    is_whole = shifted - shift == size
    is_odd = is_whole & (size < 2**24) & (to_bits(shifted) & 1 != 0)
    # A larger exponent, even an infinite one, gives the same power: 0, 1 or infinity.
    return _sum(at_least(at_most(y, 2.0**32), -(2.0**32))), is_whole, is_odd


def power(x: Array, y: Array) -> Array:
    size, (exponent, is_whole, is_odd) = lax.abs(x), _exponent(y)
    large, small = _product(exponent, _precise_log(size))
    is_ordinary = (size > 0) & (size < np.inf)
    total = where(is_ordinary, large + small, (exponent.high + exponent.low) * (size - 1) * np.inf)
    result = where(total > 89, np.inf, where(total < -88, 0.0, exp_of_sum(large, small)))
    result = where(is_odd, times_sign(result, x), result)
    is_undefined = (total != total) | is_ordinary & (x < 0) & ~is_whole
    return where((x == 1) | (y == 0), 1.0, where(is_undefined, np.nan, result))


def cbrt(x: Array) -> Array:
    bits = to_bits(lax.abs(x))
    # |x| = 8**n * m, with m from 1 to 8. The product and the shift divide by three.
    n = (((bits >> 23) + 2) * math.ceil(2**16 / 3) >> 16) - 43
    m = from_bits(bits - (3 * n << 23))
    root = polynomial(m, _CUBE_ROOT)
    for _ in range(2):  # Newton's method
        square = root * root
        root -= fma(square, root, -m) / (3 * square)
    result = times_sign(from_bits(to_bits(root) + (n << 23)), x)
    return where((x != 0) & (lax.abs(x) < np.inf), result, x)
