"""Times streaming ONNX models against ONNX Runtime, frame by frame and a recording at a time."""

import functools
import time
from typing import Any

import jax
import measure
import numpy as np
from audio import STREAMS, InRuntime, samples_of
from measure import Bench
from native_peers import THREADS

import nnjax


def frame_by_frame(model: nnjax.onnx.Model, frames: np.ndarray) -> np.ndarray:
    """Calls the model for each frame, and waits for each output, as live audio would."""
    state, outputs = None, []
    for frame in frames:
        (y,), state = model(model.params, frame, state=state)
        outputs.append(np.asarray(y))
    return np.stack(outputs)


def in_one_call(model: nnjax.onnx.Model, first: Any, frames: np.ndarray) -> jax.Array:
    """Runs all the frames in one `nnjax.scan`, starting from the state `first`."""

    def step(frame: jax.Array, state: Any) -> Any:
        (y,), state = model(model.params, frame, state=state)
        return y, state

    return nnjax.scan(step, frames, first, batch_ndim=0)[0]


def against_runtime(bench: Bench) -> None:
    if bench.models is None or not measure.installed("onnx", "onnxruntime"):
        return
    rows = []
    for path in sorted(p for p in bench.models.rglob("*.onnx") if p.stem in STREAMS):
        stream, start = STREAMS[path.stem], time.perf_counter()
        frames = stream.frames(samples_of(path.with_name("noisy_speech.wav")))
        model = nnjax.onnx.load(path, state=stream.state, constants=stream.constants)
        _, state = jax.block_until_ready(model(model.params, frames[0]))
        seconds, zeros = time.perf_counter() - start, jax.tree.map(np.zeros_like, state)
        calls = {f"{n} threads": InRuntime(path, n) for n in (1, THREADS)} | {
            "frames": functools.partial(frame_by_frame, model),
            "whole": jax.jit(functools.partial(in_one_call, model, zeros)),
        }
        times = bench.race(
            measure.agreeing_closely({k: functools.partial(f, frames) for k, f in calls.items()})
        )
        *theirs, each, whole = (time / len(frames) for time in times.values())
        figures = seconds, min(theirs), each, min(theirs) / each, whole, min(theirs) / whole
        rows.append([path.stem, *(f"{figure:.3g}" for figure in figures)])
    header = ["", "load and compile, s", "ONNX Runtime"]
    header += ["a call for each", "ratio", "one call for all", "ratio"]
    measure.table("ONNX models, for each frame", header, rows)
