"""The trigonometric functions and their inverses.

Argument reduction is in fixed point. An angle is an integer count of units, where a unit is
2**-width of a full turn and width is 32 or 64. Integer overflow then drops the whole turns.
"""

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
# For float64: Taylor series for the sine and the cosine, and interpolants for the other two.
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
    """Returns pi to almost 1,400 bits, by Machin's formula."""
    one = 2**1400
    fifth, other = (
        sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(302))
        for n in (5, 239)
    )
    return Fraction(16 * fifth - 4 * other, one)


def _inverse_turn(form: Format) -> list[np.ndarray]:
    """Returns the bits of 1 / (2 * pi) as words, the most significant first.

    They are scaled to give the angle of one ulp of 1.0: the first word has its whole units, and the
    others have the fraction.
    """
    count, size = (form.bias + 1) // form.width + 3, form.width // 8
    bits = 2 ** (count * form.width - form.fraction) // (2 * _pi())
    return list(np.frombuffer(bits.to_bytes(count * size, "little"), f"<i{size}")[::-1])


def _units_per_last_place(size: Array) -> list[Array]:
    """Returns the angle of one ulp of `size`, in units, as three words. `size` is at least 1.

    The first word has the whole units, and the other two have the fraction. They are a window into
    the bits of 1 / (2 * pi), which selects and shifts move according to the exponent.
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
    """Returns the angle `size`, of 1 or more, as whole units and a float within 3 of zero to add.

    This is Payne and Hanek's reduction. No float is closer than one unit to a multiple of pi / 2,
    so the fraction needs no more than a float's precision.
    """
    whole, upper, lower = _units_per_last_place(size)
    m, form = significand(size), format_of(size)
    bits, digits = form.width - 3, form.digits
    # The product of m and the fraction's first `bits` bits overflows a word. A float product
    # estimates its high bits. An integer product gives its low bits exactly, and so also the
    # estimate's error.
    middle = logical_shift(upper, 3)
    rest = (upper & 7) << digits - 3 | logical_shift(lower, form.width + 3 - digits)
    factor = to_float(m)
    estimate = fma(factor * 2.0**-bits, to_float(middle), 2.0**digits)  # its last bit is 2
    carried = to_bits(estimate) - form.bits(2.0**digits) << 1
    error = to_float(m * middle - (carried << bits))
    return m * whole + carried, fma(factor * 2.0**-digits, to_float(rest), error) * 2.0**-bits


def _reduced(x: Array) -> tuple[Array, Array, Array]:
    """Returns (q, sin(r), cos(r)) with |x| = r + n * pi / 2. The top two bits of q hold n mod 4."""
    size, form = lax.abs(x), format_of(x)
    units, fraction = _angle(size)
    offset = units << 2 >> 2  # from the nearest quarter turn
    # The head and the unit's high part have half of a float's digits, so their product is exact.
    half = form.digits // 2
    unit = 2 * _pi() / 2**form.width
    last = 2 ** (form.width - 2 - half)
    high = offset + last // 2 & -last
    unit_high, unit_low = in_two_parts(unit, half)
    head, tail = to_float(high), to_float(offset - high) + fraction
    nan_if_infinite = size - size
    r = fma(head, unit_high, fma(tail, float(unit), fma(head, unit_low, nan_if_infinite)))
    r, quadrant = where(size < 1, size, r), where(size < 1, 0, units - offset)
    square = r * r
    sine, cosine = by_width(x, (_SINE, _COSINE), (_SINE_64, _COSINE_64))
    return quadrant, _odd(r, sine), fma(square, polynomial(square, cosine), 1.0)


def _odd(x: Array, coefficients: tuple[float, ...]) -> Array:
    """Returns x + x**3 * P(x**2), for the polynomial P with these coefficients."""
    square = x * x
    return fma(x * square, polynomial(square, coefficients), x)


def _sine_in(quadrant: Array, sine: Array, cosine: Array) -> Array:
    """Returns sin(r + n * pi / 2), from the results of `_reduced`."""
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
    """Returns whether |x| > 1/2, and an angle: acos(|x|) if so, and asin(|x|) if not."""
    size = lax.abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), size * size)
    sine = where(is_large, 2 * lax.sqrt(square), size)  # if large, 2 * sin(acos(|x|) / 2)
    series = by_width(x, _ARCSINE, _ARCSINE_64)
    return is_large, fma(sine * square, polynomial(square, series), sine)


def asin(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    return times_sign(where(is_large, _plus_right_angles(-angle, jnp.ones_like(x)), angle), x)


def acos(x: Array) -> Array:
    is_large, angle = _arcsine_parts(x)
    angle = times_sign(angle, x)
    count = where(is_large, where(x < 0, 2.0, jnp.zeros_like(x)), 1.0)
    return _plus_right_angles(where(is_large, angle, -angle), count)


def _arctangent(x: Array) -> Array:
    """atan(x), for |x| up to 1."""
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
