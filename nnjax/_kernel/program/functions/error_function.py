"""erf and its complement."""

from jax import Array, lax

from nnjax._kernel.program.functions.exponentials import exp_of_sum, exp_within_range
from nnjax._kernel.program.functions.scalars import (
    at_most,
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
# Fitted: log(erfc(x)) in x - 1, for x from 1 to 4, to the precision that erf needs.
_FAR = -1.8496056, -2.63896, -0.8432181, -0.04104715, 0.009046319, -0.0011569681
# Fitted: erfc(x) * exp(x**2) * (x + 2) in 1 / (x + 2) - 1 / 4, for x up to 9.5.
_COMPLEMENT = (
    *(1.0215827, 2.7486432, 4.4715447, 2.332015, -5.5051646),
    *(-6.5965376, 12.501709, 11.989387, -35.5403, 13.630765),
)


def erf(x: Array) -> Array:
    size = at_most(lax.abs(x), 4.0)
    near = size * (1 + polynomial(size * size, _NEAR))
    return times_sign(where(size < 1, near, 1 - exp_within_range(polynomial(size - 1, _FAR))), x)


def erfc(x: Array) -> Array:
    size = at_most(lax.abs(x), 9.5)
    high = high_half(size)
    low = size - high
    # 1 / (size + 2) is inverse * (1 + excess), which is more precise than any one float.
    inverse = high_half(1 / (size + 2))
    missing = fma(-inverse, low, fma(-inverse, high, fma(inverse, -2.0, 1.0)))
    excess = fma(missing, missing, missing)
    v = fma(inverse, excess, inverse - 0.25)
    factor = inverse * horner(v, *_COMPLEMENT[:2], polynomial(v, _COMPLEMENT[2:]))
    # The exponent is log(1 + excess) - size**2.
    small = fma(-low, size + high, fma(0.5 * missing, missing, missing))
    result = factor * exp_of_sum(-high * high, small)
    return where(x < 0, 2 - result, where(x == 0, 1.0, result))
