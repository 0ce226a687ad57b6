"""A maximum's gradient goes to the element that equals it, however the loops round that element."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, sweep
from jax import lax
from kernels import assert_same, with_gradients
from plain_scan import plain_scan

import nnjax

UNITS = 100
WEIGHTS = {"a": normal(0, UNITS) / 2, "b": normal(1, UNITS), "w": normal(2, UNITS, UNITS)}


def scaled_by_the_largest(p, x, h):
    z = h * p["a"] + x * p["b"]
    return (z / abs(z).max(),) * 2


def best_path(p, x, h):
    h = 0.3 * (h[:, None] * p["w"] + x[None]).max(0)
    return h * h, h


def the_largest_few(p, x, h):
    z = h * p["a"] + x * p["b"]
    return (jnp.where(z >= lax.top_k(z, 3)[0][-1], jnp.sin(z), 0.5 * h),) * 2


def in_a_branch(p, x, h):
    z = h * p["a"] + x * p["b"]
    return (lax.cond(x[0] > -1, lambda: z / abs(z).max(), lambda: h),) * 2


@pytest.mark.optimized
@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize(
    "cell", sweep([scaled_by_the_largest, best_path, the_largest_few, in_a_branch])
)
def test_it_equals_that_of_a_plain_scan_in_float64(cell):
    def gradients(scan, *arguments):
        def f(p, x, h):
            return scan(functools.partial(cell, p), x, h, batch_ndim=1)

        return with_gradients(f)(*arguments)[0]

    arguments = WEIGHTS, normal(3, 4, 6, UNITS), normal(4, 4, UNITS)
    with jax.enable_x64(True), jax.disable_jit():
        expected = jax.device_get(gradients(plain_scan, *jax.tree.map(np.float64, arguments)))
    actual = jax.jit(functools.partial(gradients, nnjax.scan))(*arguments)
    assert_same(actual, jax.tree.map(np.float32, expected))
