"""Reads and writes by index, against a plain `lax.scan`. The indices go out of range both ways."""

import functools
import math
from unittest import mock

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax
from kernels import assert_same, under, with_gradients
from plain_scan import plain_scan

import nnjax
from nnjax._kernel.cpu import call
from nnjax._kernel.program.stages import Product, Region, walk

pytestmark = kernels.with_a_kernel
ROWS, STEPS, SHAPE = 3, 6, (5, 4)


def old_row_read_after_the_write(s, i, u):
    row = s[i[0]]
    s = s.at[i[1]].set(u[0])
    return row * s[i[0]], s


def old_sum_taken_after_the_write(s, i, u):
    doubled = 2 * s
    s = s.at[i[0], 0].add(doubled[0, 0] + s.sum())
    return (jnp.sin(doubled) * s).sum(), s / 8


def terms_of_a_later_sum(s, i, u):
    terms, s = jnp.sin(s), s.at[i[0]].set(u[0])
    return (terms * s).sum(0), s


def both_versions_are_kept(s, i, u):
    return s, s.at[i[0]].set(u[0]) + s.at[i[1]].mul(u[1]) / 2


def a_product_reads_the_old_state(s, i, u):
    before = s[0] @ normal(5, 4, 4)
    s = s.at[i[0]].set(u[0])
    return before + s[0], s


def an_index_that_is_overwritten(s, i, u):
    i = jnp.where(s[0, 0] > 0, i, -i)
    first = s[i[0]]
    i = i.at[0].set(i[1])
    return first + s[i[0]], s + u[0, 0]


def in_an_inner_loop(s, i, u):
    def write(k, new):
        return new.at[i[k % 12]].add(u[k % 12] * s[0] / 8)

    return s[i[0]], lax.fori_loop(0, 14, write, s)


def in_a_branch(s, i, u):
    new = lax.cond(i[0] > 0, lambda: s.at[i[1]].set(u[0]), lambda: s)
    return s[i[1]] + new[i[2]], new


def in_either_branch(s, i, u):
    branches = [
        lambda s, t: (s, t.at[i[1]].add(s[0])),
        lambda s, t: (t.at[i[2]].set(u[0]), s),
        lambda s, t: (s.at[i[1]].set(t[1]), t),
    ]
    s, t = lax.switch(i[0] % 3, branches, s, jnp.cos(s))
    return t, s


def writing(f):
    return lambda s, i, u: (s[i[0]], f(s, i, u))


def reading(f):
    return lambda s, i, u: (f(s, i), jnp.tanh(s + u[:5]))


def pairs(mode):
    return writing(lambda s, i, u: s.at[i, i[::-1]].add(u[:, 0], mode=mode))


