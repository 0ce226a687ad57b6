"""Real models, against LiteRT."""

import os
import zipfile
from pathlib import Path

import helpers
import jax
import numpy as np
import pytest
from helpers import assert_close
from tflite_models import chained, litert, schema

import nnjax

REFUSED = {
    "keyword_svdf_state16": "SVDF in integers",
    "keyword_svdf_state8": "SVDF in integers",
    "nnse_lstm_16x8": r"FULLY_CONNECTED with 16-bit activations \(16x8\)",
}
# No input moves these in LiteRT. Random models of their kinds are in test_recurrent.py.
CONSTANT = "litert_seq_lstm_int8", "keras2_embed_int8"
FOLDER = Path(os.environ.get("NNJAX_TEST_DATA", "unset")) / "tflite-models"
FILES = {path.stem: path for path in sorted(FOLDER.rglob("*.tflite"))}

pytestmark = [pytest.mark.usefixtures("shared_data"), pytest.mark.thorough, pytest.mark.optimized]


def moving_inputs(model, path, seed):
    """Smooth structure and noise, since a trained classifier gives all plain noise one answer."""
    rng, inputs = np.random.default_rng(seed), []
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0]
    for index, info in zip(graph.inputs, model.inputs.values(), strict=True):
        shape = tuple(graph.tensors[index].shape)
        x = rng.normal(size=shape) * 0.3 + rng.normal(size=(1,) * (len(shape) - 1) + shape[-1:])
        if "embed" in path.name or "masked" in path.name:
            x = rng.integers(0, 20, shape) * (rng.random(shape) < 0.8)
        elif info.scale is not None:
            x = (60 * x).clip(-128, 127)
        elif "captcha" in path.name:
            x = np.kron(rng.random((1, 20, 10, 1)) < 0.7, np.ones((1, 10, 5, 1)))
        elif "mycroft" in path.name:
            x = x / 3
        inputs.append(x.astype(info.dtype))
    return inputs


def test_the_folder_is_whole():
    assert len(FILES) == 42


@pytest.mark.parametrize("name", [name for name in FILES if name not in REFUSED])
@pytest.mark.filterwarnings("ignore:.*cell scale below")
@pytest.mark.parametrize("implementation", ["kernel", *helpers.exhaustive("scan")], indirect=True)
def test_two_calls_equal_two_invocations(name, implementation):
    path = FILES[name]
    model = nnjax.tflite.load(path)
    calls = [moving_inputs(model, path, seed) for seed in range(4)]
    expected = litert(path.read_bytes(), *calls)
    firsts = np.array([outputs[0] for outputs in expected], float)
    tolerance = 1e-4
    if "hybrid" in name:
        tolerance = np.abs(firsts).max() / 127
    elif "int8" in name:
        tolerance = 0
    moved = np.ptp(firsts, axis=0).max() > 3 * tolerance
    assert moved == (name not in CONSTANT), "the inputs must move the output"
    assert_close(chained(model, *calls), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_by_name(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        nnjax.tflite.load(FILES[name])


@pytest.mark.parametrize("name", ["mnist_lstm_float", "mnist_lstm_int8"])
def test_mnist_under_vmap(name):
    model, samples = nnjax.tflite.load(FILES[name]), np.load(FOLDER / "mnist_samples.npz")
    (info,), x = model.inputs.values(), samples["images"][:, None] / 255
    if info.scale:
        x = (x / info.scale + info.zero_point).round().clip(-128, 127)
    (scores,), _ = jax.vmap(lambda x: model(model.params, x))(x.astype(info.dtype))
    assert scores[:, 0].argmax(-1).tolist() == samples["labels"].tolist()


@pytest.mark.parametrize(
    "name",
    [
        "har_lstm_metadata",
        "hey_mycroft_gru_while",
        "keras2_bilstm32_hybrid",
        "keras3_lstm32_hybrid",
        "keras3_stateful_float",
    ],
)
def test_fine_tuning_and_saving(name, tmp_path):
    path, saved = FILES[name], tmp_path / "tuned.tflite"
    model = nnjax.tflite.load(path)
    inputs = moving_inputs(model, path, 0)
    loss = jax.value_and_grad(lambda params: model(params, *inputs)[0][0][..., 0].sum())
    before, gradient = loss(model.params)
    assert all(np.isfinite(g).all() for g in gradient.values())
    assert all(g.any() for g in gradient.values())
    params = jax.tree.map(lambda w, g: w + 0.003 * np.sign(g), model.params, gradient)
    assert loss(params)[0] > before

    model.save(saved, params)
    expected = chained(model, inputs, params=params)
    assert_close(litert(saved.read_bytes(), inputs), expected, atol=1e-4)
    assert nnjax.tflite.load(saved).inputs == model.inputs
    old, new = (schema.ModelT.InitFromPackedBuf(p.read_bytes(), 0) for p in (path, saved))
    for a, b in zip(old.metadata or (), new.metadata or (), strict=True):
        assert (a.name, bytes(old.buffers[a.buffer].data)) == (
            b.name,
            bytes(new.buffers[b.buffer].data),
        )
    if "metadata" in name:
        with zipfile.ZipFile(path) as a, zipfile.ZipFile(saved) as b:
            assert [a.read(n) for n in a.namelist()] == [b.read(n) for n in a.namelist()]
