"""Functions with only one right result, which they find from the bits."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    SIGN,
    fma,
    from_bits,
    significand,
    times_sign,
    to_bits,
    where,
)

_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the low bits


def sign(x: Array) -> Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


def nextafter(x: Array, y: Array) -> Array:
    """As in XLA, it steps through the subnormals too, so it compares only their bits."""

    def rank(a: Array) -> Array:
        return where(to_bits(a) < 0, SIGN - to_bits(a), to_bits(a))

    step = where((rank(x) < rank(y)) ^ (rank(x) < 0), 1, jnp.full((), -1, jnp.int32))
    bits = where(rank(x) == 0, to_bits(y) & SIGN | 1, to_bits(x) + step)
    return where((x != x) | (y != y), np.nan, where(rank(x) == rank(y), y, from_bits(bits)))


def rem(x: Array, y: Array) -> Array:
    """For significands a and m, and exponents that differ by d, this is a * 2**d modulo m.

    Three squarings give the power of two.
    """
    size, divisor = lax.abs(x), lax.abs(y)
    d, m = (to_bits(size) >> 23) - (to_bits(divisor) >> 23), significand(y)
    inverse = 1 / m.astype(jnp.float32)

    def reduced(*factors: Array) -> Array:
        """Their product, less a multiple of m. It is within m of zero if the product is in int32.

        The quotient, of up to 22 bits, is only estimated. It is off by a few at most, so the
        difference fits in int32, and the products may wrap around.
        """
        estimate = functools.reduce(lax.mul, (a.astype(jnp.float32) for a in factors))
        quotient = to_bits(fma(estimate, inverse, _ROUNDER)) - np.float32(_ROUNDER).view(np.int32)
        return functools.reduce(lax.mul, factors) - quotient * m

    one = jnp.ones_like(m)
    scale = reduced(one << (d >> 3 & 31))  # 1 << 31 is negative, but its square is right
    for _ in range(3):
        scale = reduced(reduced(scale, scale))
    rest = reduced(reduced(scale, significand(x) - m), one << (d & 7))
    rest = where(rest < 0, rest + m, rest).astype(jnp.float32)
    result = times_sign(rest * 2.0**-23 * from_bits(to_bits(divisor) & -(2**23)), x)
    return where((size < np.inf) & (divisor > 0), where(size < divisor, x, result), np.nan)


def widen(x: Array) -> Array:
    """From float16 or bfloat16 to float32. Not every CPU has an instruction for it."""
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32)
    if x.dtype == jnp.bfloat16:
        return from_bits(bits << 16)
    size = bits & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
    small = to_bits(size.astype(jnp.float32) * 2.0**-24)
    return from_bits(jnp.where(size < 0x400, small, normal) | (bits << 16) & SIGN)


def narrow(x: Array, *, dtype: np.dtype) -> Array:
    """From float32 to float16 or bfloat16, with halves rounded to even."""
    size = to_bits(x) & ~SIGN
    if dtype == jnp.bfloat16:
        bits, nan = size + 0x7FFF + (size >> 16 & 1) >> 16, 0x7FC0
    else:
        normal = jnp.minimum(size - (112 << 23) + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)
        small = to_bits(from_bits(size) + 0.5) - np.float32(0.5).view(np.int32)
        bits, nan = jnp.where(size < 113 << 23, small, normal), 0x7E00
    bits = jnp.where(x != x, nan, bits) | to_bits(x) >> 16 & 0x8000
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)
