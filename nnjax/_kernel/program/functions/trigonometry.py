"""The circular functions and their inverses."""

import functools
import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.scalars import (
    Format,
    by_width,
    fma,
    format_of,
    from_bits,
    in_two_parts,
    logical_shift,
    polynomial,
    significand,
    times_sign,
    to_bits,
    to_float,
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
# The same for float64: two Taylor series, and two interpolants.
_SINE_64 = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 10))
_COSINE_64 = tuple((-1) ** k / math.factorial(2 * k) for k in range(1, 10))
_ARCSINE_64 = (
    *(0.16666666666666669, 0.07499999999998433, 0.04464285714635543),
    *(0.030381944138531247, 0.02237217294214989, 0.017352392720869973),
    *(0.013971212973552933, 0.011479177415184906, 0.01032281435018578),
    *(0.005457506718640358, 0.01740087944269402, -0.014851887071247204),
    0.028757851367421566,
)
_ARCTANGENT_64 = (
    *(-0.3333333333333333, 0.19999999999999554, -0.14285714285648404),
    *(0.11111111107234799, -0.09090908969557403, 0.07692305354678655),
    *(-0.06666636435777692, 0.05882074956371294, -0.05261265735709454),
    *(0.04752086773576656, -0.04308119655330471, 0.03872640214042632),
    *(-0.033750132001619734, 0.027567942297344678, -0.020238706986393514),
    *(0.012756172907694298, -0.006575683344151699, 0.002622977891906089),
    *(-0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05),
)


@functools.cache
def _pi() -> Fraction:
    """To almost 1,400 bits, by Machin's formula."""
    one = 2**1400
    fifth, other = (
        sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(302))
        for n in (5, 239)
    )
    return Fraction(16 * fifth - 4 * other, one)


def _inverse_turn(form: Format) -> list[np.ndarray]:
    """The words of 1 / (2 * pi), from the whole units that the last bit of 1.0 stands for.

    Angles count in units of 2**-width turns, so that an integer drops the whole turns.
    """
    count, size = (form.bias + 1) // form.width + 3, form.width // 8
    bits = 2 ** (count * form.width - form.fraction) // (2 * _pi())
    return list(np.frombuffer(bits.to_bytes(count * size, "little"), f"<i{size}")[::-1])


def _units_per_last_place(size: Array) -> list[Array]:
    """The angle that the last bit of a size of 1 or more stands for, in units.

    The first word has the whole units, and two more have the fraction. These are three
    words of 1 / (2 * pi), from a place that the exponent gives.
    """
    form = format_of(size)
    exponent = (to_bits(size) >> form.fraction) - form.bias
    words: list[Any] = _inverse_turn(form)
    while jump := (len(words) - 3) // 2:
        is_far = exponent & jump * form.width != 0
        words = [lax.select(is_far, b, a) for a, b in zip(words, words[jump:], strict=False)]
    shift = exponent & form.width - 1
    return [words[i] << shift | logical_shift(words[i + 1], form.width - shift) for i in range(3)]


def _angle(size: Array) -> tuple[Array, Array]:
    """A size of 1 or more as whole units, and a float within 3 of zero to add to them.

    This is Payne and Hanek's reduction. No float is closer than one unit to a multiple of pi / 2,
    so the fraction needs no more than a float's precision.
    """
    whole, upper, lower = _units_per_last_place(size)
    m, form = significand(size), format_of(size)
    bits, digits = form.width - 3, form.digits
    # The next `bits` times m overflow a word. A product of floats gives the high bits roughly, and
    # one of integers gives the low ones exactly, which include the error of the first.
    middle = logical_shift(upper, 3)
    rest = (upper & 7) << digits - 3 | logical_shift(lower, form.width + 3 - digits)
    factor = to_float(m)
    estimate = fma(factor * 2.0**-bits, to_float(middle), 2.0**digits)  # its last bit is 2
    carried = to_bits(estimate) - form.bits(2.0**digits) << 1
    error = to_float(m * middle - (carried << bits))
    return m * whole + carried, fma(factor * 2.0**-digits, to_float(rest), error) * 2.0**-bits


