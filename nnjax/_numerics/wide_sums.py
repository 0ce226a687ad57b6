"""Sums of products of int8 weights and int16 codes, which need 40 bits, computed in int32.

A sum is kept in parts, and is rescaled by long multiplication in digits of 15 bits. In exported C,
the rescaling uses native 64-bit products instead.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr.native import natively, writing_c
from nnjax._numerics.fixed_point import Multiplier, saturate, shift_right_in_int64
from nnjax._numerics.integer_matrix import IntegerMatrix, in_integers
from nnjax._numerics.ratios import Ratio, is_traced

_BITS = 15  # the width of a digit, chosen so that int32 holds the product of two digits
_FRACTION = 5  # a ratio's digits after the point, enough for any float64 above 2**-22
_MASK = 2**_BITS - 1
MOST_TERMS = 511  # int32 holds a sum of this many products of an int8 and an int16


class WideSums(NamedTuple):
    """The integers `256 * high + low + bias`, which may be too large for int32."""

    high: Array
    low: Array
    bias: Array | int = 0

    @classmethod
    def of_product(cls, weights: Array, codes: Array) -> Self:
        """Computes W·v for int8 weights and int16 codes.

        The high and the low byte of the codes each take one 8-bit product. Exported C multiplies by
        the whole codes, in chunks that are short enough not to overflow int32.
        """
        if writing_c.value:
            starts = range(0, weights.shape[1], MOST_TERMS)
            parts = (slice(start, start + MOST_TERMS) for start in starts)
            return cls.of_parts([in_integers(codes[..., p], weights[:, p]) for p in parts])
        matrix, codes = IntegerMatrix.of(weights), codes.astype(jnp.int32)
        high, low = (digit.astype(jnp.int8) for digit in (codes >> 8, (codes & 255) - 128))
        return cls(matrix.times(high, 0), matrix.times(low, -128))

    @classmethod
    def of_parts(cls, parts: Sequence[Array]) -> Self:
        """Adds up int32 arrays without overflow."""
        high, low = jnp.zeros_like(parts[0]), parts[0]
        for part in parts[1:]:
            high, low = high + (low >> 8) + (part >> 8), (low & 255) + (part & 255)
        return cls(high, low)

    def with_bias(self, bias: Array) -> Self:
        return self._replace(bias=lax.broadcast_to_rank(bias.astype(jnp.int32), self.high.ndim))

    def wrapped(self) -> Array:
        """Returns the sums modulo 2**32, as an int32 accumulator would hold them."""
        return (self.high << 8) + self.low + self.bias

    def times(self, ratios: Ratio) -> Array:
        """Multiplies by `ratios` exactly, and rounds once. A result beyond 17 bits saturates."""
        digits = ratios.converted(_digits)
        if writing_c.value:
            return natively(_times_in_int64, *self, *digits)
        return self._times(digits, halves_up=False)

    def times_short(self, ratios: Ratio) -> Array:
        """Multiplies by `ratios` as the runtimes rescale an int64 sum.

        They round each ratio to a mantissa of 15 bits, and round the product's halves up.
        """

        def short(exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            multiplier = Multiplier.of(exact)
            exponent = np.asarray(multiplier.exponent) - 15
            return multiplier.short_mantissa().astype(np.int32), exponent

        if writing_c.value:
            return natively(_times_short_in_int64, *self, *ratios.converted(short))
        return self._times(ratios.converted(lambda r: _digits(_value(*short(r)))), halves_up=True)

    def _times(self, digits: list[np.ndarray], halves_up: bool) -> Array:
        factor = {i: digit for i, digit in enumerate(digits) if is_traced(digit) or digit.any()}
        return _times(self, factor, halves_up)


def _value(mantissa: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.ldexp(mantissa.astype(np.float64), exponent)


def _digits(ratios: np.ndarray) -> list[np.ndarray]:
    """Splits ratios into digits, lowest first: `_FRACTION` after the point and two before it."""
    whole = np.floor(np.ldexp(np.minimum(ratios, 2.0**29), _BITS * _FRACTION))
    digits = (np.floor(np.ldexp(whole, -_BITS * i)) % 2**_BITS for i in range(_FRACTION + 2))
    return [digit.astype(np.int32) for digit in digits]


@jax.jit
def _times(sums: WideSums, factor: dict[int, Array], halves_up: Array) -> Array:
    """Multiplies the sums by a ratio with long multiplication, and rounds to an integer.

    `factor` maps each place to the ratio's digit there, and may leave out digits that are zero.
    """
    low = sums.low + (sums.bias & 255)
    high = sums.high + (sums.bias >> 8) + (low >> 8)
    digits = (low & 255) + ((high & 127) << 8), (high >> 7) & _MASK, high >> 7 + _BITS
    columns = collections.defaultdict[int, Array](lambda: jnp.zeros_like(high))
    # Add a half, to round. Unless halves go up, take the smallest unit off a negative product, so
    # that its halves go away from zero.
    columns[_FRACTION - 1] += 2 ** (_BITS - 1)
    columns[0] -= ((high < 0) & ~halves_up).astype(jnp.int32)
    for i, digit in enumerate(digits):
        for j, other in factor.items():
            product = digit * lax.broadcast_to_rank(other, digit.ndim)
            columns[i + j] += product & _MASK
            columns[i + j + 1] += product >> _BITS
    top = max(*columns, _FRACTION)
    for place in range(top):
        columns[place + 1] += columns[place] >> _BITS
    result = columns[top]
    for place in reversed(range(_FRACTION, top)):
        result = (result.clip(-8, 7) << _BITS) + (columns[place] & _MASK)
    return result


def _in_int64(high: Array, low: Array, bias: Array) -> Array:
    return 256 * high.astype(jnp.int64) + low.astype(jnp.int64) + bias.astype(jnp.int64)


def _times_in_int64(high: Array, low: Array, bias: Array, *digits: Array) -> Array:
    """Computes `WideSums.times` for C, multiplying the whole int64 sum by one digit at a time."""
    total, (*fraction, ones, upper) = _in_int64(high, low, bias), digits
    carry = total >> 63
    for place, digit in enumerate(fraction, 1):
        half = 2 ** (_BITS - 1) * (place == _FRACTION)
        carry = (total * digit.astype(jnp.int64) + carry + half) >> _BITS
    whole = (ones + (upper << _BITS)).astype(jnp.int64)
    return saturate(saturate(total, 19) * whole + carry, 19)


def _times_short_in_int64(
    high: Array, low: Array, bias: Array, mantissa: Array, exponent: Array
) -> Array:
    """Computes `WideSums.times_short` for C.

    The mantissa has 15 bits, so a left shift by 4 already saturates the result, and none is larger.
    """
    product = _in_int64(high, low, bias) * (mantissa << exponent.clip(0, 4)).astype(jnp.int64)
    return saturate(shift_right_in_int64(product, jnp.maximum(-exponent, 0), halves_up=True), 19)
