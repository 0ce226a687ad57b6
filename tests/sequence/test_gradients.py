"""The driver's derivative rule."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, layer, normal, random_state, run
from jax.test_util import check_grads

import nnjax

LENGTHS = np.array([5, 3, 0], np.int32)
RESET = np.array([[0, 0, 1, 0, 0], [1, 0, 0, 0, 1], [0, 0, 0, 0, 0]], bool)


@pytest.mark.thorough
def test_a_hessian_vector_product():
    def loss(params):
        options = {"lengths": LENGTHS, "reset": RESET}
        return jnp.sin(nnjax.rnn(params, x, **options)[0]).sum()

    with jax.enable_x64():
        params, x = jax.tree.map(np.float64, (layer("rnn"), normal(0, 3, 5, 3)))
        check_grads(jax.jit(jax.grad(loss)), (params,), order=1, modes=("fwd",), eps=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    ["lstm", "svdf", *helpers.exhaustive("rnn", "gru", "gru_reset_before", "lstm_everything")],
)
def test_second_order_in_both_modes(name):
    params = layer(name, **({} if name == "svdf" else {"aux_size": 2}))
    x = normal(0, 3, 5, 3)
    arguments = params, x, random_state(params, 3), helpers.aux_for(params, x)

    @jax.jit
    def f(params, x, state, aux):
        options = {"lengths": LENGTHS, "reset": RESET, "checkpoint": 2}
        return run(params, x, state, reverse=name.startswith("gru"), **options, **aux)

    with jax.enable_x64():
        wide = jax.tree.map(lambda a: jnp.asarray(a, jnp.float64), arguments)
        check_grads(f, wide, order=2, modes=("fwd", "rev"), eps=1e-6)


@pytest.mark.parametrize("batch", [(3,), *helpers.thorough(())])
@pytest.mark.parametrize(
    "name", ["lstm_everything", "svdf", *helpers.thorough("gru", "gru_reset_before", "lstm_cifg")]
)
def test_gradients_equal_autodiff_of_single_steps(name, batch):
    params = layer(name)
    arguments = params, normal(0, 5, *batch, 3), random_state(params, batch)

    def plain(params, x, state):
        def body(state, x):
            return helpers.ONE_STEP[type(params)](params, x, state)[::-1]

        return jax.lax.scan(body, state, x)[::-1]

    def gradient(op):
        def loss(*arguments):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(op(*arguments)))

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*arguments)

    assert_close(gradient(lambda *a: run(*a, time_major=True)), gradient(plain))


@pytest.mark.parametrize("argument", [1, *helpers.thorough(0, 2)])
@pytest.mark.parametrize("name", ["rnn", *helpers.thorough("lstm_everything")])
def test_each_argument_can_be_differentiated_alone(name, argument):
    params = layer(name)
    arguments = params, normal(0, 2, 5, 3), random_state(params, 2)

    def loss(*arguments):
        return run(*arguments)[0].sum()

    expected = jax.grad(loss, (0, 1, 2))(*arguments)[argument]
    assert_close(jax.grad(loss, argument)(*arguments), expected)


def training_jaxpr(time, **options):
    params = layer("lstm", 5, 7)
    gradient = jax.grad(lambda p, x: nnjax.lstm(p, x, **options)[0].sum())
    return jax.make_jaxpr(gradient)(params, jax.ShapeDtypeStruct((2, time, 5), jnp.float32))


@pytest.mark.parametrize("checkpoint", [None, 4])
def test_the_jaxpr_does_not_grow_with_time(checkpoint):
    short, long = (training_jaxpr(time, checkpoint=checkpoint) for time in (9, 1001))
    assert len(list(helpers.equations(short))) == len(list(helpers.equations(long)))


def test_no_weight_gradient_is_formed_inside_a_loop():
    loops = [e for e in helpers.equations(training_jaxpr(9)) if e.primitive.name == "row_scan"]
    assert [loop.params["loop"].reverse for loop in loops] == [False, True]
    for loop in loops:
        inside = helpers.equations(loop.params["body"])
        assert {e.outvars[0].aval.ndim for e in inside if e.primitive.name == "dot_general"} == {1}
