"""Quantizes the streaming models, and measures their error and the cost of fine-tuning them.

Each figure of accuracy comes from TFLite Micro, on a recording that was used neither to calibrate
the model nor to train it.
"""

import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import measure
import numpy as np
from audio import STREAMS, InRuntime, samples_of
from measure import Bench

import nnjax

CASES = {"dtln_stage1": ["16x8", "int8"], "silero_vad": ["16x8", "int8"], "gtcrn_stream": ["16x8"]}
RECORDINGS = "speech", "noisy_speech", "speech_and_keyboard"
GAINS = 1, 0.1
BATCH, FRAMES, STEPS = 8, 50, 300  # of fine-tuning


class Streamer:
    """One of the ONNX models, and the .tflite files that are made of it."""

    def __init__(self, path: Path) -> None:
        self._path, self._stream = path, STREAMS[path.stem]
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name) / "model.tflite"
        onnx = nnjax.onnx.load(path, state=self._stream.state, constants=self._stream.constants)
        frame = self.frames(RECORDINGS[0])[0]
        state = jax.tree.map(np.zeros_like, onnx(onnx.params, frame)[1])
        step = functools.partial(onnx, onnx.params)
        nnjax.tflite.export(self._file, lambda x, s: step(x, state=s), frame, state=state)
        self.model, self._exact = nnjax.tflite.load(self._file), InRuntime(path, 1)

    def frames(self, recording: str, gain: float = 1) -> np.ndarray:
        samples = samples_of(self._path.with_name(f"{recording}.wav"))
        return self._stream.frames(samples * np.float32(gain))

    def quantized(self, mode: Any, *streams: np.ndarray) -> nnjax.tflite.Model:
        data = [[(frame,) for frame in frames] for frames in streams]
        return nnjax.tflite.quantize(self.model, data, mode=mode, target="micro")

    def reloaded(self, model: nnjax.tflite.Model, **options: Any) -> nnjax.tflite.Model:
        model.save(self._file, model.params)
        return nnjax.tflite.load(self._file, target="micro", **options)

    def figure(self, model: nnjax.tflite.Model, frames: np.ndarray, params: Any = None) -> float:
        """Compares a model in Micro with the original in ONNX Runtime.

        Returns the percentage of flipped decisions for Silero, and the SNR in dB for a denoiser.
        """
        model.save(self._file, model.params if params is None else params)
        ours, exact = in_micro(self._file, frames), self._exact(frames)
        if self._path.stem == "silero_vad":
            return 100 * float(np.mean((ours > 0.5) != (exact > 0.5)))
        if self._path.stem == "dtln_stage1":  # its output is a mask for its input
            ours, exact = ours * frames, exact * frames
        return float(10 * np.log10(np.square(exact).sum() / np.square(ours - exact).sum()))


def in_micro(path: Path, frames: np.ndarray) -> np.ndarray:
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**23)
    model = nnjax.tflite.load(path)
    (x,), (y,) = model.inputs.values(), model.outputs.values()
    limits, outputs = np.iinfo(x.dtype), []
    for codes in (np.round(frames / x.scale) + x.zero_point).clip(limits.min, limits.max):
        interpreter.set_input(np.array(codes, x.dtype, order="C"), 0)
        interpreter.invoke()
        outputs.append(np.array(interpreter.get_output(0), np.float32))
    return (np.stack(outputs) - y.zero_point) * y.scale


def _paths(bench: Bench) -> dict[str, Path]:
    needed = "onnx", "onnxruntime", "optax", "tflite_micro"
    if bench.models is None or not measure.installed(*needed):
        return {}
    return {path.stem: path for path in sorted(bench.models.rglob("*.onnx")) if path.stem in CASES}


def accuracy(bench: Bench) -> None:
    """Calibrates on each recording in turn, and measures the error on the other two."""
    rows = []
    for name, path in _paths(bench).items():
        streamer, worst = Streamer(path), max if name == "silero_vad" else min
        for mode in CASES[name]:
            seconds, figures = [], {gain: list[float]() for gain in GAINS}
            for seen in RECORDINGS:
                start = time.perf_counter()
                small = streamer.quantized(mode, streamer.frames(seen))
                seconds.append(time.perf_counter() - start)
                for gain, found in figures.items():
                    unseen = (streamer.frames(r, gain) for r in RECORDINGS if r != seen)
                    found += (streamer.figure(small, frames) for frames in unseen)
            cells = [f(found) for found in figures.values() for f in (statistics.median, worst)]
            rows.append([name, mode, *(f"{x:.1f}" for x in (*cells, statistics.median(seconds)))])
    header = ["", "mode", "median", "worst", "at -20 dB, median", "worst", "quantize, s"]
    if rows:
        measure.table(
            "Integer models: SNR in dB, or for Silero flipped decisions in %", header, rows
        )


