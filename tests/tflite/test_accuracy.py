"""What keeps an integer model near the float one, and what says so where it is not."""

import importlib
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import Exported, exported
from firmware import wrong_in_firmware
from helpers import assert_close, exhaustive, layer, normal, sweep_product, thorough
from quantizing import decoded, encoded, saved_bytes, tensor_types
from quantizing import run as in_runtime
from tflite_models import chained

import nnjax
from nnjax._cli import main
from nnjax.tflite import quantize
from nnjax.tflite._data.ports import Frame
from nnjax.tflite._quantize import sample

pytestmark = pytest.mark.usefixtures("standard_promotion", "in_a_folder")

TARGETS = "litert", "micro"
W = normal(1, 16, 16) / 4


def rows(kind, *values):
    """As `thorough` or `exhaustive`, for a `parametrize` with several names."""
    return [pytest.param(*param.values[0], marks=param.marks) for param in kind(*values)]


def streamed(small, frames, target="litert"):
    """The first output in the runtime, which nnjax must give too."""
    calls = [encoded([x], small.inputs) for x in frames]
    results = in_runtime(saved_bytes(small), target, *calls)
    if "float32" not in tensor_types(saved_bytes(small)):
        assert_close(chained(small, *calls[:3]), results[:3], 0, 0)
    return np.array([decoded(y, small.outputs)[0] for y in results])


def error(model, small, frames, target="litert"):
    """Over the RMS of the float model's output, as LiteRT computes that."""
    exact = np.array(in_runtime(saved_bytes(model), "litert", *([x] for x in frames)))[:, 0]
    return np.linalg.norm(streamed(small, frames, target) - exact) / np.linalg.norm(exact)


def stream_of(frames):
    return [[(x,) for x in frames]]


@pytest.mark.parametrize("target", ["micro", *thorough("litert")])
def test_the_parts_of_a_packed_state_have_their_own_scales(target):
    def step(x, state):
        h, total = state[:, 0], state[:, 1]
        h, total = jnp.tanh(x + h @ W), total + 50 + x
        return h + total / 1e5, jnp.stack([h, total], 1)

    frames = normal(0, 200, 1, 16)
    model = exported(step, frames[0], state=np.zeros((1, 2, 16), "f"), target=target).model
    small = quantize(model, stream_of(frames), mode="16x8", target=target)
    _, state = small(small.params, *encoded([frames[0]], small.inputs))
    assert [part.size for part in state.values()] == [16, 16]
    # With the total's scale, h would have steps of 0.6.
    assert error(model, small, frames, target) < 0.01


def test_one_extreme_value_does_not_set_a_range():
    frames = normal(0, 200, 1, 16)
    spoilt = frames.copy()
    spoilt[7, 0, 3] = 500
    model = exported(lambda x: jnp.tanh(x @ W) @ W, frames[0]).model
    assert error(model, quantize(model, spoilt), frames) < 0.05


@pytest.mark.thorough
def test_large_values_that_the_output_needs_are_not_clipped():
    frames = normal(0, 400, 1, 16) * np.where(np.arange(400) % 10, 1, 30)[:, None, None]
    frames = frames.astype("f")
    model = exported(lambda x: x @ W @ W, frames[0]).model
    assert error(model, quantize(model, frames), frames[::10]) < 0.03


def detector():
    return exported(lambda x: jax.nn.sigmoid(jax.nn.relu(x @ W).sum(-1) / 20 - 4), W[:1])


@pytest.mark.thorough
@pytest.mark.parametrize(("count", "start"), [(6000, 160), (20_000, 600)])
def test_a_rare_event_in_a_long_recording_is_not_clipped(count, start):
    """The largest input is a glitch elsewhere, so it does not lead to the event."""
    frames = normal(0, count, 1, 16)
    frames[start : start + 150] *= 30
    frames[-100, 0, 0] = 150
    model = detector().model
    assert error(model, quantize(model, frames), frames[start : start + 150]) < 0.05


@pytest.mark.thorough
def test_one_extreme_value_in_more_data_than_is_kept():
    frames = normal(0, 20_000, 1, 16)
    frames[700, 0, 3] = 500
    model = exported(lambda x: jnp.tanh(x @ W) @ W, frames[0]).model
    assert error(model, quantize(model, frames), frames[:200]) < 0.05


