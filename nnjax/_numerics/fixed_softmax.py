"""Softmax and log-softmax of 8-bit codes, in 32-bit fixed point as the runtimes compute them.

Qk is the format with k integer bits, as in `fixed_activations`.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._numerics.fixed_activations import exp, fixed, look_up, reciprocal32
from nnjax._numerics.fixed_point import (
    INT32_MIN,
    Multiplier,
    leading_zeros,
    mul32,
    multiply,
    shift_left,
    shift_right,
)


def softmax8(codes: Array, scale: float, axis: int, output_bits: int) -> Array:
    """Returns the softmax of `scale * codes` along `axis`, in units of 2**-output_bits."""
    _, exps, total = _exponentials(codes, scale, axis)
    inverse, zeros = reciprocal32(total)
    bits = 43 - output_bits - zeros
    return jnp.where(bits > 31, 0, shift_right(mul32(exps, inverse), jnp.minimum(bits, 31)))


def log_softmax8(codes: Array, scale: float, axis: int) -> Array:
    """Returns the log-softmax of `scale * codes` along `axis`, in units of 1/16."""
    gaps, _, total = _exponentials(codes, scale, axis)
    return shift_right(jnp.maximum(gaps, -16 << 26) - _logarithm(total), 22)


def _exponentials(codes: Array, scale: float, axis: int) -> tuple[Array, Array, Array]:
    """Returns x - max(x) in Q5, its exp in Q0 and their sum in Q12, for x = scale * codes."""
    mantissa, shift = map(int, Multiplier.of(min(scale * 2**26, 2**31 - 1)))
    steps = np.arange(-255, 1)
    near = -steps * 2.0**shift <= 31 * 2**26
    gaps = multiply(np.where(near, steps, 0) << max(shift, 0), mantissa, 32) >> max(-shift, 0)
    tables = np.where(near, gaps, INT32_MIN), np.where(near, exp(gaps, 5, 32), 0)
    index = codes - codes.max(axis, keepdims=True) + 127
    found, exps = (look_up(table.astype(np.int32), index) for table in tables)
    return found, exps, shift_right(exps, 12).sum(axis, jnp.int32, keepdims=True)


def _logarithm(x: Array) -> Array:
    """Returns log(x) in Q5, for x >= 1 in Q12.

    It takes powers of sqrt(2) out of x by counting leading zeros, and approximates the logarithm of
    the remaining factor r with a rational function.
    """
    root, half = 2**0.25, fixed(math.sqrt(0.5), 32)
    zeros, lower_zeros = leading_zeros(x), leading_zeros(mul32(x, half))
    # r is in Q0, between sqrt(0.5) and 1. It is the smaller of two candidates, and a candidate
    # whose shift overflows is saturated so that the other one wins.
    lower = jnp.where(lower_zeros > zeros, 2**31 - 1, x << lower_zeros - 1)
    r = jnp.minimum(shift_left(mul32(x << zeros - 1, half), 1), lower)
    quarters = jnp.maximum(4 * (12 - zeros) + 1, 4 * (13 - lower_zeros) - 1)

    middle = fixed(1 / root, 32)
    p, q = middle + shift_right(r - middle, 1, halves_up=True), 2 * (r - middle)
    square = mul32(q, q)
    top = mul32(q, r) + mul32(mul32(q, square), fixed(11 / 240 * root, 32))
    bottom = mul32(p, fixed(2 / root - root, 32) + q + mul32(square, fixed(root / 20, 32)))
    inverse, _ = reciprocal32((bottom + mul32(q, fixed(root / 4, 32))) ^ INT32_MIN)
    octaves = mul32(quarters << 23, fixed(math.log(2), 32))
    return shift_left(octaves + mul32(shift_right(top, 6), inverse), 1)
