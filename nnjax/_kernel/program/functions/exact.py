"""Functions whose results are exactly defined. Most work on the bits of a float."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    at_most,
    by_width,
    fma,
    format_of,
    from_bits,
    significand,
    times_sign,
    to_bits,
    to_float,
    where,
)

_SIGN = np.int32(-(2**31))  # of a float32


def sign(x: Array) -> Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def flushed(x: Array) -> Array:
    """Flushes a subnormal float to a zero of the same sign. An integer is returned as it is."""
    if x.dtype.kind != "f":
        return x
    return where(lax.abs(x) < np.finfo(x.dtype).tiny, from_bits(to_bits(x) & format_of(x).sign), x)


def round_away(x: Array) -> Array:
    """Rounds to the nearest integer, with halves away from zero."""
    size = lax.abs(x)
    large = 2.0 ** format_of(x).fraction  # every float from here up is an integer
    even = at_most(size, large) + large - large
    return times_sign(where(size < large, even + (size - even == 0.5).astype(x.dtype), size), x)


def nextafter(x: Array, y: Array) -> Array:
    """Steps through the subnormals too, as XLA does.

    It compares bit patterns, since a comparison of floats would take subnormals for zero.
    """
    sign = format_of(x).sign

    def rank(a: Array) -> Array:
        return where(to_bits(a) < 0, sign - to_bits(a), to_bits(a))

    step = where((rank(x) < rank(y)) ^ (rank(x) < 0), 1, jnp.full((), -1, sign.dtype))
    bits = where(rank(x) == 0, to_bits(y) & sign | 1, to_bits(x) + step)
    return where((x != x) | (y != y), np.nan, where(rank(x) == rank(y), y, from_bits(bits)))


def rem(x: Array, y: Array) -> Array:
    """Returns the exact remainder of x / y, as C's `fmod` does, without a loop.

    If x and y have the integer significands a and m, and their exponents differ by d, then the
    remainder's significand is a * 2**d modulo m. Repeated squaring modulo m gives the power of two.
    """
    size, divisor = lax.abs(x), lax.abs(y)
    form = format_of(x)
    squarings = by_width(x, 3, 5)
    d = (to_bits(size) >> form.fraction) - (to_bits(divisor) >> form.fraction)
    m = significand(y)
    inverse = 1 / to_float(m)

    def reduced(*factors: Array) -> Array:
        """Returns the product of the factors, minus a multiple of m.

        The result is within m of zero if the product fits in a word. The quotient, two bits shorter
        than m, is only estimated. It is off by a few at most, so the difference fits in a word even
        where the products wrap around.
        """
        estimate = functools.reduce(lax.mul, map(to_float, factors))
        quotient = to_bits(fma(estimate, inverse, form.rounder)) - form.bits(form.rounder)
        return functools.reduce(lax.mul, factors) - quotient * m

    one = jnp.ones_like(m)
    # A shift into the sign bit gives a negative number, but its square is still right.
    scale = reduced(one << (d >> squarings & form.width - 1))
    for _ in range(squarings):
        scale = reduced(reduced(scale, scale))
    rest = reduced(reduced(scale, significand(x) - m), one << (d & 2**squarings - 1))
    rest = to_float(where(rest < 0, rest + m, rest)) * 2.0**-form.fraction
    result = times_sign(rest * from_bits(to_bits(divisor) & -(2**form.fraction)), x)
    return where((size < np.inf) & (divisor > 0), where(size < divisor, x, result), np.nan)


def widen(x: Array) -> Array:
    """Converts float16 or bfloat16 to float32. Not every CPU has an instruction for that."""
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32)
    if x.dtype == jnp.bfloat16:
        return from_bits(bits << 16)
    size = bits & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
    small = to_bits(size.astype(jnp.float32) * 2.0**-24)
    return from_bits(jnp.where(size < 0x400, small, normal) | (bits << 16) & _SIGN)


def rounded_to_odd(x: Array) -> Array:
    """Converts float64 to a float32 that `narrow` rounds as it would round x itself.

    The last bit is set if any lower bit is dropped, which avoids the error of rounding twice.
    """
    dropped = 2**29 - 1
    return from_bits((to_bits(x) | (to_bits(x) & dropped) + dropped) & ~dropped).astype(jnp.float32)


def narrow(x: Array, *, dtype: np.dtype) -> Array:
    """Converts float32 to float16 or bfloat16, with halves rounded to even."""
    size = to_bits(x) & ~_SIGN
    if dtype == jnp.bfloat16:
        bits, nan = size + 0x7FFF + (size >> 16 & 1) >> 16, 0x7FC0
    else:
        normal = jnp.minimum(size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)
        small = to_bits(from_bits(size) + 0.5) - np.float32(0.5).view(np.int32)
        bits, nan = jnp.where(size < 113 << 23, small, normal), 0x7E00
    bits = jnp.where(x != x, nan, bits) | to_bits(x) >> 16 & 0x8000
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)
