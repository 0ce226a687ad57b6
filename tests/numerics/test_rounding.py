"""The one rounding from floats to codes, in NumPy and in JAX."""

from decimal import ROUND_HALF_UP, Decimal

import jax
import numpy as np
import pytest

from nnjax._numerics.rounding import nearest_steps


@pytest.mark.parametrize("rounded", [nearest_steps, jax.jit(nearest_steps)], ids=["numpy", "jax"])
def test_halves_go_away_from_zero_and_their_neighbours_do_not(rounded):
    halves = np.arange(-140, 140, dtype=np.float32) + 0.5
    steps = np.concatenate(
        [halves, *(np.nextafter(halves, end) for end in np.float32([-999, 999]))]
    )
    exact = [Decimal(step).quantize(1, ROUND_HALF_UP) for step in steps.tolist()]
    values = np.append(steps, np.float32([-np.inf, np.inf])) / 4
    expected = np.clip([*map(int, exact), -999, 999], -128.0, 127.0)
    np.testing.assert_array_equal(rounded(values, np.float32(0.25), -128.0, 127.0), expected)


def test_float64_tells_the_codes_of_a_bias_apart():
    codes = 2.0**30 + np.arange(5)
    steps = nearest_steps(codes * 0.001, 0.001, -(2.0**31), 2.0**31 - 1)
    np.testing.assert_array_equal(steps, codes)