@pytest.mark.thorough
def test_max_error_gives_up_clipping_before_it_takes_floats():
    frames = normal(0, 1000, 1, 16)
    frames[100::200] *= 100
    model = exported(lambda x: x @ W @ W, frames[0]).model
    small, _ = widened(model, frames, 0.05)
    assert "float32" not in tensor_types(saved_bytes(small))
    assert error(model, small, frames) <= 0.05


@pytest.mark.thorough
def test_the_command_keeps_max_error_on_all_the_data():
    """Only the part that the sample leaves out is quiet, and the output is large only there."""
    frames = 1 + abs(normal(0, 10_000, 1, 16))
    frames[600:900] /= 50
    file = exported(lambda x: 1 / (x + 0.01), frames[0])
    Path("float.tflite").write_bytes(file.content)
    np.save("x.npy", frames)
    command = "convert float.tflite -o q.tflite --quantize=int8 --data=x.npy --max-error=0.05"
    assert main(command.split()) == 0
    assert error(file.model, nnjax.tflite.load("q.tflite"), frames) <= 0.05


@pytest.mark.thorough
def test_a_large_offset_does_not_coarsen_the_weights_for_micro():
    frames = normal(0, 100, 1, 16)
    model = exported(lambda x: jax.nn.relu(x @ W * 5 + 1013), frames[0], target="micro").model
    small = quantize(model, frames, mode="16x8", target="micro")
    assert error(model, small, frames, "micro") < 0.06 / 1013  # one step of the output


POWERS = {
    "magnitude": lambda a, b: jnp.sqrt(a * a + b * b),
    "log power": lambda a, b: jnp.log(a * a + b * b + 1e-7),
    "norm": lambda a, b: a * jax.lax.rsqrt((a * a + b * b).sum(-1, keepdims=True) + 1e-9),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("magnitude", "micro"),
        *rows(thorough, ("magnitude", "litert"), ("log power", "litert"), ("norm", "micro")),
    ],
)
def test_a_sum_of_squares_keeps_its_small_values(name, target):
    """Calibration sees all levels. At the lowest, each square is under a tenth of its step."""
    frames = normal(0, 60, 2, 16) * np.logspace(-2.5, 0, 60, dtype="f")[:, None, None]
    model = exported(lambda x: POWERS[name](*x[:, None]), frames[0], target=target).model
    small = quantize(model, frames, mode="16x8", target=target)
    assert target != "micro" or not wrong_in_firmware(saved_bytes(small))
    assert error(model, small, frames[:10], target) < 0.04
    assert error(model, small, frames[-10:], target) < 0.01


@pytest.mark.thorough
def test_silence_does_not_coarsen_a_norm():
    frames = normal(0, 100, 2, 16) * (np.arange(100) > 20).astype("f")[:, None, None]
    model = exported(lambda x: POWERS["norm"](*x[:, None]), frames[0]).model
    assert error(model, quantize(model, frames, mode="16x8"), frames) < 0.005


def test_weights_are_rounded_so_as_to_keep_the_output():
    """Inputs that go together, with a mean, let one weight make up for another."""
    weights, bias = normal(2, 64, 8), normal(3, 8)
    frames = 1 + normal(0, 400, 1, 6) @ normal(1, 6, 64) / 3
    model = exported(lambda x: x @ weights + bias, frames[0]).model
    steps = abs(weights).max(0) / 127
    nearest = frames[300:] @ ((weights / steps).round() * steps - weights)
    plain = np.linalg.norm(nearest) / np.linalg.norm(frames[300:] @ weights + bias)
    assert error(model, quantize(model, frames[:300], mode="16x8"), frames[300:]) < plain / 2


@pytest.mark.thorough
def test_the_bias_takes_up_the_mean_of_the_weights_error():
    """A layer with only positive weights gets the nearest codes, so only its bias can help."""
    weights, frames = abs(normal(2, 16, 8)), 2 + normal(0, 200, 1, 16) / 4
    bias = -np.tanh(frames).mean((0, 1)) @ weights
    model = exported(lambda x: jnp.tanh(x) @ weights + bias, frames[0]).model
    assert error(model, quantize(model, frames, mode="16x8"), frames) < 0.02


