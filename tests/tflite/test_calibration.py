"""A model with a state is calibrated, and its error is reported, as it will run."""

import re
from pathlib import Path

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import exported
from helpers import assert_close, layer, normal, sweep, thorough
from quantizing import check_quantized, decoded, encoded, saved_bytes
from tflite_models import chained, litert, schema

import nnjax
from nnjax._cli import main
from nnjax.tflite import quantize
from nnjax.tflite._data.pairs import Pairing

pytestmark = pytest.mark.usefixtures("standard_promotion", "in_a_folder")

GRU, LSTM = layer("gru", 3, 4), layer("lstm", 3, 4)
HEAD, H = normal(1, 4, 2), np.zeros((1, 4), np.float32)
RECORDING = 1 + normal(0, 60, 3) / 2  # [T, F]


def slow(x, h):
    """A step whose state takes many frames to reach its size."""
    h = 0.95 * h + 0.2 * nnjax.gru_cell(GRU, x, h / 4)[0]
    return h @ HEAD, h


@pytest.fixture(scope="module")
def files():
    x = RECORDING[:1]
    (batch,) = jax.export.symbolic_shape("b")
    opened = (jax.ShapeDtypeStruct((batch, width), np.float32) for width in (3, 4))
    return {
        "kept": exported(slow, x, state=H),
        "handed out": exported(slow, x, H),
        "open batch": exported(slow, *opened),
    }


def streamed_error(content, recording=RECORDING):
    """Of the first output in LiteRT, over its RMS. A program copies a handed-out state's codes."""
    Path("streamed.tflite").write_bytes(content)
    small = nnjax.tflite.load("streamed.tflite")
    if len(small.inputs) == 1:
        results = litert(content, *(encoded([x[None]], small.inputs) for x in recording))
    else:
        results = [(None, encoded([recording[0], H], small.inputs)[1])]
        for x in recording:
            results += litert(content, (encoded([x[None], H], small.inputs)[0], results[-1][1]))
        del results[0]
    ys = np.array([decoded(y, small.outputs)[0] for y in results])
    exact = jax.lax.scan(lambda h, x: slow(x[None], h)[::-1], H, recording)[1]
    return float(np.linalg.norm(ys - exact) / np.linalg.norm(exact))


FORMS = {
    "frames that could be windows": ("kept", lambda: [(x[None],) for x in RECORDING]),
    "zeros for the state": ("handed out", lambda: [(x[None], H) for x in RECORDING]),
    "another constant for the state": ("handed out", lambda: [(x, H + 0.1) for x in RECORDING]),
    "a recording for an open batch": ("open batch", lambda: [RECORDING]),
    "pytrees": ("handed out", lambda: [((x,), {"h": H}) for x in RECORDING]),
    "an array": ("kept", lambda: RECORDING),
    "recordings of different lengths": ("kept", lambda: [RECORDING[:2], RECORDING]),
    "a stream with zeros for the state": ("handed out", lambda: [[(x, H) for x in RECORDING]]),
    "the state left out": ("handed out", lambda: [(x,) for x in RECORDING]),
    "a function that yields lists": ("handed out", lambda: lambda: ([x, H] for x in RECORDING)),
    "dicts": ("handed out", lambda: ({"h": H, "x": x} for x in RECORDING)),
    "dicts with their signature": (
        "handed out",
        lambda: [("other", {"z": H}), *(("serving_default", {"x": x}) for x in RECORDING)],
    ),
}


@pytest.mark.parametrize(
    "form", sweep(FORMS, "frames that could be windows", "zeros for the state")
)
def test_a_stream_is_calibrated_as_one(form, files):
    kind, data = FORMS[form]
    assert streamed_error(saved_bytes(quantize(files[kind].model, data()))) < 0.02


