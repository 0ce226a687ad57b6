"""The fixed-point arithmetic of NNAPI and TFLite, bit for bit, without JAX's x64 mode.

The devices use 64-bit products. Here those are built from 32-bit ones, except on a CPU and in
exported C, which have the real thing.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from numpy.typing import ArrayLike

from nnjax._base.types import AnyArray
from nnjax._jaxpr.native import natively, writing_c
from nnjax._jaxpr.primitives import element_wise
from nnjax._numerics.ratios import Ratio

Ints = TypeVar("Ints", Array, np.ndarray)

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def saturate(x: Ints, bits: int) -> Ints:
    """Clamps x to the range of a signed integer of `bits` bits, and keeps its dtype."""
    return x.clip(-(1 << bits - 1), (1 << bits - 1) - 1)


def saturating_add(x: Array, small: Array | int, bits: int) -> Array:
    """Returns x + small, clamped to `bits` bits. `small` must fit in that many.

    x may be any int32. It is clamped loosely before the addition, so that the sum cannot overflow.
    """
    return saturate(saturate(x, bits + 2) + small, bits)


def shift_right(x: Ints, n: Ints | int, halves_up: bool = False) -> Ints:
    """Returns x / 2**n, rounded, for n in 0..31. Halves go away from zero unless `halves_up`."""
    if writing_c.value and isinstance(x, Array):
        return natively(shift_right_in_int64, x, n, halves_up=halves_up)
    mask = INT32_MAX >> (31 - n)
    threshold = (mask >> 1) + (0 if halves_up else (x < 0).astype(x.dtype))
    return (x >> n) + ((x & mask) > threshold).astype(x.dtype)


def shift_right_in_int64(x: Array, n: Array, *, halves_up: bool) -> Array:
    """Computes `shift_right` in int64, where adding a half cannot overflow. n may be up to 62."""
    x, n = x.astype(jnp.int64), n.astype(jnp.int64)
    below = 0 if halves_up else (x >> 63) & -jnp.minimum(n, 1)
    return (x + below + (1 << n >> 1)) >> n


def leading_zeros(x: Array) -> Array:
    """Counts the leading zero bits of int32 values.

    It counts them as uint32, because with JAX 0.10 XLA gives -32 for a negative int32 constant.
    """
    return lax.clz(x.astype(jnp.uint32)).astype(jnp.int32)


def multiply(a: Ints, b: Ints | int, bits: int = 16) -> Ints:
    """Multiplies two `bits`-bit fractions in [-1, 1), with halves rounded up and saturation.

    The dtype must be wide enough to hold `a * b`.
    """
    return saturate((a * b + (1 << bits - 2)) >> bits - 1, bits)


def mul32(a: Array, b: AnyArray | int, half: int = 2**30) -> Array:
    """Returns `(a * b + half) >> 31` for int32 values, saturated, with an exact 64-bit product.

    By default this is `multiply` for 32-bit fractions. With `half=0` it rounds down.
    """
    if writing_c.value:
        return natively(_mul32_in_int64, a, b, half=half)
    a, b = jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32)
    rank = max(a.ndim, b.ndim)
    return mul32_p.bind(lax.broadcast_to_rank(a, rank), lax.broadcast_to_rank(b, rank), half=half)


def _mul32_from_halves(a: Array, b: Array, *, half: int) -> Array:
    """Computes `mul32` in int32 alone, from the 16-bit halves of each operand."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low >> 16) & 0xFFFF)
    second = a_low * b_high + (first & 0xFFFF) + (half >> 16)
    product = 2 * (a_high * b_high + (first >> 16)) + (second >> 15)
    return jnp.where((a == INT32_MIN) & (b == INT32_MIN), INT32_MAX, product)


def _mul32_in_int64(a: Array, b: Array, *, half: int) -> Array:
    with jax.enable_x64(True):
        product = lax.mul(a.astype(jnp.int64), b.astype(jnp.int64)) + half
        return lax.min(product >> 31, np.int64(INT32_MAX)).astype(jnp.int32)