@pytest.mark.thorough
def test_a_range_ends_where_its_reader_saturates():
    """The sums are spread evenly, so that no few values stretch their range."""
    frames = np.linspace(-1, 1, 101, dtype="f")[:, None, None]
    weights = np.linspace(1, 100, 16, dtype="f")[None]
    model = exported(lambda x: jnp.tanh(x @ weights), frames[0]).model
    small = quantize(model, frames)
    (dense,) = (op for op in small._stored.graphs[0].operators if op.kind == "FULLY_CONNECTED")
    assert small._stored.tensor((0, dense.outputs[0])).quantization.scale < 8.1 / 255


@pytest.mark.thorough
def test_a_batch_norm_is_folded_into_the_product_before_it():
    gain, offset, frames = 1 + normal(2, 16) / 4, normal(3, 16), normal(0, 50, 1, 16)

    def f(x):
        return jnp.tanh((x @ W).reshape(4, 4).T * gain.reshape(4, 4) + offset.reshape(4, 4))

    model = exported(f, frames[0]).model
    small = quantize(model, frames, mode="16x8")
    assert not {"MUL", "ADD"} & {*Exported(saved_bytes(small), small, []).kinds}
    assert error(model, small, frames) < 0.01


def quiet_and_loud():
    """The dense layer's input has most of its values far below its largest."""
    frames = normal(0, 100, 1, 16) * np.logspace(-2, 0, 100, dtype="f")[:, None, None]
    return exported(lambda x: jnp.tanh(x @ (20 * W)) @ W, frames[0]), frames


def test_the_report_names_the_cause_and_the_quiet_part(capsys):
    file, frames = quiet_and_loud()
    Path("float.tflite").write_bytes(file.content)
    np.save("x.npy", frames)
    assert (
        main(["convert", "float.tflite", "-o", "q.tflite", "--quantize=int8", "--data=x.npy"]) == 0
    )
    whole, quiet, causes = re.split("On the quietest tenth|Main causes", capsys.readouterr().out)
    small = nnjax.tflite.load("q.tflite")
    for text, part in (whole, frames), (quiet, frames[:10]):
        (reported,) = re.findall(r"([\d.]+)% of its RMS", text)
        assert float(reported) / 100 == pytest.approx(error(file.model, small, part), rel=0.2)
    (share, name), *_ = re.findall(r"([\d.]+)%  (\S+)", causes)
    assert name == "x"
    assert float(share) / 100 == pytest.approx(error(file.model, small, frames), rel=0.3)


@pytest.mark.thorough
def test_a_coarse_tensor_that_hardly_reaches_the_output_is_not_blamed(capsys):
    coarse = W.copy()
    coarse[0] = 100  # which leaves the other weights of each unit a code or none
    frames = normal(0, 100, 1, 16) * (np.arange(16) > 0).astype("f")
    file = exported(lambda x: jnp.tanh(x @ coarse) / 1e4 + jnp.tanh(x @ W.T), frames[0])
    Path("float.tflite").write_bytes(file.content)
    np.save("x.npy", frames)
    assert (
        main(["convert", "float.tflite", "-o", "q.tflite", "--quantize=int8", "--data=x.npy"]) == 0
    )
    (name,) = (name for name, w in file.model.params.items() if w.max() == 100)
    assert name not in capsys.readouterr().out