STORED = {
    "zeros for the state": ("handed out", {"x": RECORDING, "h": np.zeros((60, 1, 4))}),
    "one recording": ("kept", {"x": RECORDING}),
    "the state left out": ("handed out", {"X_train": RECORDING, "y_train": np.arange(60)}),
    "the first state of an open batch": ("open batch", {"x": RECORDING, "h": H}),
    "the first state": ("handed out", {"x": RECORDING, "h": H}),
    "recordings": ("kept", {"arr_0": RECORDING[:0], "arr_1": RECORDING}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("form", STORED)
def test_the_reported_error_is_the_streams(form, files, capsys):
    kind, arrays = STORED[form]
    Path("model.tflite").write_bytes(files[kind].content)
    np.savez("data.npz", **arrays)
    words = "convert model.tflite -o new.tflite --quantize int8 --data data.npz"
    assert main(words.split()) == 0
    output = capsys.readouterr().out
    assert ("Fed the output 'output_1' back to the input 'h'" in output) == (kind != "kept")
    assert ("unless you convert with --state h=output_1." in output) == (kind != "kept")
    reported = re.search(r"output_0 .* ([\d.]+)% of its RMS +as a stream", output)[1]
    error = streamed_error(Path("new.tflite").read_bytes())
    assert float(reported) == pytest.approx(100 * error, abs=0.006)
    assert error < 0.02


@pytest.mark.thorough
def test_recorded_states_do_not_hide_the_error_that_adds_up(files, capsys):
    _, (_, states) = jax.lax.scan(lambda h, x: (slow(x[None], h)[1], (0, h)), H, RECORDING)
    Path("model.tflite").write_bytes(files["handed out"].content)
    np.savez("data.npz", x=RECORDING, h=states)
    words = "convert model.tflite -o new.tflite --quantize int8 --data data.npz"
    assert main(words.split()) == 0
    reported = re.search(r"output_0 .* ([\d.]+)% of its RMS", capsys.readouterr().out)[1]
    error = streamed_error(Path("new.tflite").read_bytes())
    assert float(reported) == pytest.approx(100 * error, abs=0.006)


@pytest.mark.thorough
def test_samples_are_served_as_windows_too():
    """The first step from a fresh state gives far larger values than any step in the stream."""
    model = exported(lambda x, last: (x - last, x), H, state=H).model
    data = [(H + level,) for level in np.linspace(0, 10, 50, dtype="f")]
    small = quantize(model, data)
    (y,) = litert(saved_bytes(small), encoded(data[-1], small.inputs))
    assert abs(decoded(y, small.outputs)[0] - 10).max() < 0.1


@pytest.mark.thorough
def test_a_state_that_grows_along_windows_does_not_coarsen_them():
    """TensorFlow's converter leaves a state in a model that is meant to be reset each time."""

    eye = np.eye(4, dtype="f")
    summing = nnjax.RNNParams(input_weights=eye, recurrent_weights=eye, activation="relu")

    def f(x, total):
        y, total = nnjax.rnn(summing, x, total)
        return y[:, -1], total

    windows = 1 + normal(0, 400, 1, 3, 4) / 4
    model = schema.ModelT.InitFromPackedBuf(exported(f, windows[0], state=H).content)
    small = quantize(loaded(model, description="MLIR Converted."), windows, mode="16x8")
    (y,) = litert(saved_bytes(small), encoded(windows[:1], small.inputs))
    assert abs(decoded(y, small.outputs)[0] - windows[0].sum(1)).max() < 0.01


@pytest.mark.thorough
def test_a_cell_that_grows_without_bound_does_not_coarsen_the_other_units():
    """The first unit's gates are wide open, so its c counts the frames."""
    lstm = LSTM.replace(bias=LSTM.bias + np.tile(np.float32([20, 0, 0, 0]), 4))
    frames, state = normal(0, 3000, 1, 3), nnjax.zero_state(lstm, 1)
    model = exported(lambda x, s: nnjax.lstm_cell(lstm, x, s), frames[0], state=state).model
    check_quantized(model, [[(x,) for x in frames[:50]], frames], "16x8", "micro", 0.02)


def loaded(model, **fields):
    vars(model).update(fields)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path("changed.tflite").write_bytes(builder.Output())
    return nnjax.tflite.load("changed.tflite")


def two_lstms(p, q, r, s, x):
    """As TensorFlow's converter writes a step: with names that say nothing, in any order."""
    y, first = nnjax.lstm_cell(LSTM, x, nnjax.LSTMState(s, q))
    y, second = nnjax.lstm_cell(layer("lstm", 4, 4), y, nnjax.LSTMState(p, r))
    return y, first.c, second.h, first.h, second.c


W, CHUNK = normal(2, 4, 4), np.zeros((1, 3, 4), np.float32)


def two_grus(x, state1, state2):
    y, first = nnjax.gru_cell(layer("gru", 4, 4), x, state1)
    y, second = nnjax.gru_cell(layer("gru", 4, 4), y, state2)
    return y @ W, (first, second)


def two_caches(x, p, q):
    u = jnp.tanh(jnp.concatenate([p, x], 1)[:, :3] @ W)
    return jnp.concatenate([q, u], 1)[:, :3] @ W, u[:, -2:], x[:, -2:]


def two_delays(x, p, q):
    u = jnp.tanh(x @ W + p @ W.T)
    return u @ W + q @ W.T, x, u


def biquad(x, s1, s2):
    y = 0.2 * x + s1
    return y, 0.4 * x + 0.5 * y + s2, 0.2 * x - 0.3 * y


# A step, its inputs, and the position of the output that feeds each input but x.
PAIRS = {
    "by the way through the cells": (two_lstms, [H] * 4 + [H[:, :3]], [2, 1, 4, 3]),
    "numbers in the names": (two_grus, [H] * 3, [1, 2]),
    "caches in another order": (two_caches, [CHUNK, CHUNK[:, :2], CHUNK[:, :2]], [2, 1]),
    "delays": (two_delays, [H] * 3, [1, 2]),
    "a linear filter": (biquad, [H] * 3, [1, 2]),
    "overlap and add": (lambda x, p: (x + p, x @ W), [H, H], [1]),
    "a shift register": (lambda x, s: (x + s[1], (x, s[0])), [H, (H, H)], [1, 2]),
    "the state first": (lambda p, x: (p / 2 + x, p - x), [H, H], [0]),
    "by name": (lambda x, a, b: {"b_out": b + x, "a_next": a + b}, [H] * 3, [0, 1]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_which_output_feeds_which_input(name):
    fn, inputs, positions = PAIRS[name]
    model = exported(fn, *inputs).model
    states = [name for name in model.inputs if name != "x"]
    expected = {i: list(model.outputs)[o] for i, o in zip(states, positions, strict=True)}
    assert Pairing(model._runner).pairs(states) == expected


@pytest.mark.thorough
def test_a_name_alone_makes_no_state():
    model = exported(lambda state, action: (2 * state + action, action.sum()), H, H).model
    data = [(normal(seed, 1, 4), normal(seed + 99, 1, 4)) for seed in range(20)]
    check_quantized(model, data, "int8", "litert", 0.1)


def test_a_state_that_the_user_names_is_kept(files, capsys):
    Path("model.tflite").write_bytes(files["handed out"].content)
    model = nnjax.tflite.load("model.tflite", state={"h": "output_1"})
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["output_0"])
    calls = RECORDING[:3, None, None]
    expected = litert(files["kept"].content, *calls)
    assert_close(chained(model, *calls), expected)
    assert_close(litert(saved_bytes(model), *calls), expected)
    np.save("x.npy", RECORDING[:3])
    assert main(["run", "model.tflite", "x.npy", "--state=h=output_1", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), np.reshape(expected, (3, 2)))
    assert main(["convert", "model.tflite", "--state=h=output_1", "-o", "new.tflite"]) == 0
    assert_close(litert(Path("new.tflite").read_bytes(), *calls), expected)
    for state, message in (
        ({"h": "output_0"}, "cannot feed"),
        ({"c": "output_1"}, "one of 'x', 'h'"),
    ):
        with pytest.raises(ValueError, match=message):
            nnjax.tflite.load("model.tflite", state=state)


@pytest.mark.thorough
def test_an_input_that_is_silent_at_first_is_no_state():
    model = exported(lambda a, b: (a + 2 * b, a.sum()), H, H).model
    data = [[(H + 1, H)] * 30 + [(H - 1, H + 1)]]
    assert quantize(model, data).outputs["output_0"].scale < 2 / 255


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        ("kept", [(H[:, :3],)], "each input holds a single value"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("handed out", [(H[:, :3] + 1, H)] * 3, "each input holds a single value"),
                ("kept", RECORDING[:1], "no frame follows another"),
                ("handed out", [[(x,)] for x in RECORDING], "no frame follows another"),
                ("kept", [([[1, 2, 3], [4, 5]],)], r"data\[0\] does not fit: input 'x' is ragged"),
                ("kept", [{"y": H}], r"takes the inputs \['x'\], got \['y'\]"),
            ]
        ),
    ],
)
def test_data_that_cannot_calibrate(kind, data, message, files):
    with pytest.raises(ValueError, match=message):
        quantize(files[kind].model, data)


@pytest.mark.parametrize("fn", thorough(jnp.add, lambda a, b: (a + b.sum(), b.max())))
def test_an_input_that_is_always_zero_and_no_state_is_refused(fn):
    model = exported(lambda a, b: fn(a[:, :1] if fn is not jnp.add else a, b), H, H).model
    with pytest.raises(ValueError, match="the input 'b' is zero throughout"):
        quantize(model, [(normal(seed, 1, 4), H) for seed in range(3)])
