"""Custom rules on weights, `linear_transpose` and narrow floats, against a plain `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal, sweep
from kernels import assert_same, under
from plain_scan import plain_scan

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")
X, H, W = normal(0, 3, 6, 4), normal(1, 3, 4), normal(2, 4, 4) / 2


def both(f, *arguments, implementation="auto"):
    """Returns the results of `f(scan, *arguments)` with nnjax's scan and with the plain one."""
    ours, plain = (functools.partial(scan, batch_ndim=1) for scan in (nnjax.scan, plain_scan))
    actual = under(implementation, functools.partial(f, ours), *arguments)
    return actual, jax.jit(functools.partial(f, plain))(*arguments)


def with_rule(backward):
    f = jax.custom_vjp(lambda w: w)
    f.defvjp(lambda w: (w, w), lambda w, g: (backward(w, g),))
    return f


NOT_LINEAR = {
    "clipped": lambda w, g: jnp.clip(g, -0.1, 0.1),
    "decayed": lambda w, g: g + 0.1 * w,
    "normalized": lambda w, g: g / (1 + jnp.linalg.norm(g)),
    "rounded": lambda w, g: g.astype(jnp.float8_e5m2).astype(g.dtype),
    "filled": lambda w, g: jnp.where(w > 0, g, 1),
}
LINEAR = {
    "straight_through": lambda w, g: jnp.where(abs(w) < 0.5, g, 0),
    "scaled": lambda w, g: -(g * jnp.cos(w) / 2).T,
}


def gradient_with(rule, scan, w, b):
    def loss(w, b):
        def cell(x, h):
            return (jnp.tanh(2 * rule(w) @ h + jax.jit(rule)(b) + x),) * 2

        return jnp.sin(scan(cell, X, H)[0]).sum()

    return jax.grad(loss, (0, 1))(w, b)


@pytest.mark.parametrize("name", sweep(NOT_LINEAR, "clipped"))
@pytest.mark.parametrize("implementation", sweep(["auto", "scan"], "auto"))
def test_a_rule_that_is_not_linear_sees_each_step(name, implementation):
    f = functools.partial(gradient_with, with_rule(NOT_LINEAR[name]))
    assert_same(*both(f, W, H[0], implementation=implementation))


@pytest.mark.parametrize("where", sweep(["in a loop", "under vmap"], "in a loop"))
def test_a_rule_on_a_bias_sees_the_sum_over_the_rows(where):
    rule = with_rule(NOT_LINEAR["clipped"])

    def f(scan, b):
        def loss(b):
            def cell(x, h):
                if where == "in a loop":
                    return h, jax.lax.fori_loop(0, 2, lambda _, h: h + rule(b), h)
                return h, h + rule(b)

            return scan(cell, X, H)[1].sum()

        return jax.grad(lambda b: (jax.vmap(loss)(b) if b.ndim == 2 else loss(b)).sum())(b)

    assert_same(*both(f, H[0] if where == "in a loop" else H))


def test_checkpoints_leak_no_tracer():
    def f(w):
        return nnjax.scan(lambda x, h: (h, w @ h + x), X, H, checkpoint=4)

    with jax.checking_leaks():
        assert jax.eval_shape(f, W)[1].shape == H.shape


@kernels.on_cpu
@pytest.mark.parametrize("name", sweep(LINEAR, "straight_through"))
def test_a_linear_rule_keeps_the_kernel(name):
    f = functools.partial(gradient_with, with_rule(LINEAR[name]))
    assert_same(*both(f, W, H[0], implementation="kernel"))


@kernels.on_cpu
def test_a_rule_that_is_not_linear_costs_only_the_gradient_its_kernel():
    rule = with_rule(NOT_LINEAR["clipped"])
    f = lambda scan, w: scan(lambda x, h: (h, rule(w) @ h + x), X, H)  # noqa: E731
    assert_same(*both(f, W, implementation="kernel"))
    with pytest.raises(NotImplementedError, match="custom_vjp must see a weight's gradient"):
        both(functools.partial(gradient_with, rule), W, H[0], implementation="kernel")


@pytest.mark.parametrize("dtype", sweep([np.int32, np.float32], np.int32))
@pytest.mark.parametrize("reverse", sweep([False, True], False))
def test_linear_transpose_with_a_counter(dtype, reverse):
    def f(scan, x, h, b):
        def linear(x, h, b):
            def cell(x, state):
                h, count = state
                h = W @ h + (x + b) / (count + 1)
                return h * count, (h, count + 1)

            first = h, np.arange(3, dtype=dtype)
            y, (h, _) = scan(cell, x, first, reverse=reverse, lengths=np.array([6, 2, 0]))
            return y, h

        if scan.func is plain_scan:
            return jax.vjp(linear, x, h, b)[1]((x, h))
        return jax.linear_transpose(linear, x, h, b)((x, h))

    assert_same(*both(f, X, H, H[0]))


@pytest.mark.parametrize("dtype", sweep([jnp.bfloat16, jnp.float16], jnp.bfloat16))
def test_the_gradient_of_a_narrow_bias_does_not_stall(dtype, implementation):
    def loss(b):
        y, _ = nnjax.scan(lambda x, h: (x + b + h, h * x), np.zeros((4096, 2), dtype), b * 0)
        return y.astype(jnp.float32).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(np.ones(2, dtype)), [4096, 4096])