def _reduced(x: Array) -> tuple[Array, Array, Array]:
    """(q, sin(r), cos(r)) with |x| = r + n * pi / 2, where the two high bits of q hold n."""
    size, form = lax.abs(x), format_of(x)
    units, fraction = _angle(size)
    offset = units << 2 >> 2  # from the nearest quarter turn
    # The head and the unit's high part have half of a float's digits, so their product is exact.
    half, unit = form.digits // 2, 2 * _pi() / 2**form.width
    last = 2 ** (form.width - 2 - half)
    high, (unit_high, unit_low) = offset + last // 2 & -last, in_two_parts(unit, half)
    head, tail = to_float(high), to_float(offset - high) + fraction
    nan_if_infinite = size - size
    r = fma(head, unit_high, fma(tail, float(unit), fma(head, unit_low, nan_if_infinite)))
    r, quadrant = where(size < 1, size, r), where(size < 1, 0, units - offset)
    square = r * r
    sine, cosine = by_width(x, (_SINE, _COSINE), (_SINE_64, _COSINE_64))
    return quadrant, _odd(r, sine), fma(square, polynomial(square, cosine), 1.0)


def _odd(x: Array, coefficients: tuple[float, ...]) -> Array:
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def _sine_in(quadrant: Array, sine: Array, cosine: Array) -> Array:
    return times_sign(where(quadrant << 1 < 0, cosine, sine), from_bits(quadrant))


def sin(x: Array) -> Array:
    return times_sign(_sine_in(*_reduced(x)), x)


def cos(x: Array) -> Array:
    quadrant, sine, cosine = _reduced(x)
    return _sine_in(quadrant + 2 ** (format_of(x).width - 2), sine, cosine)


def tan(x: Array) -> Array:
    quadrant, sine, cosine = _reduced(x)
    odd = quadrant << 1 < 0
    return times_sign(where(odd, -cosine, sine) / where(odd, sine, cosine), x)


def _plus_right_angles(angle: Array, count: Array) -> Array:
    high, low = in_two_parts(_pi() / 2, format_of(angle).digits)
    return fma(count, high, fma(count, low, angle))


def _arcsine_parts(x: Array) -> tuple[Array, Array]:
    """Whether |x| is over 1/2, with acos(|x|) if it is and asin(|x|) if not."""
    size = lax.abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), size * size)
    sine = where(is_large, 2 * lax.sqrt(square), size)  # twice that of half the angle
    return is_large, fma(
        sine * square, polynomial(square, by_width(x, _ARCSINE, _ARCSINE_64)), sine
    )


def asin(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    return times_sign(where(is_large, _plus_right_angles(-angle, jnp.ones_like(x)), angle), x)


def acos(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    angle, count = times_sign(angle, x), where(is_large, where(x < 0, 2.0, jnp.zeros_like(x)), 1.0)
    return _plus_right_angles(where(is_large, angle, -angle), count)


def _arctangent(x: Array) -> Array:
    """For x within 1 of zero."""
    return _odd(x, by_width(x, _ARCTANGENT, _ARCTANGENT_64))


def atan2(y: Array, x: Array) -> Array:
    rise, run = lax.abs(y), lax.abs(x)
    is_steep, is_left = rise > run, to_bits(x) < 0
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    angle = _arctangent(where(rise == run, (rise != 0).astype(x.dtype), slope))
    count = where(is_steep, 1.0, where(is_left, 2.0, jnp.zeros_like(x)))
    return times_sign(_plus_right_angles(where(is_steep ^ is_left, -angle, angle), count), y)


def atan(x: Array) -> Array:
    size = lax.abs(x)
    angle = _arctangent(where(size > 1, -1 / size, size))
    return times_sign(where(size > 1, _plus_right_angles(angle, jnp.ones_like(x)), angle), x)