# A primitive, so that a back end that has 64-bit integers can use them.
mul32_p = element_wise("mul32", _mul32_from_halves)
mlir.register_lowering(mul32_p, mlir.lower_fun(_mul32_in_int64, False), platform="cpu")


class Multiplier(NamedTuple):
    """A real factor in the integer form that devices use: `mantissa * 2**(exponent - 31)`.

    Calling it multiplies int32 values by the factor. The two parts are int32 scalars, or arrays
    that broadcast against the last axes of those values, as for a scale per channel.
    """

    mantissa: AnyArray | np.int32
    exponent: AnyArray | np.int32

    @classmethod
    def of(cls, ratios: ArrayLike | Ratio) -> "Multiplier":
        """Rounds real ratios to a 31-bit mantissa and an exponent. One below 2**-32 becomes 0."""
        if isinstance(ratios, Ratio):
            return ratios.converted(cls.of)
        fraction, exponent = np.frexp(np.asarray(ratios, np.float64))
        mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carried = mantissa >> 31
        mantissa, exponent = mantissa >> carried, exponent + carried
        parts = (np.where(exponent < -31, 0, part) for part in (mantissa, exponent))
        return cls(*(part.astype(np.int32) for part in parts))

    def short_mantissa(self) -> np.ndarray:
        """Returns the mantissa rounded to 15 bits, as the runtimes round it."""
        return np.minimum((np.asarray(self.mantissa, np.int64) + 2**15) >> 16, 2**15 - 1)

    @functools.partial(jax.jit, static_argnames="halves_up")
    def __call__(self, x: Array, *, halves_up: bool = False) -> Array:
        """Multiplies x by the factor, and rounds twice as the devices do.

        It rounds after the product with the mantissa, and again after the right shift. A positive
        exponent shifts x left first, and wraps if that overflows.
        """
        mantissa, exponent = (lax.broadcast_to_rank(part, x.ndim) for part in self)
        product = mul32(x << jnp.maximum(exponent, 0), mantissa)
        return shift_right(product, jnp.maximum(-exponent, 0), halves_up)

    @jax.jit
    def rounding_once(self, x: Array) -> Array:
        """Multiplies x by the factor, and returns the integer nearest to the exact product."""
        mantissa, exponent = (lax.broadcast_to_rank(part, x.ndim) for part in self)
        size, shift = jnp.abs(x) << jnp.maximum(exponent, 0), jnp.maximum(-exponent, 0)
        floored = shift_right(mul32(size, mantissa, half=0), shift)
        return jnp.sign(x) * jnp.where(shift > 0, floored, mul32(size, mantissa))


def inverse_sqrt(v: Array) -> Multiplier:
    """Returns 1 / sqrt(v), by five iterations of Newton's method. Where v <= 1 it is about 1."""
    # Shifting left by this many pairs of bits brings v into [2**27, 2**29).
    pairs = (leading_zeros(v) - 3) >> 1
    half = shift_right(jnp.where(pairs < 0, v >> 2, v << 2 * jnp.maximum(pairs, 0)) >> 1, 1)

    def refine(_: int, x: Array) -> Array:
        cube = shift_left(mul32(mul32(x, x), x), 6)
        return shift_left(mul32(x, 3 * 2**27) - mul32(half, cube), 3)

    root = mul32(lax.fori_loop(0, 5, refine, jnp.full_like(v, 2**28)), round(2**31 / math.sqrt(2)))
    exponent = pairs - 11
    return Multiplier(
        jnp.where(v <= 1, INT32_MAX, root << jnp.maximum(exponent, 0)),
        jnp.where(v <= 1, 0, jnp.minimum(exponent, 0)),
    )


def shift_left(x: Ints, n: int, bits: int = 32) -> Ints:
    """Returns x * 2**n, saturated to `bits` bits."""
    inside = saturate(x, bits - n)
    return (inside << n) + (x > inside).astype(x.dtype) * (2**n - 1)
