"""Gradients of a state that holds a buffer or a matrix: their values, and what they store."""

import functools
from unittest import mock

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, sweep, sweep_product
from jax import lax
from kernels import assert_same, under
from plain_scan import plain_scan

import nnjax
from nnjax._loop import derivative

pytestmark = pytest.mark.usefixtures("standard_promotion")
SLOTS, WIDTH, ROWS, STEPS = 40, 3, 2, 7
W, X = normal(0, WIDTH, WIDTH) / 2, normal(1, ROWS, STEPS, WIDTH)
BUFFER = normal(2, ROWS, SLOTS, WIDTH)


def delay(w, x, buffer, i):
    y = jnp.tanh(buffer[i] @ w + x)
    return y, buffer.at[i].set(y)


def stack(w, x, buffer, i):
    def push():
        return x, buffer.at[i].set(jnp.tanh(w @ x))

    return lax.cond(x[0] > 0, push, lambda: (jnp.sin(buffer[i - 2]), buffer))


def repeated_writes(mode, w, x, buffer, i):
    at = jnp.stack([i, 1, i % 2, i + 36, SLOTS - 1])
    y = jnp.tanh(buffer[at].sum(0) + x)
    return y, buffer.at[at].set(jnp.arange(5.0)[:, None] * (w @ y)[None] / 5, mode=mode)


def cache_of_keys(w, x, buffer, i):
    buffer = lax.dynamic_update_index_in_dim(buffer, w @ x, i, 0)
    return jax.nn.softmax(buffer @ x) @ buffer, buffer


def read_between_writes(w, x, buffer, i):
    y = jnp.sin(buffer).mean(0) + x
    buffer = buffer.at[jnp.stack([i, i + 36, i])].add(jnp.tanh(w * y[None]))
    y += jnp.cos(buffer).mean(0)
    return y, buffer.at[i + 1, 0].set(y[1])


CELLS = {
    **{f.__name__: f for f in (delay, stack, cache_of_keys, read_between_writes)},
    **{mode: functools.partial(repeated_writes, mode) for mode in ("clip", "drop")},
}


def loss(scan, cell, w, x, buffer, **options):
    def step(x, state):
        y, buffer = cell(w, x, *state)
        return y, (buffer, (state[1] + 2) % 5)

    y, (last, _) = scan(step, x, (buffer, np.arange(ROWS, dtype=np.int32)), batch_ndim=1, **options)
    return jnp.sin(y).sum() + jnp.sin(last).sum()


def gradient(f):
    return jax.grad(f, (0, 1, 2))


def tangent(f):
    return lambda *a: jax.jvp(f, a, jax.tree.map(jnp.cos, a))


def second_order(f):
    return gradient(lambda *a: sum(jnp.sin(g).sum() for g in gradient(f)(*a)))


def padded_gradient(f):
    return gradient(functools.partial(f, lengths=np.array([4, 7]), reverse=True))


def loops_of(f, *arguments):
    jaxpr = jax.make_jaxpr(f)(*arguments)
    return [e for e in helpers.equations(jaxpr) if e.primitive.name == "row_scan"]


@pytest.mark.parametrize(
    ("name", "transform"),
    sweep_product(
        CELLS,
        [gradient, padded_gradient, tangent, second_order],
        plain=[("read_between_writes", padded_gradient)],
        every=3,
    ),
)
def test_derivatives_of_an_indexed_state(name, transform):
    ours, plain = (
        transform(functools.partial(loss, scan, CELLS[name])) for scan in (nnjax.scan, plain_scan)
    )
    assert_same(under("kernel", ours, W, X, BUFFER), jax.jit(plain)(W, X, BUFFER))


@pytest.mark.parametrize("name", sweep(CELLS, "drop", "cache_of_keys"))
def test_the_buffer_is_not_recorded(name):
    for loop in loops_of(gradient(functools.partial(loss, nnjax.scan, CELLS[name])), W, X, BUFFER):
        ys = loop.params["body"].outvars[loop.params["loop"].carry :]
        assert sum(y.aval.size for y in ys) < SLOTS * WIDTH


@pytest.mark.parametrize("name", sweep(["delay", "clip", "drop"], "delay"))
def test_the_backward_step_only_writes_to_the_buffers_cotangent(name):
    *_, loop = loops_of(gradient(functools.partial(loss, nnjax.scan, CELLS[name])), W, X, BUFFER)
    inside = helpers.equations(loop.params["body"])
    large = {e.primitive.name for e in inside if e.outvars[0].aval.shape == (SLOTS, WIDTH)}
    assert large
    assert large <= {"dynamic_update_slice", "scatter", "scatter-add"}


def decaying(scan, decay, x, state, **options):
    """A matrix state, with small weights that are broadcast against it."""

    def step(x, state):
        state = jnp.exp(-decay * x[0] ** 2)[:, None] * state + jnp.einsum("i,j->ij", x, x) / 9
        state += decay[:, None]
        return state @ x, state

    return jnp.sin(scan(step, x, state, batch_ndim=1, **options)[0] / 99).sum()


def test_a_matrix_state_is_recorded_once():
    arguments = abs(normal(0, 32)), normal(1, 2, 5, 32), normal(2, 2, 32, 32)
    loops = loops_of(gradient(functools.partial(decaying, nnjax.scan)), *arguments)
    large = [v.aval.shape for loop in loops for v in loop.outvars if v.aval.shape[-2:] == (32, 32)]
    assert sorted(large) == [(2, 5, 32, 32), (2, 32, 32), (2, 32, 32)]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator records every step")
@pytest.mark.parametrize("steps", sweep([48, 53], 53))
def test_a_large_state_is_kept_every_few_steps(steps):
    arguments = abs(normal(0, 64)), normal(1, 2, steps, 64), normal(2, 2, 64, 64)
    ours, plain = (gradient(functools.partial(decaying, scan)) for scan in (nnjax.scan, plain_scan))
    with mock.patch.object(derivative, "_CACHED", 1_200_000):
        loops, actual = loops_of(ours, *arguments), under("auto", ours, *arguments)
    assert max(v.aval.size for loop in loops for v in loop.outvars) <= 16 * 2 * 64 * 64
    assert_same(actual, jax.jit(plain)(*arguments))


def chosen_experts(scan, count, experts, x, h):
    def step(x, h):
        chosen = lax.top_k(x[:3] + h[:3], 2)[1]
        matrices = experts[chosen[0]] if count == 1 else experts[chosen].sum(0)
        return (h := jnp.tanh(matrices @ h + x)), h

    return jnp.sin(scan(step, x, h, batch_ndim=1)[0]).sum()


@pytest.mark.parametrize("count", sweep([1, 2], 2))
def test_the_gradient_of_a_matrix_that_is_picked_by_index_is_not_stored_at_each_step(count):
    arguments = normal(0, 3, 16, 16) / 6, normal(1, 2, 9, 16), normal(2, 2, 16)
    ours, plain = (
        gradient(functools.partial(chosen_experts, scan, count))
        for scan in (nnjax.scan, plain_scan)
    )
    assert (
        max(v.aval.size for e in loops_of(ours, *arguments) for v in e.outvars) == 2 * 3 * 16 * 16
    )
    assert_same(under("kernel", ours, *arguments), jax.jit(plain)(*arguments))
