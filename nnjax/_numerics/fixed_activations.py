"""Sigmoid, tanh and layer norm on 16-bit values, which int32 arrays hold.

A value in Qk has k integer bits, so it stands for raw / 2**(15 - k). The two activations
are the devices' own approximations, up to 12 codes away from the true functions. Each is
worked out once in NumPy, for all 65,536 inputs, and then looked up.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._numerics.fixed_point import Multiplier, inverse_sqrt, mul16, saturate, shift_right

# exp(-2**j) in Q0, for j from -2 to 4.
_DECAYS = 25520, 19875, 12055, 4435, 600, 11, 0


def sigmoid16(a: Array) -> Array:
    """From Q3 to Q0."""
    return look_up(_sigmoid_table(), a)


def tanh16(a: Array, k: int = 3) -> Array:
    """From Qk, for k in 0..6, to Q0."""
    return look_up(_tanh_table(k), a)


def look_up(table: np.ndarray, a: Array) -> Array:
    """Reads a table whose middle entry is for zero."""
    sharding = jax.typeof(a).sharding
    entries = (
        jnp.asarray(table)
        .at[a + len(table) // 2]
        .get(
            mode="promise_in_bounds",
            wrap_negative_indices=False,
            out_sharding=sharding if any(sharding.spec) else None,
        )
    )
    return entries.astype(jnp.int32)


@functools.cache
def _sigmoid_table() -> np.ndarray:
    a = np.arange(-(2**15), 2**15, dtype=np.int32)
    y = saturate(2 * _reciprocal(_exp(-abs(a), 3)), 16)
    return np.select([a > 0, a < 0], [y, 32767 - y], 16384).astype(np.int16)


@functools.cache
def _tanh_table(k: int) -> np.ndarray:
    a = np.arange(-(2**15), 2**15, dtype=np.int32)
    y = saturate(4 * (_reciprocal(_exp(-abs(a), k + 1)) - 8192), 16)
    return (np.sign(a) * y).astype(np.int16)


def _exp(a: np.ndarray, k: int) -> np.ndarray:
    """From a <= 0 in Qk to Q0: a series for the last quarter, times a factor for each bit."""
    quarter = 1 << 13 - k
    rest = (a & quarter - 1) - quarter
    x = saturate(rest << k, 16) + 4096  # centred on -1/8
    x2 = mul16(x, x)
    series = shift_right(mul16(shift_right(mul16(x2, x2), 2) + mul16(x2, x), 10923) + x2, 1)
    y = saturate(28918 + mul16(x + series, 28918), 16)
    for bit, decay in enumerate(_DECAYS[: k + 2]):
        y = np.where((rest - a) & quarter << bit, mul16(y, decay), y)
    return np.select([a == 0, a < -128 * quarter], [32767, 0], y)


def _reciprocal(e: np.ndarray) -> np.ndarray:
    """2 / (1 + e), from Q0 to Q2, by three of Newton's steps."""
    half = (e + 32768) >> 1
    x = 23130 + mul16(half, -15420)
    for _ in range(3):
        x = x + saturate(4 * mul16(x, 8192 - mul16(half, x)), 16)
    return x


def layer_norm16(z: Array, weights: Array, bias: Array | int, scale: float) -> Array:
    """Normalizes the last axis to Q3. The unit of weights is scale, and of bias scale / 1024."""
    mean, variance = _moments(z)
    floor = min(max(1, int(np.float32(10000) * np.float32(scale))), 2**30)
    normalized = inverse_sqrt(jnp.where(variance < 1, floor, variance))(1024 * z - mean)
    mantissa, exponent = Multiplier.of(np.float32(scale))
    scaled = shift_right(normalized * weights.astype(jnp.int32) + bias, 10)
    return saturate(Multiplier(mantissa, exponent + 12)(scaled), 16)


def _moments(z: Array) -> tuple[Array, Array]:
    """1024 times the mean, and (sum(z**2) * (2**20 // U) - that**2) >> 20.

    The second needs 50 bits on the way, so it is worked in digits of 10 bits.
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