def widened(model, frames, max_error, **options):
    """The model, and the lines of the warning that list what is wider."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small = quantize(model, frames, max_error=max_error, **options)
    return small, [line.strip() for w in caught for line in str(w.message).splitlines()[1:]]


@pytest.mark.parametrize(
    ("max_error", "types"),
    [(0.03, {"int16"}), *rows(thorough, (0.5, set()), (1e-3, {"int16", "float32"}))],
)
def test_max_error_widens_no_more_than_it_must(max_error, types):
    file, frames = quiet_and_loud()
    small, lines = widened(file.model, iter(frames), max_error)
    assert error(file.model, small, frames) <= max_error
    assert {line.split(":")[0] for line in lines} == types
    assert ("float32" in tensor_types(saved_bytes(small))) == ("float32" in types)
    if types == {"int16"}:  # the last layer loses little
        assert sum("FULLY_CONNECTED" in line for line in lines) == 1


@pytest.mark.parametrize("target", ["litert", *thorough("micro")])
def test_with_max_error_an_operator_with_no_integer_form_stays_float(target):
    frames = normal(0, 50, 1, 16)
    model = exported(lambda x: jnp.sin(x @ W) @ W, frames[0]).model
    with pytest.raises(ValueError, match=r"only with max_error or --max-error:\n  SIN"):
        quantize(model, frames, target=target)
    small, (line,) = widened(model, frames, 0.1, target=target)
    assert line.startswith("float32: SIN")
    assert error(model, small, frames, target) <= 0.1


@pytest.mark.parametrize(
    ("kind", "target", "max_error"),
    sweep_product(["lstm", "gru"], TARGETS, [0.004, 1e-4], plain=[], every=3),
)
def test_max_error_holds_along_a_stream(kind, target, max_error):
    cell, frames = layer(kind, 16, 16), normal(0, 80, 1, 16)
    state = [nnjax.zero_state(cell, 1)]
    model = exported(lambda x, s: nnjax.step([cell], x, s), frames[0], state=state).model
    small, lines = widened(model, stream_of(frames), max_error, target=target)
    assert lines
    assert error(model, small, frames, target) <= max_error


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_error": 0}, ValueError, "must be above zero"),
        ({"max_error": float("nan")}, ValueError, "must be above zero"),
        ({"max_error": "5%"}, TypeError, "must be a number"),
        ({"max_error": 0.1, "mode": "hybrid"}, ValueError, 'goes with the modes "int8" and "16x8"'),
    ],
)
def test_a_bad_max_error(options, error, message):
    with pytest.raises(error, match=message):
        quantize(exported(jnp.tanh, W).model, [(W,)], **options)


@pytest.mark.parametrize("size", [1, 2**14])
def test_the_sample_of_the_data_is_bounded_and_spread_over_all_of_it(size):
    kept, frame, count = sample.Sample(), np.zeros(size, np.float32), 30_000
    for number in range(count):
        frame[0] = number  # the same array each time, as a reader of blocks may yield it
        kept.add(Frame("", {"x": frame}, starts=number == 0))
    numbers = np.array([frame.inputs["x"][0] for frame in kept])
    assert 0.4 < max(len(numbers) / sample.MOST_FRAMES, len(numbers) * frame.nbytes / 2**25) <= 1
    assert numbers[-1] == count - 1  # which is the largest input
    assert np.diff(numbers, prepend=0, append=count).max() < count / 7
    assert [frame.starts for frame in kept] == list(np.diff(numbers, prepend=-9) != 1)


@pytest.mark.parametrize(
    ("name", "mode", "limits"),
    [
        *rows(thorough, ("dtln_stage1", "16x8", (30, 18)), ("silero_vad", "16x8", (3, 3))),
        *rows(exhaustive, ("dtln_stage1", "int8", (23,)), ("gtcrn_stream", "16x8", (20, 20))),
    ],
)
def test_a_public_model_in_micro_on_recordings_that_it_has_not_seen(
    name, mode, limits, shared_data, monkeypatch
):
    """The limits are at full level and at -20 dB: Silero's flips in percent, or an SNR in dB."""
    pytest.importorskip("tflite_micro", reason="needs the micro extra")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmark")
    integers = importlib.import_module("integers")
    streamer = integers.Streamer(shared_data / "audio-models" / f"{name}.onnx")
    seen, *others = integers.RECORDINGS
    small = streamer.quantized(mode, streamer.frames(seen))
    assert not wrong_in_firmware(saved_bytes(small))
    for gain, limit in zip(integers.GAINS, limits, strict=False):
        figures = [streamer.figure(small, streamer.frames(other, gain)) for other in others]
        assert max(figures) <= limit if name == "silero_vad" else min(figures) >= limit
