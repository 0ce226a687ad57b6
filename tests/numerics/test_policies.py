"""Dtype policies, and what a bare operator does with its arguments' dtypes."""

import dataclasses
import inspect

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, layer, normal, run
from jax import lax

import nnjax


def cast(tree, dtype):
    return jax.tree.map(lambda a: np.asarray(a).astype(dtype), tree)


def products(f, *arguments):
    found = helpers.equations(jax.make_jaxpr(f)(*arguments))
    found = [equation for equation in found if equation.primitive.name == "dot_general"]
    assert found
    return found


@pytest.mark.parametrize("batch", [(2,), *helpers.thorough(())])
@pytest.mark.parametrize("name", ["gru_reset_before", *helpers.thorough("lstm_everything", "svdf")])
@pytest.mark.parametrize(
    ("policy", "storage", "operands"),
    [
        ("float32", jnp.float32, jnp.float32),
        ("relaxed", jnp.float32, jnp.float16),
        ("float16", jnp.float16, jnp.float16),
        ("bfloat16", jnp.bfloat16, jnp.bfloat16),
    ],
)
@pytest.mark.optimized
def test_a_policy_rounds_what_it_says_and_no_more(policy, storage, operands, name, batch):
    params, x = layer(name), normal(0, *batch, 4, 3)
    y, state = nnjax.with_policy(run, policy)(params, x)

    def dot(w, v):
        return reference.exact_product(*cast(cast((w, v), operands), np.float64))

    zeros = jax.tree.leaves(nnjax.zero_state(params, batch))
    expected_y, expected_state = reference.run(*cast((params, x), storage), zeros, dot=dot)
    assert y.dtype == storage
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(state))
    assert_close(state, expected_state)
    assert_close(y, expected_y, rtol=max(1e-5, float(jnp.finfo(storage).eps)))


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize(
    "name", helpers.sweep(helpers.CELLS, "gru_reset_before", "lstm_everything", "svdf")
)
def test_float32_asks_for_the_highest_precision_in_every_product(name, checkpoint):
    def loss(params, x):
        return nnjax.with_policy(run, "float32")(params, x, checkpoint=checkpoint)[0].sum()

    for product in products(jax.value_and_grad(loss, (0, 1)), layer(name), normal(0, 2, 5, 3)):
        assert product.params["precision"] == (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def test_a_bare_operator_follows_the_default_precision():
    def loss(params, x):
        with jax.default_matmul_precision("high"):
            return nnjax.lstm(params, x)[0].sum()

    for product in products(jax.grad(loss), layer("lstm"), normal(0, 2, 5, 3)):
        assert product.params["precision"] == (lax.Precision.HIGH, lax.Precision.HIGH)


@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("op", "name"),
    [(nnjax.rnn, "rnn"), (nnjax.lstm, "lstm_everything"), (nnjax.lstm_cell, "lstm_everything")],
)
def test_relaxed_keeps_small_gradients(op, name):
    arguments, tiny = (layer(name), normal(0, 2, 5, 3)), 2.0**-40

    def gradient(policy, scale):
        f = nnjax.with_policy(op, policy)
        return jax.grad(lambda *a: scale * f(*a)[0].sum(), (0, 1))(*arguments)

    rescaled = jax.tree.map(lambda g: g / tiny, gradient("relaxed", tiny))
    assert_close(rescaled, gradient("relaxed", 1.0))
    assert_close(rescaled, gradient("float32", 1.0), atol=5 * 2**-10, rtol=5 * 2**-10)


@pytest.mark.parametrize("policy", ["bfloat16", *helpers.thorough("float16")])
def test_half_precision_gradients_have_the_parameters_dtype(policy):
    params, x = layer("gru"), normal(0, 2, 5, 3)

    def gradient(policy):
        return jax.grad(lambda p: nnjax.with_policy(nnjax.gru, policy)(p, x)[1].sum())(params)

    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(gradient(policy)))
    bound = 5 * float(jnp.finfo(policy).eps)
    assert_close(gradient(policy), gradient("float32"), atol=bound, rtol=bound)


@pytest.mark.parametrize(
    ("weights", "inputs"), [("float16", "float32"), ("float32", "bfloat16"), ("float16", "float16")]
)
def test_bare_products_run_in_the_weights_dtype(weights, inputs):
    params, x = cast(layer("lstm"), jnp.dtype(weights)), cast(normal(0, 2, 5, 3), jnp.dtype(inputs))
    y, state = nnjax.lstm(params, x)
    assert (y.dtype, state.h.dtype, state.c.dtype) == (jnp.dtype(inputs), "float32", "float32")
    for product in products(nnjax.lstm, params, x):
        assert [operand.aval.dtype for operand in product.invars] == [weights, weights]
        assert product.outvars[0].aval.dtype == "float32"


@pytest.mark.optimized
def test_each_matrix_keeps_its_own_dtype():
    params, x = layer("rnn"), normal(0, 2, 5, 3)
    params = dataclasses.replace(params, input_weights=cast(params.input_weights, np.float16))

    def dot(w, v):
        return reference.exact_product(w, v.astype(w.dtype))

    assert_close(nnjax.rnn(params, x), reference.run(params, x, [np.zeros((2, 4))], dot=dot))


@pytest.mark.optimized
def test_float64():
    params, x = cast((layer("lstm_everything"), normal(0, 2, 5, 3)), np.float64)
    with jax.enable_x64():
        actual = nnjax.lstm(params, x)
        expected = reference.run(params, x, nnjax.zero_state(params, 2))
    assert_close(actual, expected, atol=1e-13, rtol=0)


def test_a_policy_reaches_into_a_function_that_was_jitted_and_called_before():
    params, x, op = layer("rnn"), normal(0, 5, 3), jax.jit(nnjax.rnn)
    assert op(params, x)[0].dtype == "float32"
    assert nnjax.with_policy(op, "float16")(params, x)[0].dtype == "float16"
    assert op(params, x)[0].dtype == "float32"


def test_the_innermost_policy_wins_and_the_signature_stays():
    op = nnjax.with_policy(nnjax.with_policy(nnjax.rnn, "float16"), "bfloat16")
    assert op(layer("rnn"), normal(0, 5, 3))[0].dtype == "float16"
    assert inspect.signature(op) == inspect.signature(nnjax.rnn)


@pytest.mark.thorough
def test_checkpoints_sum_half_precision_gradients_in_float32():
    params, x = layer("rnn"), normal(0, 2048, 3)

    def gradient(checkpoint):
        op = nnjax.with_policy(nnjax.rnn, "bfloat16")
        return jax.grad(lambda p: (op(p, x, checkpoint=checkpoint)[0] ** 2).sum())(params)

    expected = gradient(None).recurrent_weights
    bound = float(jnp.finfo(jnp.bfloat16).eps) * float(abs(expected).max())
    assert_close(gradient(1).recurrent_weights, expected, atol=bound)


def test_relaxed_keeps_small_second_derivatives():
    params, x, tiny = layer("rnn"), normal(0, 2, 5, 3), 2.0**-40
    gradient = jax.grad(lambda p: (nnjax.with_policy(nnjax.rnn, "relaxed")(p, x)[0] ** 2).sum())
    second = jax.jit(jax.grad(lambda p, scale: scale * (gradient(p).input_weights ** 2).sum()))
    assert_close(jax.tree.map(lambda g: g / tiny, second(params, tiny)), second(params, 1.0))