CELLS = {
    **{
        f.__name__: f
        for f in (
            *(old_row_read_after_the_write, old_sum_taken_after_the_write, terms_of_a_later_sum),
            *(both_versions_are_kept, a_product_reads_the_old_state, an_index_that_is_overwritten),
            *(in_an_inner_loop, in_a_branch, in_either_branch),
        )
    },
    "shift register": writing(lambda s, i, u: jnp.roll(s, -1, 0).at[-1].set(u[0])),
    "shift in place": writing(lambda s, i, u: s.at[1:].set(s[:-1]).at[0].set(u[0])),
    "column": writing(lambda s, i, u: s.at[:, i[0]].set(u[:5, 0])),
    "transposed": writing(lambda s, i, u: s.T.at[i[0]].set(u[:5, 0]).T),
    "window": writing(lambda s, i, u: lax.dynamic_update_slice(s, u[:2, :3], (i[0], i[1]))),
    "strided": writing(lambda s, i, u: s.at[::2, 1::2].set(u[:3, :2])),
    "many rows": writing(lambda s, i, u: s.at[i].add(u)),
    "a few rows": writing(lambda s, i, u: s.at[i[:3]].subtract(u[:3])),
    "max": writing(lambda s, i, u: s.at[i].max(u)),
    "min": writing(lambda s, i, u: s.at[i[:2] % 5].min(u[:2])),
    "pairs dropped": pairs("drop"),
    "pairs clipped": pairs("clip"),
    "each row its own": writing(
        lambda s, i, u: jax.vmap(lambda r, i, u: r.at[i].set(u))(s, i[:5], u[:5, 0])
    ),
    "segments": writing(lambda s, i, u: s / 2 + jax.ops.segment_sum(u, i, 5)),
    "nothing": writing(lambda s, i, u: s.at[i[:0]].set(u[:0]) + s[i[:0]].sum()),
    "rows": reading(lambda s, i: s[i]),
    "columns": reading(lambda s, i: s[:, i[:3]]),
    "elements": reading(lambda s, i: s[i.reshape(3, 4), i[:4][None]]),
    "filled": reading(lambda s, i: s.at[i, :2].get(mode="fill", fill_value=7)),
    "along an axis": reading(
        lambda s, i: jnp.take_along_axis(s, i[:10].reshape(5, 2), 1, mode="clip")
    ),
    "narrow indices": reading(lambda s, i: s[i.astype(np.uint8)] + s[i.astype(np.int8)]),
    "windows": reading(
        lambda s, i: jax.vmap(lambda k: lax.dynamic_slice(s, (k, k), (3, 2)))(i),
    ),
}


def scanned(scan, cell, u, state, **options):
    i = np.random.default_rng(0).integers(-7, 8, (ROWS, STEPS, 12), np.int32)
    return scan(lambda x, s: cell(s, *x), (i, u), state, batch_ndim=1, **options)


def assert_as_plain(cell, transform, **options):
    arguments = normal(1, ROWS, STEPS, 12, 4), normal(2, ROWS, *SHAPE)
    ours, plain = (
        transform(functools.partial(scanned, scan, cell, **options))
        for scan in (nnjax.scan, plain_scan)
    )
    assert_same(under("kernel", ours, *arguments), under("scan", plain, *arguments))


@pytest.mark.parametrize("name", helpers.sweep(CELLS, *[*CELLS][:6], "pairs dropped", "filled"))
def test_values(name):
    assert_as_plain(CELLS[name], lambda f: f, lengths=np.array([6, 4, 5]))


@pytest.mark.parametrize(
    "name",
    helpers.sweep(CELLS, "old_row_read_after_the_write"),
)
def test_gradients(name):
    assert_as_plain(CELLS[name], with_gradients)


@pytest.mark.thorough
def test_repeated_indices_and_functions_act_in_order():
    assert_as_plain(writing(lambda s, i, u: s.at[i].mul(u).at[i[:3]].apply(jnp.cos)), lambda f: f)


@pytest.mark.thorough
def test_a_while_loop_writes_in_place():
    def cell(s, i, u):
        def write(carry):
            k, s = carry
            return k + 1, s.at[k].add(u[0])

        return s[1], lax.while_loop(lambda carry: carry[0] < i[0], write, (0, s))[1]

    assert_as_plain(cell, lambda f: f)


@kernels.on_cpu
@pytest.mark.parametrize("taps", helpers.sweep([1, 12], 1))
def test_no_step_passes_over_a_ring_buffer_in_either_direction(taps):
    def loss(x):
        def cell(x, state):
            ring, i = state
            y = x + ring[i].sum() + ring[(i + 7 * np.arange(taps)) % 500].sum()
            return y, (ring.at[i].set(y), (i + 1) % 500)

        return nnjax.scan(cell, x, (jnp.zeros((2, 500, 4)), jnp.zeros(2, int)))[0].sum()

    with mock.patch.object(call, "Layout", wraps=call.Layout) as layouts:
        under("kernel", jax.grad(loss), normal(0, 2, 9, 4))
    steps = [made.args[0].step for made in layouts.call_args_list]
    passes = [s for step in steps for s in walk(step) if not isinstance(s, Region | Product)]
    assert len(steps) >= 2
    assert max(math.prod(stage.shape) for stage in passes) < 100
