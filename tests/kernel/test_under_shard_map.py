"""The rewrites that are loops, under `shard_map`, where a carry's type says what it varies over."""

import jax
import jax.numpy as jnp
import kernels
import pytest
from helpers import normal, sweep
from jax import lax
from jax.sharding import AxisType, PartitionSpec
from plain_scan import plain_scan

import nnjax

pytestmark = [kernels.on_cpu, pytest.mark.usefixtures("standard_promotion")]
UNITS = 20


def convolved(h):
    image = jnp.resize(h, (1, 8, 48, 48))
    return lax.conv(image, normal(2, 4, 8, 3, 3) / 9, (1, 1), "SAME").mean((0, 1, 2))[:UNITS]


FUNCTIONS = {
    "sort": jnp.sort,
    "top_k": lambda h: h * lax.top_k(h, 2)[0].sum(),
    "long top_k": lambda h: h * lax.top_k(jnp.outer(h, h + 1).ravel(), 2)[0].mean(),
    "solve": lambda h: jnp.linalg.solve(jnp.outer(h, h) / 9 + jnp.eye(UNITS), h),
    "pivots": lambda h: h[
        lax.linalg.lu_pivots_to_permutation(jnp.argmax(h.reshape(5, 4), 1), UNITS)
    ],
    "convolution": convolved,
}


@pytest.mark.parametrize("name", sweep(FUNCTIONS))
def test_values_and_gradients(name):
    def run(scan):
        def cell(x, h):
            return (jnp.tanh(FUNCTIONS[name](h + x)),) * 2

        return lambda x, h: scan(cell, x, h, batch_ndim=1)

    mesh, rows = jax.make_mesh((1,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    ours = jax.shard_map(run(nnjax.scan), mesh=mesh, in_specs=rows, out_specs=rows)
    arguments = normal(0, 2, 3, UNITS), normal(1, 2, UNITS)
    expected = jax.jit(kernels.with_gradients(run(plain_scan)))(*arguments)
    kernels.assert_same(kernels.under("kernel", kernels.with_gradients(ours), *arguments), expected)
