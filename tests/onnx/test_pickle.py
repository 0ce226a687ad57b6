"""Pickling and copying a loaded model."""

import concurrent.futures
import copy
import io
import multiprocessing
import pickle
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from helpers import assert_close, normal
from onnx_models import gru_step, loaded, one_node, parsed

import nnjax

pytestmark = pytest.mark.usefixtures("in_a_folder")

W, B, X = normal(1, 3, 4), normal(2, 4), normal(0, 2, 3)
STEP = """g (float[B, 3] x, float[B, 4] h, float[4] gain) => (float[B, 4] y, float[B, 4] next) {
    a = Gemm(x, w, b)  scaled = Mul(a, gain)  next = Add(scaled, h)  y = Neg(next)
}"""
OPTIONS = {"state": {"h": "next"}, "constants": {"gain": 2}}


def stream():
    return loaded(parsed(STEP, w=W, b=B), **OPTIONS)


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def assert_streams(model, w=W):
    _, state = model(model.params, X)
    (y,), _ = model(model.params, X, state=round_trip(state))
    assert_close(y, -4 * (X @ w + B))


def test_a_pickle_keeps_the_options_and_needs_no_file():
    message = parsed(STEP, w=W, b=B)
    onnx.save(message, "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0)
    model = nnjax.onnx.load("a.onnx", **OPTIONS)
    Path("a.onnx").unlink()
    Path("a.data").unlink()
    assert_streams(model)
    restored = round_trip(model)
    assert (restored.inputs, restored.outputs) == (model.inputs, model.outputs)
    assert_streams(restored)
    assert restored._are_as_loaded(restored.params)


@pytest.mark.parametrize("duplicate", [round_trip, copy.deepcopy])
def test_changed_params_are_kept_and_not_shared(duplicate):
    model = stream()
    model.params["w"] = 3 * W
    restored = duplicate(model)
    model.params["w"] *= 0
    assert list(restored.params) == list(model.params)
    assert all(isinstance(a, jax.Array) for a in restored.params.values())
    assert_streams(restored, 3 * W)


def test_changed_params_are_not_rounded_to_the_files_type():
    model = loaded(one_node("MatMul", [np.float16(X), np.float16(W)])[0])
    model.params = {"in1": W}
    np.testing.assert_array_equal(round_trip(model).params["in1"], W, strict=True)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_refers_only_to_the_public_class_and_numpy(protocol):
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    model = stream()
    model.params["w"] *= 3
    Recording(io.BytesIO(pickle.dumps(model, protocol))).load()
    assert {name for name in names if not name.startswith("numpy.")} == {"nnjax.onnx.Model"}


def from_stored(message):
    """Does what `pickle` does with a stored model. Later releases must accept these keys."""
    model = nnjax.onnx.Model.__new__(nnjax.onnx.Model)
    model.__setstate__(
        {
            "onnx": message.SerializeToString(),
            "state": {"h": "next"},
            "constants": {"gain": np.full(4, 2, np.float32)},
            "params": {"w": 3 * W, "b": B},
        }
    )
    return model


def test_the_stored_form_opens():
    assert_streams(from_stored(parsed(STEP, w=W, b=B)), 3 * W)


def test_a_pickle_that_needs_a_newer_onnx_package_says_so():
    with pytest.raises(ValueError, match=r"(?s)Cannot load the pickled model.*upgrade onnx"):
        from_stored(parsed(STEP, opset=999, w=W, b=B))


def test_cells_pickle():
    model = loaded(gru_step())
    stored = pickle.dumps(cells := model.cells())
    assert b"nnjax._" not in stored
    for restored in pickle.loads(stored), round_trip(model).cells():
        assert jax.tree.structure(restored) == jax.tree.structure(cells)
        assert_close(restored, cells, atol=0, rtol=0)


@pytest.mark.thorough
def test_a_model_goes_to_a_spawned_process_and_back():
    model = stream()
    model.params["w"] *= 3
    _, state = model(model.params, X)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        results = pool.submit(model, model.params, X, state=state).result()
        returned = pool.submit(copy.copy, model).result()
    assert_close(results, model(model.params, X, state=state))
    assert_streams(returned, 3 * W)
