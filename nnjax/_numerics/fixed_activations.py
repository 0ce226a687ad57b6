"""Activations and layer norm on fixed-point values, bit for bit as NNAPI and TFLite have them.

The values are held in int32 arrays. A value in the format Qk has k integer bits, so a 16-bit one
stands for `raw / 2**(15 - k)`. Q0 covers [-1, 1), and Q3 covers [-8, 8).

Sigmoid and tanh are the devices' own approximations, which differ from the true functions by up to
12 codes. Each is computed once in NumPy for all 65,536 inputs, and then looked up. Exported C has
no room for such tables, so it computes each value.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
from nnjax._jaxpr.native import natively, writing_c
from nnjax._numerics.fixed_point import (
    Ints,
    Multiplier,
    inverse_sqrt,
    leading_zeros,
    mul32,
    multiply,
    saturate,
    shift_left,
    shift_right,
)


def sigmoid16(a: Array) -> Array:
    """Returns the sigmoid of 16-bit values in Q3, as 16-bit values in Q0."""
    return _activate16(sigmoid, a, 3)


def tanh16(a: Array, k: int = 3) -> Array:
    """Returns the tanh of 16-bit values in Qk, for k in 0..6, as 16-bit values in Q0."""
    return _activate16(tanh, a, k)


def _activate16(f: Callable[..., AnyArray], a: Array, k: int) -> Array:
    if writing_c.value:
        return natively(_computed, a, activation=f, k=k)
    return look_up(_table(f, k), a)


def _computed(a: Array, *, activation: Callable[..., Array], k: int) -> Array:
    return activation(saturate(a, 16), k, 16).astype(jnp.int16)


def look_up(table: np.ndarray, a: Array) -> Array:
    """Returns `table[a + len(table) // 2]` as int32. The indices must be in bounds."""
    sharding = jax.typeof(a).sharding
    entries = (
        jnp.asarray(table)
        .at[a + len(table) // 2]
        .get(
            mode="promise_in_bounds",
            wrap_negative_indices=False,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )
    )
    return entries.astype(jnp.int32)


@functools.cache
def _table(f: Callable[..., np.ndarray], k: int) -> np.ndarray:
    return f(np.arange(-(2**15), 2**15, dtype=np.int32), k, 16).astype(np.int16)


def sigmoid(a: Ints, k: int, bits: int) -> Ints:
    """Computes the sigmoid of `bits`-bit values in Qk, and returns it in Q0.

    The dtype of `a` must have twice that many bits, to hold the products.
    """
    y = saturate(2 * _inverse_of_one_plus_exp(a, k, bits), bits)
    return _where(a == 0, fixed(1 / 2, bits), _where(a > 0, y, fixed(1, bits) - 1 - y))


def tanh(a: Ints, k: int, bits: int) -> Ints:
    """Computes tanh as `2 * sigmoid(2 * a) - 1`, with the formats of `sigmoid`."""
    y = saturate(4 * (_inverse_of_one_plus_exp(a, k + 1, bits) - fixed(1, bits, 2)), bits)
    return _where(a == 0, 0, _where(a > 0, y, -y))


def _inverse_of_one_plus_exp(a: Ints, k: int, bits: int) -> Ints:
    """Returns 2 / (1 + exp(-|a|)) in Q2, for `a` in Qk."""
    return _reciprocal(exp(-abs(a), k, bits), functools.partial(multiply, bits=bits), bits)


def _where(condition: Ints, yes: Ints | int, no: Ints) -> Ints:
    """Calls `jnp.where` on JAX arrays and `np.where` on NumPy arrays."""
    return (jnp if isinstance(no, Array) else np).where(condition, yes, no)


def fixed(value: float, bits: int, k: int = 0) -> int:
    """Returns the `bits`-bit integer that stands for `value` in Qk."""
    return round(value * 2 ** (bits - 1 - k))


def exp(a: Ints, k: int, bits: int) -> Ints:
    """Returns exp(a) in Q0, for a <= 0 in Qk.

    It splits `a` into a `rest` in [-1/4, 0) and a whole number of quarters. A Taylor series around
    -1/8 gives exp(rest), and each set bit in the number of quarters multiplies that by a constant.
    """
    mul = functools.partial(multiply, bits=bits)
    quarter, middle = fixed(1 / 4, bits, k), fixed(math.exp(-1 / 8), bits)
    rest = (a & quarter - 1) - quarter
    x = saturate(rest << k, bits) + fixed(1 / 8, bits)
    x2 = mul(x, x)
    series = shift_right(mul(shift_right(mul(x2, x2), 2) + mul(x2, x), fixed(1 / 3, bits)) + x2, 1)
    y = saturate(middle + mul(x + series, middle), bits)
    for bit in range(min(k + 2, 7)):
        factor = fixed(math.exp(-(2**bit) / 4), bits)
        y = _where((rest - a) & quarter << bit != 0, mul(y, factor), y)
    return _where(a == 0, fixed(1, bits) - 1, _where(a < -128 * quarter, 0, y))


def _reciprocal(e: Ints, mul: Callable[[Ints, Ints | int], Ints], bits: int) -> Ints:
    """Returns 2 / (1 + e) in Q2, for e in Q0, by three iterations of Newton's method."""
    half = (e >> 1) + fixed(1 / 2, bits)
    x = fixed(48 / 17, bits, 2) + mul(half, fixed(-32 / 17, bits, 2))
    for _ in range(3):
        x = x + shift_left(mul(x, fixed(1, bits, 2) - mul(half, x)), 2, bits)
    return x


