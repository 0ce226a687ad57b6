"""The parameter classes work with other libraries, and with Python's own tools."""

import dataclasses
import itertools
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, layer, normal

import nnjax
import nnjax.flax

X = normal(0, 16, 6, 3)
TARGET = np.roll(np.tanh(X) / 2, 1, axis=1)[:, 1:]  # the input of the step before
START = nnjax.init_lstm(jax.random.key(0), 3, 16, projection=3)
OPTIMIZER = optax.adam(0.03)


def loss(params):
    return ((nnjax.lstm(params, X)[0][:, 1:] - TARGET) ** 2).mean()


def train_with_optax():
    @jax.jit
    def update(params, state):
        updates, state = OPTIMIZER.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params, state = START, OPTIMIZER.init(START)
    for _ in range(100):
        params, state = update(params, state)
    return params


def train_with_nnx():
    class Model(nnx.Module):
        def __init__(self):
            self.lstm = nnjax.flax.nnx_param(START)

    @nnx.jit
    def update(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss(model.lstm[...]))(model))

    model = Model()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    for _ in range(100):
        update(model, optimizer)
    return model.lstm[...]


def train_with_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            return nnjax.flax.linen_param(self, "lstm", lambda key: START)

    @jax.jit
    def update(state):
        grads = jax.grad(lambda params: loss(state.apply_fn(params)))(state.params)
        return state.apply_gradients(grads=grads)

    model = Model()
    params = model.init(jax.random.key(0))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMIZER)
    for _ in range(100):
        state = update(state)
    return model.apply(state.params)


def train_with_equinox():
    class Model(eqx.Module):
        lstm: nnjax.LSTMParams

    @eqx.filter_jit
    def update(model, state):
        updates, state = OPTIMIZER.update(eqx.filter_grad(lambda m: loss(m.lstm))(model), state)
        return eqx.apply_updates(model, updates), state

    model = Model(START)
    state = OPTIMIZER.init(model)
    for _ in range(100):
        model, state = update(model, state)
    return model.lstm


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "train",
    [
        train_with_optax,
        train_with_linen,
        pytest.param(train_with_nnx, marks=needs_nnx),
        train_with_equinox,
    ],
)
def test_training_learns_to_delay_the_input(train):
    assert loss(train()) < 0.05 * loss(START)


def through_orbax(path, tree, target):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, target)


def through_equinox(path, tree, target):
    eqx.tree_serialise_leaves(path, tree)
    return eqx.tree_deserialise_leaves(path, target)


@pytest.mark.parametrize("through", [through_orbax, through_equinox])
def test_checkpoints_restore_layers(through, tmp_path):
    weights = nnjax.QuantizedWeights(np.arange(12, dtype=np.int8).reshape(4, 3), normal(0, 1))
    hybrid = dataclasses.replace(layer("rnn"), input_weights=weights)
    layers = [(layer("lstm_everything"), layer("gru_reset_before")), hybrid]
    restored = through(tmp_path / "checkpoint", layers, jax.tree.map(np.zeros_like, layers))
    assert jax.tree.structure(restored) == jax.tree.structure(layers)
    assert_close(restored, layers, atol=0, rtol=0)


@pytest.mark.parametrize("through", [through_orbax, through_equinox])
def test_a_restored_state_continues_its_sequence(through, tmp_path):
    layers, x = [layer("lstm")], normal(0, 2, 5, 3)
    _, state = nnjax.stack(layers, x)
    restored = through(tmp_path / "checkpoint", state, nnjax.zero_state(layers, 2))
    assert_close(nnjax.stack(layers, x, restored), nnjax.stack(layers, x, state), atol=0, rtol=0)


@needs_nnx
def test_orbax_restores_an_nnx_model(tmp_path):
    saved, model = (nnjax.flax.nnx_param([layer("gru", seed=seed)]) for seed in (1, 2))
    nnx.update(model, through_orbax(tmp_path / "checkpoint", nnx.state(saved), nnx.state(model)))
    assert_close(model[...], [layer("gru", seed=1)], atol=0, rtol=0)


def test_the_treedefs_of_all_classes_differ():
    classes = [getattr(nnjax, name) for name in nnjax.__all__]
    treedefs = [
        jax.tree.structure(cls(**{field.name: 0 for field in dataclasses.fields(cls)}))
        for cls in classes
        if dataclasses.is_dataclass(cls)
    ]
    assert len(treedefs) >= 7
    assert all(a != b for a, b in itertools.combinations(treedefs, 2))


def test_leaves_have_their_fields_names():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(layer("gru"))]
    assert paths == [".input_weights", ".recurrent_weights", ".bias", ".recurrent_bias"]


def test_pickles_name_no_private_module():
    params = layer("lstm_everything")
    tree = params, jax.device_get(nnjax.zero_state(params))
    stored = pickle.dumps(tree)
    assert b"nnjax._" not in stored
    assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(tree)
    assert_close(pickle.loads(stored), tree, atol=0, rtol=0)


def test_importing_loads_no_extra_and_changes_no_setting():
    script = """
import os, sys, jax
before = set(sys.modules), dict(os.environ), dict(jax.config.values)
import nnjax
added = {name.partition(".")[0] for name in set(sys.modules) - before[0]}
assert added <= {"nnjax", "jax", "numpy", *sys.stdlib_module_names}, added
assert (dict(os.environ), jax.config.values) == before[1:]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
