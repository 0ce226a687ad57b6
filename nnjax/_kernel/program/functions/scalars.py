"""Building blocks for the functions: float formats, bit casts, `fma` and polynomials."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

# a * b + c, with one rounding where the CPU can. Nothing else in a kernel is ever contracted.
_multiply_add_p = Primitive("multiply_add")
_multiply_add_p.def_abstract_eval(lambda a, b, c: a)

T = TypeVar("T")


class Format(NamedTuple):
    """The layout of float32 or of float64."""

    width: int  # bits
    fraction: int  # the bits below the exponent
    bias: int  # of the exponent

    @property
    def digits(self) -> int:
        """The bits of a significand."""
        return self.fraction + 1

    @property
    def sign(self) -> np.signedinteger:
        """The mask of the sign bit."""
        return np.dtype(f"int{self.width}").type(-(2 ** (self.width - 1)))

    @property
    def rounder(self) -> float:
        """A constant whose addition rounds a float to an integer, held in the sum's low bits."""
        return 1.5 * 2**self.fraction

    def bits(self, value: float) -> np.signedinteger:
        """Returns the bit pattern of a float in this format."""
        return np.dtype(f"float{self.width}").type(value).view(f"int{self.width}")


def by_width(x: Array, single: T, double: T) -> T:
    """Returns `double` if x has 64 bits, and `single` otherwise."""
    return double if x.dtype.itemsize == 8 else single


def format_of(x: Array) -> Format:
    """Returns the float format of x's width. x may be a float, or its bits."""
    return by_width(x, Format(32, 23, 127), Format(64, 52, 1023))


def in_two_parts(value: Fraction, bits: int) -> tuple[float, float]:
    """Returns a positive constant rounded to `bits` significant bits, and the remainder."""
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def fma(*operands: Array | float) -> Array:
    """a * b + c. Python floats among the operands take the dtype of the arrays."""
    number = next(a.dtype.type for a in operands if not isinstance(a, float))
    return _multiply_add_p.bind(*(number(a) if isinstance(a, float) else a for a in operands))


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, by_width(x, jnp.int32, jnp.int64))


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, by_width(bits, jnp.float32, jnp.float64))


def significand(x: Array) -> Array:
    """Returns the significand of a normal number as an integer, with its leading one."""
    one = 2 ** format_of(x).fraction
    return to_bits(x) & one - 1 | one


def to_float(whole: Array) -> Array:
    """Converts an integer to the float dtype of the same width."""
    return whole.astype(by_width(whole, jnp.float32, jnp.float64))


def high_half(x: Array) -> Array:
    """Truncates x to half its digits, so that the product of two such values is exact."""
    return from_bits(to_bits(x) & -(2 ** by_width(x, 12, 27)))


def times_sign(x: Array, of: Array) -> Array:
    """Flips the sign of x where the sign bit of `of` is set."""
    return from_bits(to_bits(x) ^ to_bits(of) & format_of(x).sign)


def logical_shift(bits: Array, count: Array | int) -> Array:
    """Shifts right, filling with zeros."""
    return lax.shift_right_logical(bits, jnp.asarray(count, bits.dtype))


def where(condition: Array, yes: Array | float, no: Array | float) -> Array:
    """A select in which a Python number takes the other case's dtype, even in x64 mode."""
    dtype = jnp.result_type(yes, no)
    return lax.select(condition, jnp.asarray(yes, dtype), jnp.asarray(no, dtype))


def at_most(x: Array, limit: float) -> Array:
    """Returns min(x, limit), and keeps a NaN. It is one instruction, where `minimum` is several."""
    return lax.select(x.dtype.type(limit) < x, x.dtype.type(limit), x)


def at_least(x: Array, limit: float) -> Array:
    return lax.select(x.dtype.type(limit) > x, x.dtype.type(limit), x)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluates a polynomial by Estrin's scheme, whose chain of dependent steps is short.

    The coefficients go from the lowest power up.
    """
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [fma(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def horner(x: Array, *coefficients: Any) -> Array:
    """Evaluates a polynomial by Horner's rule, which is the order that `lax.polynomial` fixes.

    The coefficients go from the lowest power up.
    """
    return functools.reduce(lambda total, low: fma(x, total, low), reversed(coefficients))
