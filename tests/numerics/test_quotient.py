import jax
import numpy as np
from helpers import normal

from nnjax._numerics import quotient
from nnjax._numerics.quotient import exact_quotient

A, B = normal(0, 4, 5000), normal(1, 4, 5000) * np.float32(1e-3)


def test_it_is_exactly_rounded_with_any_operand_mapped():
    np.testing.assert_array_equal(jax.jit(exact_quotient)(A, B), A / B, strict=True)
    mapped = jax.jit(jax.vmap(exact_quotient, (None, 1)))(A[0], B.T)
    np.testing.assert_array_equal(mapped, A[0] / B, strict=True)


def test_a_divisor_that_many_elements_share_is_not_inverted():
    for divisor in np.float32(0.0123), B[:, :1]:
        divide = jax.jit(jax.vmap(lambda a: exact_quotient(a, divisor)))  # noqa: B023
        np.testing.assert_array_equal(divide(A[None])[0], A / divisor, strict=True)


def test_the_form_for_gpus_is_exactly_rounded():
    np.testing.assert_array_equal(jax.jit(quotient._in_float64)(A, B), A / B, strict=True)


def test_its_derivatives():
    assert jax.jit(jax.grad(exact_quotient, (0, 1)))(3.0, 2.0) == (0.5, -0.75)
