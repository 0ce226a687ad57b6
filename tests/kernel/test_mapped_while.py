"""A `while_loop` under a `vmap` inside a cell, whose elements end at different turns."""

import jax
import jax.numpy as jnp
import kernels
import numpy as np
from jax import lax

pytestmark = kernels.with_a_kernel


def test_each_element_ends_by_its_own_condition():
    def doubled(a):
        return lax.while_loop(lambda s: s[0] < 9, lambda s: (2 * s[0], s[1] + 1), (a, jnp.zeros(2)))

    x = np.float32([[1, 5, 20], [30, 0.125, 8]])
    values, turns = kernels.mapped(jax.vmap(doubled), x)
    np.testing.assert_array_equal(values, [[16, 10, 20], [30, 16, 16]])
    np.testing.assert_array_equal(turns[..., 1], [[4, 1, 0], [0, 7, 1]])
