"""Functions of 16-bit codes that LiteRT and TFLite Micro interpolate from short tables.

A result "in Q0" is in units of 2**-15.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._numerics.fixed_activations import look_up
from nnjax._numerics.fixed_point import Multiplier, leading_zeros, saturate, shift_right


def sigmoid(codes: Array, scale: float) -> Array:
    """Returns the sigmoid of `scale * codes` in Q0. The codes are held in int32."""
    steps = _in_steps(codes, scale)
    y = _interpolated_sigmoid(steps, 9, 32767 << 10)
    return jnp.where(steps >= 0, y + 512, 2**25 + 511 - y) >> 10


def tanh(codes: Array, scale: float) -> Array:
    """Returns the tanh of `scale * codes` in Q0, computed as 2 * sigmoid(2 * x) - 1."""
    steps = _in_steps(codes, scale)
    y = _interpolated_sigmoid(steps, 8, 65535 << 8) - 2**23
    return jnp.where(steps >= 0, y + 128, 127 - y) >> 8


def _in_steps(codes: Array, scale: float) -> Array:
    """Rescales codes to steps of 1 / (24 * 512), which is 1/512 of the sigmoid table's spacing.

    With a scale above 5 this can overflow, as it does on a device.
    """
    factor, shift = 24 * 512 * float(scale), 0
    while factor < 2**14 - 0.5 and shift <= 30:
        factor, shift = 2 * factor, shift + 1
    return (codes * int(min(factor, 2**31 - 1)) + (1 << shift >> 1)) >> shift


def _interpolated_sigmoid(steps: Array, bits: int, limit: int) -> Array:
    """Interpolates the sigmoid table at |steps|, and returns `limit` beyond the table's end.

    The lowest `bits` bits are the position between two entries, and the others pick the entry.
    """
    entry, rest = lax.shift_right_logical(abs(steps), bits), abs(steps) & 2**bits - 1
    a, b = (look_up(_sigmoid_table(), jnp.minimum(entry, 254) + i - 128) for i in (0, 1))
    return jnp.where(entry > 254, limit, (a << bits) + rest * (b - a))


@functools.cache
def _sigmoid_table() -> np.ndarray:
    """Returns 65536 * sigmoid(i / 24) for i in 0..255.

    Each entry is raised by half of the error that interpolation makes midway to the next entry.
    """
    here, middle, after = (65536 / (1 + np.exp(-(np.arange(256) + d) / 24)) for d in (0, 0.5, 1))
    table = np.round(here + (middle - (here + after) / 2) / 2).astype(np.int32)
    table[-1] = 65535
    return table


def table_of(
    f: Callable[[np.ndarray], np.ndarray],
    scale: float,
    zero_point: int,
    output_scale: float,
    real: type[Any] = np.float32,
) -> np.ndarray:
    """Samples f at 513 points across the int16 codes, as a table for `interpolate`.

    The entries are in units of `output_scale`, and each is corrected by half of the error midway to
    the next. Every intermediate value is rounded to the float type `real`, as in the runtimes.
    """
    ends = np.array([-(2**15), 2**15 - 1])
    low, high = real(scale) * real(ends - zero_point)
    gain = real(2**16) / np.ptp(real(output_scale) * real(ends))
    step = (high - low) / real(512)

    def sample(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.clip(real(f(np.asarray(x, np.float64))) * gain, -(2**30), 2**30)

    def rounded(x: np.ndarray) -> np.ndarray:
        return real(np.copysign(np.floor(abs(np.float64(x)) + 0.5), x))

    points = low + np.arange(513, dtype=real) * step
    here = rounded(sample(points[:-1]))
    error = rounded((sample(points[1:]) + here) / 2) - rounded(sample(points[:-1] + step / 2))
    entries = np.append(here - rounded(error / 2), rounded(sample(high)))
    return saturate(entries, 16).astype(np.int32)


def interpolate(table: np.ndarray, codes: Array) -> Array:
    """Looks up int16 codes in a table from `table_of`, interpolating by their lowest 7 bits."""
    base, after = (look_up(table, (codes >> 7) + i) for i in (0, 1))
    slope = (after - base).astype(jnp.int16).astype(jnp.int32)
    return base + ((slope * (codes & 127) + 64) >> 7)


def softmax16(codes: Array, scale: float, axis: int, real: type[Any]) -> Array:
    """Returns the softmax of `scale * codes` in Q0. Its tables are computed in the type `real`."""
    exp = table_of(np.exp, 10 / 65535, 32767, 2 / 65535, real)
    reciprocal = table_of(lambda x: 1 / (1 + x), 1 / 65535, -32768, 2 / 65535, real)
    gaps = Multiplier.of(scale / (10 / 65535))(codes - codes.max(axis, keepdims=True))
    exps = interpolate(exp, saturate(gaps + 32767, 16))
    total = exps.sum(axis, jnp.int32, keepdims=True)
    zeros = leading_zeros(total)
    fraction = shift_right(total << zeros - 1, 14, halves_up=True) - 3 * 2**15
    inverse = interpolate(reciprocal, saturate(fraction, 16))
    return shift_right(exps * inverse, 31 - zeros, halves_up=True)