def fine_tuning(bench: Bench) -> None:
    """Trains quantized DTLN to match its float form on two recordings, and tests on the third."""
    if (path := _paths(bench).get("dtln_stage1")) is None:
        return
    streamer, (*seen, unseen) = Streamer(path), RECORDINGS
    frames = np.concatenate([streamer.frames(recording) for recording in seen])
    start = time.perf_counter()
    streamer.quantized("16x8", np.resize(frames, (3000, *frames.shape[1:])))
    print(f"\nQuantizing DTLN on 3,000 frames takes {time.perf_counter() - start:.1f} s.")

    def figures(model: nnjax.tflite.Model, params: Any) -> list[str]:
        found = (streamer.figure(model, streamer.frames(unseen, g), params) for g in GAINS)
        return [f"{figure:.1f}" for figure in found]

    rows = [["float", *_costs(bench, streamer.model, frames), "", ""]]
    for mode in CASES["dtln_stage1"]:
        small = streamer.quantized(mode, *map(streamer.frames, seen))
        rows.append([mode, "", "", *figures(small, small.params)])
        for title, learn_scales in ("fine-tuned", False), ("with its scales", True):
            model = streamer.reloaded(small, trainable=True, learn_scales=learn_scales)
            params = _tuned(model, streamer.model, frames)
            rows.append(
                [f"{mode}, {title}", *_costs(bench, model, frames), *figures(model, params)]
            )
    header = ["", "compile, s", "gradient, ms", "SNR in dB", "at -20 dB"]
    measure.table(f"Fine-tuning DTLN on {BATCH} x {FRAMES} frames", header, rows)


def _masked(model: nnjax.tflite.Model, params: Any, batch: jax.Array) -> jax.Array:
    """Runs DTLN over a batch of streams, and returns each frame times its predicted mask."""
    fresh = jax.eval_shape(model, params, batch[0, 0])[1]

    def step(state: Any, frame: jax.Array) -> Any:
        (mask,), state = model(params, frame, state=state)
        return state, mask * frame

    stream = functools.partial(jax.lax.scan, step, jax.tree.map(jnp.zeros_like, fresh))
    return jax.vmap(stream)(batch)[1]


def _gradient(model: nnjax.tflite.Model) -> Any:
    def loss(params: Any, batch: jax.Array, wanted: jax.Array) -> jax.Array:
        """Averages the logarithm of each stream's error, so that quiet streams count too."""
        errors = jnp.square(_masked(model, params, batch) - wanted).reshape(BATCH, -1)
        return jnp.log(errors.mean(1) + 1e-12).mean()

    return jax.jit(jax.grad(loss))


def _costs(bench: Bench, model: nnjax.tflite.Model, frames: np.ndarray) -> list[str]:
    """Returns the gradient's best seconds to trace and compile, and best milliseconds to run."""
    batch, seconds = frames[: BATCH * FRAMES].reshape(BATCH, FRAMES, *frames.shape[1:]), []
    for _ in range(3):
        jax.clear_caches()
        # Trace the model first, as loading it does, so that only the gradient's work is timed.
        jax.eval_shape(model, model.params, frames[0])
        start = time.perf_counter()
        compiled = _gradient(model).lower(model.params, batch, batch).compile()
        seconds.append(time.perf_counter() - start)
    times = bench.race({"call": functools.partial(compiled, model.params, batch, batch)})
    return [f"{min(seconds):.1f}", f"{times['call']:.0f}"]


def _tuned(model: nnjax.tflite.Model, teacher: nnjax.tflite.Model, frames: np.ndarray) -> Any:
    import optax

    optimizer, rng = optax.adam(optax.cosine_decay_schedule(1e-4, STEPS)), np.random.default_rng(0)
    gradient, wanted = _gradient(model), jax.jit(functools.partial(_masked, teacher))

    @jax.jit
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        grads = gradient(params, batch, wanted(teacher.params, batch))
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    params, state = model.params, optimizer.init(model.params)
    for _ in range(STEPS):
        starts = rng.integers(len(frames) - FRAMES, size=(BATCH, 1))
        gains = 10 ** rng.uniform(-1, 0, (BATCH, 1, 1, 1, 1))  # from -20 to 0 dB
        batch = np.float32(gains * frames[starts + np.arange(FRAMES)])
        params, state = step(params, state, batch)
    return params
