"""The operators under vmap, sharding and export."""

import functools
import re

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, layer, normal, run
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nnjax

LENGTHS = np.array([5, 3, 0, 1], np.int32)


def value_and_gradient(params, x, lengths=None, **options):
    def loss(params):
        y, state = run(params, x, lengths=lengths, **options)
        return jnp.sin(y).sum(), (y, state)

    gradient, result = jax.grad(loss, has_aux=True)(params)
    return result, gradient


@pytest.mark.parametrize("mapped", [0, *helpers.thorough(1, 2)], ids=["params", "x", "lengths"])
@pytest.mark.parametrize("name", ["rnn", *helpers.thorough("lstm_everything")])
def test_vmap_equals_a_loop(name, mapped):
    rows = [(layer(name, seed=i), normal(i, 2, 5, 3), LENGTHS[i : i + 2]) for i in range(3)]
    calls = [(*rows[0][:mapped], row[mapped], *rows[0][mapped + 1 :]) for row in rows]

    def stacked(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    arguments = list(rows[0])
    arguments[mapped] = stacked([row[mapped] for row in rows])
    axes = tuple(0 if i == mapped else None for i in range(3))
    actual = jax.jit(jax.vmap(value_and_gradient, axes))(*arguments)
    assert_close(actual, stacked([jax.jit(value_and_gradient)(*call) for call in calls]))


@pytest.mark.parametrize("name", helpers.sweep(helpers.CELLS, "lstm", "svdf"))
def test_a_batch_equals_vmap_over_rows(name):
    params, x = layer(name), normal(0, 4, 5, 3)
    rows = jax.vmap(lambda x, length: run(params, x, lengths=length, reverse=True))(x, LENGTHS)
    assert_close(run(params, x, lengths=LENGTHS, reverse=True), rows)


def two_devices(axis_type):
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("checkpoint", [None, *helpers.thorough(2)])
@pytest.mark.parametrize(
    "name", ["rnn", *helpers.thorough("lstm_everything"), *helpers.exhaustive("gru", "svdf")]
)
@pytest.mark.parametrize("kind", ["shard_map", "explicit", *helpers.thorough("auto")])
def test_the_default_state_under_sharding(kind, name, checkpoint):
    params, x = layer(name), normal(0, 4, 5, 3)
    f = functools.partial(value_and_gradient, checkpoint=checkpoint)
    expected = jax.jit(f)(params, x, LENGTHS)
    mesh = two_devices(AxisType.Auto if kind == "auto" else AxisType.Explicit)
    if kind == "shard_map":
        specs = {"in_specs": (P(), P("batch"), P("batch")), "out_specs": (P("batch"), P())}
        f = jax.shard_map(f, mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, NamedSharding(mesh, P()))
        actual = jax.jit(f)(params, *jax.device_put((x, LENGTHS), NamedSharding(mesh, P("batch"))))
    assert_close(actual, expected)
    for leaf in jax.tree.leaves(actual[0]):
        assert leaf.sharding.shard_shape(leaf.shape)[0] == 2


@pytest.mark.parametrize("sharded", helpers.thorough("params", "reset", "x"))
def test_one_explicitly_sharded_argument(sharded):
    def f(params, x, reset):
        _, start = nnjax.stack([params], x[:, :0])
        y, _ = nnjax.stack([params], x, reset=reset)
        _, ys = jax.lax.scan(
            lambda state, x: nnjax.step([params], x, state)[::-1], start, x.swapaxes(0, 1)
        )
        return nnjax.top_k(y, 2), ys

    x = normal(0, 4, 5, 3)
    arguments = {"params": layer("lstm_cifg"), "x": x, "reset": x[..., 0] > 0.5}
    expected, mesh = jax.jit(f)(**arguments), two_devices(AxisType.Explicit)
    with jax.set_mesh(mesh):
        arguments[sharded] = jax.device_put(arguments[sharded], NamedSharding(mesh, P("batch")))
        assert_close(jax.jit(f)(**arguments), expected)


@pytest.mark.optimized
@pytest.mark.on_cpu
@pytest.mark.parametrize("batch", [8, *helpers.thorough(1)])
def test_no_compiled_loop_transposes_or_copies_the_weights(batch):
    params, x = layer("lstm", 12, 20), normal(0, batch, 7, 12)
    with nnjax.implementation("scan"):
        text = jax.jit(value_and_gradient).lower(params, x).compile().as_text()
    bodies = [
        re.search(rf"^{re.escape(name)} .*?^}}", text, re.MULTILINE | re.DOTALL)[0]
        for name in re.findall(r"body=(%[\w.-]+)", text)
    ]
    assert len(bodies) >= 2
    weights = r"f32\[(80,(12|20|32)|(12|20|32),80)\]\S* (copy|transpose|fusion)\("
    assert not re.search(weights, "".join(bodies))


def test_shard_map_over_parameters():
    members, x = [layer("lstm", seed=i) for i in range(2)], normal(0, 3, 5, 3)
    mesh = two_devices(AxisType.Auto)

    @jax.shard_map(mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    def ensemble(params):
        return nnjax.lstm(params, x)[0]

    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *members)
    assert_close(ensemble(joined), np.concatenate([nnjax.lstm(p, x)[0] for p in members]))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", helpers.sweep(helpers.CELLS, "lstm_everything"))
def test_forward_and_gradient_lower_for_accelerators(name, platform):
    def f(params, x):
        (y, _), gradient = value_and_gradient(params, x, LENGTHS, checkpoint=2)
        return nnjax.top_k(y, 2), gradient

    traced = jax.jit(f).trace(layer(name), normal(0, 4, 5, 3))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text
    assert "custom_call @nnjax" not in text


def test_an_exported_function_survives_serialization():
    params, x = layer("lstm_everything"), normal(0, 2, 5, 3)
    stored = jax.export.export(jax.jit(nnjax.lstm))(params, x).serialize()
    y, state = jax.export.deserialize(stored).call(params, x)
    assert isinstance(state, nnjax.LSTMState)
    assert_close((y, state), nnjax.lstm(params, x))
