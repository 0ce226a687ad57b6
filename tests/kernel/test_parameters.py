"""Each parameter of a primitive is honoured, or keeps its equation out of the kernel."""

import functools

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import normal
from jax import lax
from kernels import assert_same, mapped, under, with_gradients
from made_up import IN_BOTH, with_a_new_parameter

import nnjax

pytestmark = kernels.with_a_kernel
X, W = 5 * normal(0, 3, 4), normal(1, 4, 4)
INNER = ((0,), (0,)), ((), ())


def assert_honoured(f):
    assert_same(mapped(f, X), jax.jit(jax.vmap(f))(X))


def assert_refused(f, cause):
    with pytest.raises(
        NotImplementedError, match=rf"no \S+ with {cause.partition(' with ')[2]} \(.*\.py:\d+\)"
    ):
        mapped(f, X)


def recurrence(f):
    """Returns a function of x that runs `h = f(h + x)` in nnjax, and one that does so in JAX."""

    def cell(x, h):
        return (f(h + x),) * 2

    return (
        lambda x: nnjax.scan(cell, x, np.ones(4, np.float32), batch_ndim=0)[0],
        lambda x: lax.scan(lambda h, x: cell(x, h), np.ones(4, np.float32), x)[1],
    )


def test_out_dtype():
    def f(x):
        codes = (6 * x).astype(np.int8)
        return (
            [lax.mul(x, x[::-1], out_dtype=t) for t in (np.int32, bool, np.float32)],
            [lax.mul(codes, codes, out_dtype=t) for t in (np.int32, np.float32)],
            (lax.mul(x, codes, out_dtype=np.float32), lax.mul(x, W[0], out_dtype=np.int16)),
        )

    assert_honoured(f)


def test_a_reshape_that_transposes():
    assert_honoured(lambda x: lax.reshape(x.reshape(2, 2), [4], (1, 0)))


def test_the_gradient_of_a_widening_product():
    ours, plain = recurrence(
        lambda h: jnp.tanh(lax.mul(h, np.int8([1, 2, -1, 3]), out_dtype=np.float32) / 9)
    )
    assert_same(under("kernel", with_gradients(ours), X), jax.jit(with_gradients(plain))(X))


def test_a_product_of_two_types_is_summed_in_that_of_its_result():
    assert_honoured(lambda x: lax.dot_general(x.astype(np.int32), x, INNER))


def test_what_float32_satisfies():
    def f(x):
        precisions = "highest", "F32_F32_F32", "BF16_BF16_F32_X6", lax.DotAlgorithmPreset.DEFAULT
        half = x.astype(jnp.bfloat16)
        return (
            [jnp.dot(x, other, precision=p) for other in (x, W) for p in precisions],
            lax.dot_general(half, half, INNER, "BF16_BF16_F32", np.float32),
            lax.tanh(x, accuracy=lax.AccuracyMode.HIGHEST),
        )

    assert_honoured(f)


@pytest.mark.parametrize("preset", helpers.thorough("F32_F32_F32", "F16_F16_F16"))
def test_the_gradient_of_weights_under_a_preset(preset):
    def run(which, w):
        return recurrence(lambda h: jnp.tanh(jnp.dot(h / 9, w, precision=preset)))[which](X)

    ours, plain = (with_gradients(functools.partial(run, which)) for which in (0, 1))
    if preset == "F32_F32_F32":
        assert_same(under("kernel", ours, W), jax.jit(plain)(W))
    else:
        assert_same(under("auto", ours, W)[1], jax.jit(plain)(W)[1])


# Each maps float32[4] to the same.
REFUSED = {
    "dot_general with precision=BF16_BF16_F32": lambda x: (
        x / jnp.dot(x, x, precision="BF16_BF16_F32")
    ),
    "dot_general with precision=F16_F16_F16": lambda x: jnp.dot(x, W, precision="F16_F16_F16"),
    "dot_general with preferred_element_type=int32": lambda x: (
        x / lax.dot_general(x, x, INNER, preferred_element_type=np.int32).astype(np.float32)
    ),
    r"tanh with accuracy=Tolerance\(\.\.\.\)": functools.partial(
        lax.tanh, accuracy=lax.Tolerance(atol=1e-9)
    ),
    "neg with made_up=1": lambda x: lax.neg_p.bind(x, made_up=1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_parameter(cause):
    assert_refused(REFUSED[cause], cause)


@pytest.mark.parametrize(
    "cause", helpers.sweep(REFUSED, "dot_general with precision=BF16_BF16_F32")
)
def test_auto_takes_the_scan(cause):
    ours, plain = recurrence(REFUSED[cause])
    assert "nnjax_row_scan" not in jax.jit(ours).lower(X).as_text()
    assert_same(jax.jit(ours)(X), jax.jit(plain)(X))


def test_xla_computes_ahead_of_the_kernel_what_does_not_need_the_state():
    def product(x):
        return jnp.dot(x, x[::-1], precision="BF16_BF16_F32")

    def f(x):
        return nnjax.scan(lambda x, h: (h + product(x),) * 2, x, np.float32(0), batch_ndim=0)[0]

    assert_same(under("kernel", f, X), jax.jit(lambda x: jax.vmap(product)(x).cumsum())(X))


@pytest.mark.parametrize("name", helpers.sweep(IN_BOTH, "tanh", "cumsum", "jit"))
def test_a_parameter_of_a_newer_jax_is_refused(name):
    assert_refused(with_a_new_parameter(name, IN_BOTH[name]), f"{name} with made_up=1")


def test_a_new_parameter_is_refused_even_if_it_is_none():
    f = with_a_new_parameter("dot_general", lambda x: x @ W, None)
    assert_refused(f, "dot_general with made_up=None")
