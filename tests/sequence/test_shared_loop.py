"""Two directions with the same jaxpr share one loop, off the CPU or under "scan"."""

import functools

import helpers
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from helpers import layer, normal

import nnjax

X = normal(0, 2, 5, 3)
PADDED = {"lengths": np.array([5, 3]), "reset": normal(1, 2, 5) > 0.5}


def loops_on_cuda(f, *arguments):
    """Counts the loops after inlining, since two equal loops could otherwise share a function."""
    module = jax.export.export(jax.jit(f), platforms=["cuda"])(*arguments).mlir_module()
    bodies = {part.split("(")[0].split("@")[-1]: part for part in module.split("func.func")[1:]}

    def count(name):
        called = sum(bodies[name].count(f"call @{other}(") * count(other) for other in calls(name))
        return bodies[name].count("stablehlo.while") + called

    def calls(name):
        return [other for other in bodies if f"call @{other}(" in bodies[name]]

    return count("main")


def own(activation):
    return lambda w, x, h: (activation(w @ jnp.concatenate([x, h])),) * 2


def own_pair(first, second, weights, x):
    cells = (functools.partial(own(f), w) for f, w in zip((first, second), weights, strict=True))
    return nnjax.bidirectional(*cells, x, (jnp.zeros((2, 4)),) * 2)


@pytest.mark.parametrize("name", helpers.sweep(helpers.CELLS, "lstm", "rnn"))
def test_one_loop_forward_and_one_more_for_the_gradient(name):
    def f(pair):
        return nnjax.bidirectional(*pair, X, **PADDED)[0].sum()

    pair = layer(name), layer(name, seed=1)
    assert loops_on_cuda(f, pair) == 1
    assert loops_on_cuda(jax.grad(f), pair) == 2


def test_one_loop_for_each_layer_of_a_stack():
    layers = [(layer("gru", activation="relu"),) * 2, (layer("lstm", 8, cell_clip=1.0),) * 2]
    f = functools.partial(nnjax.stack, recurrent_dropout=0.5, key=jax.random.key(0))
    assert loops_on_cuda(f, nnjax.quantize(layers), X) == 2


@pytest.mark.parametrize(
    "activation",
    [jnp.tanh, jax.jit(jax.nn.relu), lambda z: jax.lax.cond(z[0] > 0, jnp.sin, jnp.cos, z)],
)
def test_a_users_cells_share_a_loop(activation):
    f = functools.partial(own_pair, activation, activation)
    assert loops_on_cuda(f, normal(0, 2, 4, 7), X) == 1


@pytest.mark.parametrize(
    "other", [layer("gru", units=5), layer("gru", activation="relu"), layer("gru_reset_before")]
)
def test_unequal_cells_keep_a_loop_each(other):
    assert loops_on_cuda(nnjax.bidirectional, layer("gru"), other, X) == 2


def test_cells_that_differ_only_in_their_derivatives_keep_their_own():
    def with_slope(slope):
        f = jax.custom_jvp(jnp.tanh)
        f.defjvps(lambda tangent, *_: slope * tangent)
        return f

    def loss(weights):
        return own_pair(with_slope(1.0), with_slope(0.0), weights, X)[0].sum()

    first, second = kernels.under("scan", jax.grad(loss), normal(0, 2, 4, 7))
    assert first.all()
    assert not second.any()


@pytest.mark.parametrize(
    "noise",
    [
        lambda seed: jax.random.uniform(jax.random.key(seed, impl="rbg"), (3,)),
        lambda seed: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), "float32"), 1.0 * seed),
    ],
    ids=["rbg", "callback"],
)
@pytest.mark.parametrize("implementation", ["auto", "scan"])
@pytest.mark.usefixtures("standard_promotion")
def test_what_vmap_would_change_keeps_a_loop_each(noise, implementation):
    def f(seeds):
        cells = (lambda x, h, seed=seed: (x * noise(seed), h) for seed in seeds)
        return nnjax.bidirectional(*cells, X, ((), ()), merge_outputs=False)[0]

    seeds = jnp.arange(1, 3)
    helpers.assert_close(kernels.under(implementation, f, seeds), [X * noise(s) for s in seeds])


@kernels.on_cpu
@pytest.mark.parametrize("reverse", helpers.sweep([False, True], True))
def test_the_shared_loop_computes_what_two_kernels_do(reverse):
    def f(pair, x, state):
        return nnjax.stack([pair], x, [state], reverse=reverse, **PADDED)

    pair = layer("lstm"), layer("lstm", seed=1)
    state = tuple(helpers.random_state(p, 2, seed) for seed, p in enumerate(pair))
    kernels.assert_agree(kernels.with_gradients(f), pair, X, state)
