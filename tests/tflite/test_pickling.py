"""A model as a pickle, which is how it reaches a worker process."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from chex import assert_trees_all_equal as assert_equal
from helpers import layer, normal
from quantizing import saved_bytes

import nnjax

pytestmark = pytest.mark.usefixtures("in_a_folder", "standard_promotion")

X, H = normal(0, 2, 3), np.zeros((2, 4), np.float32)


def stream(**options):
    gru = layer("gru")

    def step(x, h):
        y, h = nnjax.gru_cell(gru, x, h)
        return {"y": 2 * y, "h_out": h}

    nnjax.tflite.export("model.tflite", step, X, H, target="micro")
    return nnjax.tflite.load("model.tflite", state={"h": "h_out"}, **options)


def assert_same(a, b):
    assert (a.inputs, a.outputs) == (b.inputs, b.outputs)
    assert_equal(a.params, b.params)
    _, state = a(a.params, X)
    assert_equal(a(a.params, X, state=state), b(b.params, X, state=state))
    assert saved_bytes(a) == saved_bytes(b)


def test_a_pickle_keeps_the_state_and_new_weights_and_needs_no_file(tmp_path):
    model = stream()
    name = next(iter(model.params))
    model.params[name] = model.params[name] + 1
    stored = pickle.dumps(model)
    (tmp_path / "model.tflite").unlink()
    assert b"nnjax.tflite._" not in stored
    assert_same(pickle.loads(stored), model)
    copies = []
    jax.jit(lambda: copies.append(copy.deepcopy(model)))()  # no tracer may stay in the copy
    assert_same(*copies, model)


@pytest.mark.thorough
def test_a_pickle_keeps_the_options_of_an_integer_model():
    frames = [(normal(seed, *X.shape),) for seed in range(20)]
    small = nnjax.tflite.quantize(stream(), [frames], target="micro")
    assert saved_bytes(pickle.loads(pickle.dumps(small))) == saved_bytes(small)
    small.save("small.tflite", small.params)
    model = nnjax.tflite.load("small.tflite", target="micro", trainable=True, learn_scales=True)
    assert_same(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.thorough
def test_a_model_runs_in_a_worker_process():
    model = stream()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_equal(pool.submit(model, model.params, X).result(), model(model.params, X))
