"""Every plan that fits must be right, and not only the one that is estimated to be fastest.

The steps here keep a state of `[heads, rows, columns]`, and most never mix the heads. The general
generator seldom writes one that can be cut.
"""

import functools
import random
from unittest import mock

import gpus
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax

import nnjax
from nnjax._kernel.gpu import layout, parts, schedule

pytestmark = [kernels.with_a_kernel, pytest.mark.thorough]

# Each takes the state, the weights, the input, and the axis of its rows or of its columns.
CHANGES = [
    lambda a, w, x, axis: jnp.tanh(a * w["each"] + x["each"]),
    lambda a, w, x, axis: a + jnp.flip(x["each"], axis - 1),
    lambda a, w, x, axis: a * x["head"][:, None, None] + x["column"][None, None],
    lambda a, w, x, axis: a @ w["columns"][0],
    lambda a, w, x, axis: jnp.einsum("hij,hjk->hik", a, w["columns"]),
    lambda a, w, x, axis: jnp.einsum("hij,hik->hkj", a, w["rows"]),
    lambda a, w, x, axis: a - a.mean(axis, keepdims=True),
    lambda a, w, x, axis: a - a.mean((1, 2), keepdims=True),
    lambda a, w, x, axis: jnp.roll(a, 1, axis),
    lambda a, w, x, axis: jnp.cumsum(a, axis) / a.shape[axis],
    lambda a, w, x, axis: a.transpose(0, 2, 1).reshape(a.shape),
    lambda a, w, x, axis: a + lax.dynamic_index_in_dim(x["each"], x["index"], axis),
    lambda a, w, x, axis: lax.cond(x["index"] > 0, jnp.sin, lambda a: jnp.flip(a, axis), a),
    lambda a, w, x, axis: lax.fori_loop(0, 9, lambda _, a: jnp.cos(jnp.roll(a, 1, axis)), a),
    lambda a, w, x, axis: a - a.mean(0, keepdims=True),
]
OUTPUTS = [
    lambda a, x: a.transpose(2, 0, 1),
    lambda a, x: a.sum(),
    lambda a, x: a.sum(0) + 1,
    lambda a, x: a.sum((1, 2)),
    lambda a, x: a.mean((0, 1)) * x["column"],
    lambda a, x: jnp.where(x["index"] > 0, a.sum((0, 2)), 0),
    lambda a, x: a[1],
]


def random_loop(rng):
    shape = heads, rows, columns = [*map(rng.choice, [(2, 4, 6), (2, 3, 16), (4, 6, 16, 32, 48)])]
    changes = [(f, rng.choice([1, 2])) for f in rng.sample(CHANGES, rng.randint(1, 4))]
    outputs, order = rng.sample(OUTPUTS, 2), rng.sample(range(3), 3)
    mask, reverse = normal(0, 2, 5) > -0.7 if rng.random() < 0.5 else None, rng.random() < 0.5

    def cell(w, x, state):
        a = old = state.transpose(np.argsort(order))
        for change, axis in changes:
            a = change(a, w, x, axis)
        return [output(a, x) for output in outputs], jnp.tanh(a + 0.3 * old).transpose(order)

    def f(w, x, state):
        x = x | {"index": np.arange(10, dtype=np.int32).reshape(2, 5) % 3}
        step = functools.partial(cell, w)
        return nnjax.scan(step, x, state, batch_ndim=1, mask=mask, reverse=reverse)

    w = {
        "each": normal(1, *shape),
        "rows": normal(2, heads, rows, rows) / rows,
        "columns": normal(3, heads, columns, columns) / columns,
    }
    x = {
        "each": normal(4, 2, 5, *shape),
        "head": normal(5, 2, 5, heads) / 2,
        "column": normal(6, 2, 5, columns),
    }
    return f, w, x, normal(7, 2, *(shape[axis] for axis in order))


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_drawn_at_random(seed):
    rng = random.Random(seed)
    f, *arguments = random_loop(rng)
    f = kernels.with_gradients(f) if seed % 3 == 0 else f

    def choose(program, rows, device, *, masked):
        whole, *cuts = parts.ways_to_cut(program)
        cut = rng.choice(cuts) if cuts and rng.random() < 0.8 else whole
        found = schedule._candidates(cut, rows, device, masked)
        return rng.choice([one for one in found if one.shared_bytes <= device.shared_bytes])

    with (
        mock.patch.multiple(schedule, choose=choose, _FEW_WEIGHTS=2**10),  # for more clusters
        mock.patch.object(layout, "_SMALL_SCRATCH", rng.choice([0, 2**14])),
        gpus.kernels() as found,
    ):
        actual = kernels.under("kernel", f, *arguments)
    assert found
    kernels.assert_same(actual, kernels.under("scan", f, *arguments), 1e-4)
