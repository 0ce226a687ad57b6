"""erf, its complement and its inverse."""

import math

import numpy as np
from jax import Array, lax

from nnjax._kernel.program.functions.exponentials import exp_of_sum, exp_within_range, log
from nnjax._kernel.program.functions.scalars import (
    at_most,
    by_width,
    fma,
    high_half,
    horner,
    polynomial,
    times_sign,
    where,
)

# Fitted: erf(x) / x - 1 in x**2, for x up to 1.
_NEAR = (
    *(0.12837917, -0.37612626, 0.11283579, -0.026853347),
    *(0.005187162, -0.0007997853, 7.806903e-05),
)
# Fitted: the fourth root of erfc(x) in x - 1, for x from 1 to 4, to the precision that erf needs.
_FAR = (
    *(0.6297695, -0.4154863, 0.0043338984, 0.050767962, -0.0036396156),
    *(-0.00559265, 0.0013890658, 3.2189826e-06, -2.2782668e-05),
)
# Fitted: erfc(x) * exp(x**2) * (x + 2) in 1 / (x + 2) - 1 / 4, for x up to 9.5.
_COMPLEMENT = (
    *(1.0215827, 2.7486432, 4.4715447, 2.332015, -5.5051646),
    *(-6.5965376, 12.501709, 11.989387, -35.5403, 13.630765),
)
# Interpolated for float64: the functions of `_NEAR` and `_COMPLEMENT`, the latter for x up to 27.
_NEAR_64 = (
    *(0.12837916709551256, -0.37612638903183543, 0.11283791670945006),
    *(-0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692),
    *(0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06),
    *(-1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
)
_COMPLEMENT_64 = (
    *(1.021582705242023, 2.748642737655243, 4.4715534808968815),
    *(2.3323028164394954, -5.50672944371352, -6.63468550885946),
    *(12.659146996315899, 13.718258530772486, -43.45518558026605),
    *(-9.010238302278625, 151.48858707270205, -143.2338147821627),
    *(-364.00208160171957, 1082.0622478138812, -302.3557587432848),
    *(-3921.8754592970563, 8617.49867621962, 244.68026925254),
    *(-40115.270797470184, 83889.91180589335, 18628.39849917885),
    *(-428367.88389191113, 677715.4274310659, 481327.3964633282),
    *(-2537024.32238782, 2174230.3554244596),
)
# Interpolated: (erf_inv(x) / x - sqrt(pi) / 2) / w in sqrt(2 + w) - 2.75, where w = -log(1 - x**2).
# Each series covers every x of its dtype. The one for float64 is only a first guess, good to 6
# digits.
_INVERSE = (
    *(0.23577939, -0.029754926, -0.013846401, 0.011841704),
    *(-0.0023132674, -0.002483291, 0.0021054551, -0.00023872558),
    *(-0.0006214848, 0.0003771594, 5.9175876e-05, -0.00014661612),
    *(2.5158803e-05, 3.0672367e-05, -1.0407891e-05, -2.8868478e-06),
    1.2835255e-06,
)
_INVERSE_64 = (
    *(0.235779392474, -0.0297550553977, -0.0138466023943),
    *(0.0118438525651, -0.00231112990056, -0.00249437686637),
    *(0.00209758258528, -0.000211092386125, -0.000607826458876),
    *(0.000338153636215, 4.69316254583e-05, -0.000113686835943),
    *(3.04099143887e-05, 1.42241712023e-05, -1.08253927909e-05),
    *(1.55223990248e-06, 8.64498482578e-07, -4.7054691664e-07),
    *(1.02308782462e-07, -1.11213855938e-08, 4.98513331473e-10),
)


def erf(x: Array) -> Array:
    size = at_most(lax.abs(x), by_width(x, 4.0, 6.0))
    near = size * (1 + horner(size * size, *by_width(x, _NEAR, _NEAR_64)))
    if x.dtype == np.float64:
        far = 1 - erfc(size)
    else:
        root = lax.square(horner(size - 1, *_FAR))
        far = fma(-root, root, 1.0)
    return times_sign(where(size < 1, near, far), x)


def erfc(x: Array) -> Array:
    size = at_most(lax.abs(x), by_width(x, 9.5, 27.0))
    series = by_width(x, _COMPLEMENT, _COMPLEMENT_64)
    high = high_half(size)
    low = size - high
    # 1 / (size + 2) is inverse * (1 + excess), which is more precise than any one float.
    inverse = high_half(1 / (size + 2))
    missing = fma(-inverse, low, fma(-inverse, high, fma(inverse, -2.0, 1.0)))
    excess = fma(missing, missing, missing)
    v = fma(inverse, excess, inverse - 0.25)
    factor = inverse * horner(v, *series[:2], polynomial(v, series[2:]))
    # The exponent is log(1 + excess) - size**2.
    small = fma(-low, size + high, fma(0.5 * missing, missing, missing))
    result = factor * exp_of_sum(-high * high, small)
    return where(x < 0, 2 - result, where(x == 0, 1.0, result))


def erf_inv(x: Array) -> Array:
    size, slope = lax.abs(x), math.sqrt(math.pi) / 2
    w = -log((1 - size) * (1 + size))
    series = by_width(x, _INVERSE, _INVERSE_64)
    v = lax.sqrt(2 + w) - 2.75
    y = size * fma(w, fma(v, polynomial(v, series[1:]), series[0]), slope)
    if x.dtype == np.float64:  # a step of Halley's method triples the digits
        excess = where(size < 0.5, erf(y) - size, 1 - size - erfc(y))
        step = excess * exp_within_range(y * y) * slope
        y -= step / fma(y, step, 1.0)
    return times_sign(where(size == 1, np.inf, y), x)
