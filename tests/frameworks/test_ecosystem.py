"""The parameters as other libraries, and Python itself, meet them."""

import dataclasses
import itertools
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax_nnx import needs_nnx, nnx
from helpers import assert_close, layer, normal

import nnjax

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
            self.lstm = nnx.data(jax.tree.map(nnx.Param, START))

    @nnx.jit
    def update(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss(nnx.as_pure(model.lstm)))(model))

    model = Model()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    for _ in range(100):
        update(model, optimizer)
    return nnx.as_pure(model.lstm)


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
    "train", [train_with_optax, pytest.param(train_with_nnx, marks=needs_nnx), train_with_equinox]
)
def test_training_learns_to_delay_the_input(train):
    assert loss(train()) < 0.05 * loss(START)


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
