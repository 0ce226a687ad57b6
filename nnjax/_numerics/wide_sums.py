"""Sums of products with 16-bit codes, which need 40 bits, in int32 alone."""

import collections
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._numerics.fixed_point import Multiplier
from nnjax._numerics.integer_matrix import IntegerMatrix
from nnjax._numerics.ratios import Ratio, is_traced

_BITS = 15  # of a digit, so that int32 holds the product of two
_FRACTION = 5  # digits of a ratio after its point, which hold all of a float64 above 2**-22
_MASK = 2**_BITS - 1


class WideSums(NamedTuple):
    """The integers `256 * high + low`."""

    high: Array
    low: Array

    @classmethod
    def of_product(cls, weights: Array, codes: Array) -> Self:
        """W·v for int8 weights and int16 codes, as two 8-bit products."""
        matrix, codes = IntegerMatrix.of(weights), codes.astype(jnp.int32)
        high, low = (digit.astype(jnp.int8) for digit in (codes >> 8, (codes & 255) - 128))
        return cls(matrix.times(high, 0), matrix.times(low, -128))

    def plus(self, bias: Array) -> Self:
        bias = lax.broadcast_to_rank(bias.astype(jnp.int32), self.high.ndim)
        return type(self)(self.high + (bias >> 8), self.low + (bias & 255))

    def wrapped(self) -> Array:
        """What an int32 accumulator would hold."""
        return (self.high << 8) + self.low

    def times(self, ratios: Ratio) -> Array:
        """The nearest integer to the exact product, saturated beyond 17 bits."""
        return self._times(ratios.converted(_digits), halves_up=False)

    def times_short(self, ratios: Ratio) -> Array:
        """As the runtimes rescale an int64 sum: by a mantissa of 15 bits, with halves up."""

        def short_digits(exact: np.ndarray) -> list[np.ndarray]:
            multiplier = Multiplier.of(exact)
            short = multiplier.short_mantissa().astype(np.float64)
            return _digits(np.ldexp(short, multiplier.exponent - 15))

        return self._times(ratios.converted(short_digits), halves_up=True)

    def _times(self, digits: list[Any], halves_up: bool) -> Array:
        factor = {i: digit for i, digit in enumerate(digits) if is_traced(digit) or digit.any()}
        return _times(self, factor, halves_up)


def _digits(ratios: np.ndarray) -> list[np.ndarray]:
    """From the lowest place up."""
    whole = np.floor(np.ldexp(np.minimum(ratios, 2.0**29), _BITS * _FRACTION))
    digits = (np.floor(np.ldexp(whole, -_BITS * i)) % 2**_BITS for i in range(_FRACTION + 2))
    return [digit.astype(np.int32) for digit in digits]


@jax.jit
def _times(sums: WideSums, factor: dict[int, Array], halves_up: Array) -> Array:
    """Long multiplication. `factor` has a ratio's digits by their place."""
    high = sums.high + (sums.low >> 8)
    digits = (sums.low & 255) + ((high & 127) << 8), (high >> 7) & _MASK, high >> 7 + _BITS
    columns = collections.defaultdict[int, Array](lambda: jnp.zeros_like(high))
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
