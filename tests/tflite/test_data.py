"""Data as people have it, which `nnjax run` and `nnjax convert --data` read alike."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from exporting import exported
from helpers import assert_close, normal, sweep
from quantizing import encoded, saved_bytes
from tflite_models import litert

import nnjax
from nnjax._cli import main

pytestmark = pytest.mark.usefixtures("standard_promotion", "in_a_folder")

X = np.round(9 * normal(0, 6, 2, 3))  # samples of [2, 3]
LABELS, W = np.arange(6), normal(1, 3, 4)
RAGGED = np.array([X[0], X[1, :1]], object)


@pytest.fixture(scope="module")
def dense():
    return exported(lambda x: x @ W, X[:1])


def saved(data):
    """Returns the file's name."""
    if isinstance(data, np.ndarray):
        np.save("data.npy", data)
        return "data.npy"
    np.savez("data.npz", **data) if isinstance(data, dict) else np.savez("data.npz", *data)
    return "data.npz"


def run(content, data, *arguments, output="y.npy"):
    Path("model.tflite").write_bytes(content)
    assert main(["run", "model.tflite", saved(data), "-o", output, *arguments]) == 0
    return np.load(output)


# The data, and what the model gives for it.
FORMS = {
    "beside its labels": ({"X_train": X, "y_train": LABELS, "names": RAGGED}, X @ W),
    "a plain array": (X, X @ W),
    "with the batch axis": (X[:, None], X[:, None] @ W),
    "one sample without it": (X[0], X[:1] @ W),
    "by position, with labels": ([X, LABELS], X @ W),
    "integers": (X.astype(">i2"), X @ W),
    "by columns": (np.asfortranarray(X), X @ W),
}


@pytest.mark.parametrize("form", FORMS)
def test_run_reads(form, dense):
    data, expected = FORMS[form]
    assert_close(run(dense.content, data), expected)
    assert np.load("y.npy").shape == expected.shape


@pytest.mark.parametrize("form", sweep([*FORMS, "recordings"], "recordings"))
def test_convert_reads(form, dense):
    data = [X[:1] / 9, X[1:]] if form == "recordings" else FORMS[form][0]
    Path("model.tflite").write_bytes(dense.content)
    words = "convert model.tflite -o new.tflite --quantize int8 --data"
    assert main([*words.split(), saved(data)]) == 0
    span = np.ptp({"one sample without it": X[0], "recordings": X[1:]}.get(form, X))
    assert nnjax.tflite.load("new.tflite").inputs["x"].scale == pytest.approx(span / 255)


def test_a_quantized_input_takes_real_values_or_codes(dense, capsys):
    small = nnjax.tflite.quantize(dense.model, X)
    content, (codes,) = saved_bytes(small), encoded([X], small.inputs)
    expected = np.concatenate([y for (y,) in litert(content, *codes[:, None, None])])
    for data in X, codes:
        assert np.array_equal(run(content, data), expected)
    assert "int8[6, 2, 4], scale" in capsys.readouterr().out
    assert main(["run", "model.tflite", saved(np.int64(X))]) == 1
    assert "Give codes as int8, and real values as floats" in capsys.readouterr().err


def test_an_integer_input_takes_whole_numbers_of_any_type(capsys):
    content = exported(lambda i: jnp.asarray(W)[i], np.int32([0])).content
    assert_close(run(content, np.float64([2, 0])), W[[2, 0]])
    assert main(["run", "model.tflite", saved(np.float64([2, 0.5]))]) == 1
    assert (
        "data[1] does not fit: input 'i' is int32, which cannot hold 0.5" in capsys.readouterr().err
    )


def summing(x, total):
    y = x.cumsum(1) + total[:, None]
    return y, y[:, -1]


def test_a_recording_is_a_stream(capsys):
    """The model takes chunks of two frames."""
    frames, zeros = X.reshape(12, 3), np.zeros((1, 3), np.float32)
    content = exported(summing, X[:1], state=zeros).content
    for data in X, frames:
        assert_close(run(content, data), frames.cumsum(0).reshape(X.shape))
    assert "one stream of 6 invocations" in capsys.readouterr().out
    assert_close(run(content, X, "--as", "samples"), X.cumsum(1))
    assert_close(run(content, X.reshape(2, 6, 3)), X.reshape(2, 6, 3).cumsum(1).reshape(2, 3, 2, 3))
    ys = run(content, [frames[:4], frames[4:]], output="y.npz")
    assert_close(
        [y.reshape(-1, 3) for y in ys.values()], [frames[:4].cumsum(0), frames[4:].cumsum(0)]
    )
    assert main(["run", "model.tflite", saved(frames[:5])]) == 1
    assert "no whole number of the chunks" in capsys.readouterr().err

    content = exported(summing, X[:1], zeros).content
    for data, start in (frames, 0), ({"x": frames, "total": zeros + 5}, 5):
        ys = run(content, data, output="y.npz")
        assert_close(ys["output_0"], start + frames.cumsum(0).reshape(X.shape))
    data = {"x": X, "total": 0 * X[:, 0]}
    assert_close(run(content, data, output="y.npz")["output_0"], X.cumsum(1))
    ys = run(content, data, "--as=stream", output="y.npz")
    assert_close(ys["output_0"], frames.cumsum(0).reshape(X.shape))


def test_two_arrays_that_could_be_recordings_or_inputs_are_refused(capsys):
    Path("model.tflite").write_bytes(exported(lambda x, h: (x, x + h), W[:1], W[:1]).content)
    assert main(["run", "model.tflite", saved([W, -W])]) == 1
    assert "could be recordings for the input 'x', or the inputs" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_converters_window_model_starts_each_sample_afresh(shared_data):
    folder = shared_data / "tflite-models"
    samples, content = (
        np.load(folder / "mnist_samples.npz"),
        (folder / "mnist_lstm_int8.tflite").read_bytes(),
    )
    scores = run(content, {"images": samples["images"] / 255, "labels": samples["labels"]})
    assert scores.argmax(-1).tolist() == samples["labels"].tolist()
    assert not np.array_equal(run(content, samples["images"] / 255, "--as=stream"), scores)


BAD = {
    "'x' of data.npz holds Python objects, which is how NumPy saves ragged data": {"x": RAGGED},
    "'X' of data.npz holds Python objects": {"X": RAGGED, "y": LABELS},
    "data.npy holds Python objects": RAGGED,
    "all fit the input 'x'": {"X_train": X, "X_test": X},
    r"has shape (6, 2, 2), but must be (1, 2, 3)": [X, X, X[..., :2]],
    "must hold real numbers, got complex64": np.complex64(X),
    "and got 'a' of data.npz (6,), 'b' of data.npz (3, 4)": {"a": LABELS, "b": W},
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("command", ["run", "convert -o new.tflite --quantize int8 --data"])
def test_what_is_wrong_is_named(command, message, dense, capsys, monkeypatch):
    Path("model.tflite").write_bytes(dense.content)
    name, *words = command.split()
    path = saved(BAD[message])
    monkeypatch.delattr(pickle, "load")
    assert main([name, "model.tflite", *words, path]) == 1
    assert message in capsys.readouterr().err


def test_a_truncated_array(dense, capsys):
    Path("model.tflite").write_bytes(dense.content)
    Path("data.npy").write_bytes(Path(saved(X)).read_bytes()[:-5])
    assert main(["run", "model.tflite", "data.npy"]) == 1
    assert "Cannot read data.npy as .npy or .npz data: it is truncated" in capsys.readouterr().err
