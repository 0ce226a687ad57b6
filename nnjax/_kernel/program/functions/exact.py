"""Functions with only one right result, which they find from the bits."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import SIGN, from_bits, to_bits


def sign(x: Array) -> Array:
    one = jnp.ones_like(x)
    return lax.select(x > 0, one, lax.select(x < 0, -one, x))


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
