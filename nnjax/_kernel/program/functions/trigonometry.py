"""The circular functions and their inverses."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    SIGN,
    fma,
    from_bits,
    logical_shift,
    polynomial,
    significand,
    times_sign,
    to_bits,
    where,
)

# Fitted, as polynomials in x**2: (f(x) - x) / x**3, and for the cosine (cos(x) - 1) / x**2.
# The arcsine's holds for x up to 1/2, and the others for x up to 1.
_SINE = -0.16666667, 0.008333354, -0.000198424, 2.7264512e-06
_COSINE = -0.49999997, 0.041666415, -0.001388211, 2.4071975e-05
_ARCSINE = 0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306
_ARCTANGENT = (
    *(-0.333333, 0.19998534, -0.14264102, 0.10951506, -0.08401582),
    *(0.05792723, -0.031148937, 0.0108996965, -0.0017904058),
)

_INVERSE_TURN = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF  # 2**201 // (2 * pi)
_QUARTER = 2**30  # angles count in units of 2**-32 turns, so that int32 drops the whole turns
_UNIT = 2 * math.pi / 2**32
_UNIT_HIGH = 3217 * 2.0**-41  # it has 12 bits, so its product with 12 more is exact
_RIGHT_ANGLE = float(np.float32(math.pi / 2))


def _units_per_last_place(size: Array) -> list[Array]:
    """The angle that the last bit of a size of 1 or more stands for: whole units, and 64 bits more.

    These are 96 bits of 1 / (2 * pi), from a place that the exponent gives.
    """
    exponent = (to_bits(size) >> 23) - 127
    words = [np.uint32(_INVERSE_TURN >> 32 * i & 2**32 - 1).view(np.int32) for i in range(7)][::-1]
    far, odd, shift = exponent & 64 != 0, exponent & 32 != 0, exponent & 31
    five = [lax.select(far, words[i + 2], words[i]) for i in range(5)]
    four = [lax.select(odd, five[i + 1], five[i]) for i in range(4)]
    return [four[i] << shift | logical_shift(four[i + 1], 32 - shift) for i in range(3)]


def _angle(size: Array) -> tuple[Array, Array]:
    """A size of 1 or more as whole units, and a float within 3 of zero to add to them.

    This is Payne and Hanek's reduction. No float32 is closer than one unit to a multiple of pi / 2,
    so the fraction needs no more than a float's precision.
    """
    whole, upper, lower = _units_per_last_place(size)
    m = significand(size)
    # The next 29 bits times m need 53. A product of floats gives the high ones roughly, and one of
    # integers gives the low ones exactly, which include the error of the first.
    middle, rest = logical_shift(upper, 3), (upper & 7) << 21 | logical_shift(lower, 11)
    factor = m.astype(jnp.float32)
    estimate = fma(factor * 2.0**-29, middle.astype(jnp.float32), 2.0**24)  # its last bit is 2
    carried = to_bits(estimate) - np.float32(2**24).view(np.int32) << 1
    error = (m * middle - (carried << 29)).astype(jnp.float32)
    return m * whole + carried, fma(factor * 2.0**-24, rest.astype(jnp.float32), error) * 2.0**-29


def _reduced(x: Array) -> tuple[Array, Array, Array]:
    """(q, sin(r), cos(r)) with |x| = r + n * pi / 2, where the two high bits of q hold n."""
    size = lax.abs(x)
    units, fraction = _angle(size)
    offset = units << 2 >> 2  # from the nearest quarter turn
    high = offset + 2**17 & -(2**18)
    head, tail = high.astype(jnp.float32), (offset - high).astype(jnp.float32) + fraction
    nan_if_infinite = size - size
    r = fma(head, _UNIT_HIGH, fma(tail, _UNIT, fma(head, _UNIT - _UNIT_HIGH, nan_if_infinite)))
    r, quadrant = where(size < 1, size, r), where(size < 1, 0, units - offset)
    square = r * r
    return quadrant, _odd(r, _SINE), fma(square, polynomial(square, _COSINE), 1.0)


def _odd(x: Array, coefficients: tuple[float, ...]) -> Array:
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def _sine_in(quadrant: Array, sine: Array, cosine: Array) -> Array:
    return from_bits(to_bits(where(quadrant << 1 < 0, cosine, sine)) ^ quadrant & SIGN)


def sin(x: Array) -> Array:
    return times_sign(_sine_in(*_reduced(x)), x)


def cos(x: Array) -> Array:
    quadrant, sine, cosine = _reduced(x)
    return _sine_in(quadrant + _QUARTER, sine, cosine)


def tan(x: Array) -> Array:
    quadrant, sine, cosine = _reduced(x)
    odd = quadrant << 1 < 0
    return times_sign(where(odd, -cosine, sine) / where(odd, sine, cosine), x)


def _plus_right_angles(angle: Array, count: Array) -> Array:
    return fma(count, _RIGHT_ANGLE, fma(count, math.pi / 2 - _RIGHT_ANGLE, angle))


def _arcsine_parts(x: Array) -> tuple[Array, Array]:
    """Whether |x| is over 1/2, with acos(|x|) if it is and asin(|x|) if not."""
    size = lax.abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), size * size)
    sine = where(is_large, 2 * lax.sqrt(square), size)  # twice that of half the angle
    return is_large, fma(sine * square, polynomial(square, _ARCSINE), sine)


def asin(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    return times_sign(where(is_large, _plus_right_angles(-angle, jnp.ones_like(x)), angle), x)


def acos(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    angle, count = times_sign(angle, x), where(is_large, where(x < 0, 2.0, jnp.zeros_like(x)), 1.0)
    return _plus_right_angles(where(is_large, angle, -angle), count)


def atan2(y: Array, x: Array) -> Array:
    rise, run = lax.abs(y), lax.abs(x)
    is_steep, is_left = rise > run, to_bits(x) < 0
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    angle = _odd(where(rise == run, (rise != 0).astype(jnp.float32), slope), _ARCTANGENT)
    count = where(is_steep, 1.0, where(is_left, 2.0, jnp.zeros_like(x)))
    return times_sign(_plus_right_angles(where(is_steep ^ is_left, -angle, angle), count), y)


def atan(x: Array) -> Array:
    size = lax.abs(x)
    angle = _odd(where(size > 1, -1 / size, size), _ARCTANGENT)
    return times_sign(where(size > 1, _plus_right_angles(angle, jnp.ones_like(x)), angle), x)
