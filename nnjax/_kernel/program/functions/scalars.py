"""What the functions are built from."""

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
    def sign(self) -> Any:
        return np.dtype(f"int{self.width}").type(-(2 ** (self.width - 1)))

    @property
    def rounder(self) -> float:
        """Adding it rounds to a whole number, and leaves that in the low bits."""
        return 1.5 * 2**self.fraction

    def bits(self, value: float) -> Any:
        return np.dtype(f"float{self.width}").type(value).view(f"int{self.width}")


def by_width(x: Array, single: T, double: T) -> T:
    """Chooses by whether x has 32 bits or 64."""
    return double if x.dtype.itemsize == 8 else single


def format_of(x: Array) -> Format:
    """That of a float, or of its bits."""
    return by_width(x, Format(32, 23, 127), Format(64, 52, 1023))


def in_two_parts(value: Fraction, bits: int) -> tuple[float, float]:
    """A positive constant rounded to so many bits, and the rest of it."""
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def fma(*operands: Array | float) -> Array:
    number = next(a.dtype.type for a in operands if not isinstance(a, float))
    return _multiply_add_p.bind(*(number(a) if isinstance(a, float) else a for a in operands))


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, by_width(x, jnp.int32, jnp.int64))


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, by_width(bits, jnp.float32, jnp.float64))


def significand(x: Array) -> Array:
    """The digits of a normal number, as an integer."""
    one = 2 ** format_of(x).fraction
    return to_bits(x) & one - 1 | one


def to_float(whole: Array) -> Array:
    """An integer as the float of the same width."""
    return whole.astype(by_width(whole, jnp.float32, jnp.float64))


def high_half(x: Array) -> Array:
    """x cut to half its digits. A product of two such is exact, whether or not `fma` is fused."""
    return from_bits(to_bits(x) & -(2 ** by_width(x, 12, 27)))


def times_sign(x: Array, of: Array) -> Array:
    return from_bits(to_bits(x) ^ to_bits(of) & format_of(x).sign)


def logical_shift(bits: Array, count: Array | int) -> Array:
    """To the right, with zeros from the left."""
    return lax.shift_right_logical(bits, jnp.asarray(count, bits.dtype))


def where(condition: Array, yes: Array | float, no: Array | float) -> Array:
    """A number takes the type of the array beside it, even where JAX has 64-bit types on."""
    dtype = jnp.result_type(yes, no)
    return lax.select(condition, jnp.asarray(yes, dtype), jnp.asarray(no, dtype))


def at_most(x: Array, limit: float) -> Array:
    """NaN passes through, and this is one instruction where `minimum` takes several."""
    return lax.select(x.dtype.type(limit) < x, x.dtype.type(limit), x)


def at_least(x: Array, limit: float) -> Array:
    return lax.select(x.dtype.type(limit) > x, x.dtype.type(limit), x)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """From the lowest power up, in pairs, so that few steps wait for one another."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [fma(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def horner(x: Array, *coefficients: Any) -> Array:
    """`lax.polynomial`, which fixes the order of the roundings."""
    return functools.reduce(lambda total, low: fma(x, total, low), reversed(coefficients))