def reciprocal32(x: Array) -> tuple[Array, Array]:
    """Returns (m, n) with 1 / x = m * 2**(n - 62), for x > 0. n counts the leading zeros of x."""
    zeros = leading_zeros(x)
    return shift_left(_reciprocal((x << zeros) & 2**31 - 1, mul32, 32), 1), zeros


def hard_swish8(codes: Array, scale: float, output_scale: float) -> Array:
    """Computes `x * relu6(x + 3) / 6` for 8-bit codes, with TFLite's 16-bit arithmetic.

    `codes` are in units of `scale` and the result in units of `output_scale`. Neither includes a
    zero point.
    """

    def short(ratio: np.float32) -> tuple[int, int]:
        multiplier = Multiplier.of(ratio)
        return int(multiplier.short_mantissa()), int(multiplier.exponent)

    x, unit = codes << 7, np.float32(scale / 128)
    mantissa, exponent = short(unit / np.float32(3 / 32768))
    ramp = multiply(saturate(x << min(max(exponent - 1, 0), 16), 16), mantissa)
    ramp = saturate(2 * ramp, 16) if exponent > 0 else shift_right(ramp, -exponent)
    mantissa, exponent = short(unit / np.float32(output_scale))
    product = lax.div(((ramp + 2**15) >> 1) * multiply(x, mantissa), np.int32(2**15))
    return shift_right(product, -exponent) if exponent <= 0 else product << exponent


def layer_norm16(z: Array, weights: Array, bias: Array | int, scale: float) -> Array:
    """Applies layer norm along the last axis of 16-bit values, and returns 16 bits in Q3.

    `weights` are in units of `scale`, and `bias` in units of `scale / 1024`.
    """
    mean, variance = _moments(z)
    floor = min(max(1, int(np.float32(10000) * np.float32(scale))), 2**30)
    normalized = inverse_sqrt(jnp.where(variance < 1, floor, variance))(1024 * z - mean)
    mantissa, exponent = Multiplier.of(np.float32(scale))
    scaled = shift_right(normalized * weights.astype(jnp.int32) + bias, 10)
    return saturate(Multiplier(mantissa, exponent + 12)(scaled), 16)


def _moments(z: Array) -> tuple[Array, Array]:
    """Returns 1024 times the mean of the last axis, and the variance as the devices round it.

    With U units and m for the first result, the variance is
    `(sum(z**2) * (2**20 // U) - m**2) >> 20`. That needs 50 bits on the way, so it is computed in
    digits of 10 bits.
    """
    units = z.shape[-1]

    def total(a: Array) -> Array:
        return a.sum(-1, jnp.int32, keepdims=True)

    whole, rest = jnp.divmod(jnp.abs(total(z)), units)
    fraction = 1024 * rest // units
    squares = z * z
    high, middle, low = (
        2**20 // units * total(digit)
        for digit in (squares >> 20, (squares >> 10) & 1023, squares & 1023)
    )
    middle += ((low - fraction * fraction) >> 10) - 2 * whole * fraction
    return jnp.sign(total(z)) * (1024 * whole + fraction), high - whole * whole + (middle >> 10)
