"""What the functions are built from."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

# a * b + c, with one rounding where the CPU can. Nothing else in a kernel is ever contracted.
_multiply_add_p = Primitive("multiply_add")
_multiply_add_p.def_abstract_eval(lambda a, b, c: a)

SIGN = np.int32(-(2**31))


def fma(*operands: Array | float) -> Array:
    return _multiply_add_p.bind(*(np.float32(a) if isinstance(a, float) else a for a in operands))


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def significand(x: Array) -> Array:
    """The 24 bits of a normal number, as an integer."""
    return to_bits(x) & 2**23 - 1 | 2**23


def high_half(x: Array) -> Array:
    """x cut to 12 bits. A product of two halves is exact, whether or not `fma` is fused."""
    return from_bits(to_bits(x) & -(2**12))


def times_sign(x: Array, of: Array) -> Array:
    return from_bits(to_bits(x) ^ to_bits(of) & SIGN)


def logical_shift(bits: Array, count: Array | int) -> Array:
    """To the right, with zeros from the left."""
    return lax.shift_right_logical(bits, np.int32(count) if isinstance(count, int) else count)


def where(condition: Array, yes: Array | float, no: Array | float) -> Array:
    """A number takes the type of the array beside it, even where JAX has 64-bit types on."""
    dtype = jnp.result_type(yes, no)
    return lax.select(condition, jnp.asarray(yes, dtype), jnp.asarray(no, dtype))


def at_most(x: Array, limit: float) -> Array:
    """NaN passes through, and this is one instruction where `minimum` takes several."""
    return lax.select(np.float32(limit) < x, np.float32(limit), x)


def at_least(x: Array, limit: float) -> Array:
    return lax.select(np.float32(limit) > x, np.float32(limit), x)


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
