"""Trains an LSTM and a GRU to tell nine speakers apart as they speak, for a microcontroller.

Each is exported with its state, quantized to int8, and fed one frame at a time to LiteRT and to
TFLite Micro. The int8 models are also written as C, which runs on an emulated Cortex-M4 if its
tools are installed. It needs the examples and micro extras.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import c_runner
import jax
import jax.numpy as jnp
import numpy as np
import vowels
from ai_edge_litert.interpreter import Interpreter
from jax import Array
from speakers import Model, accuracy, train
from tflite_micro.python.tflite_micro import runtime

import nnjax

UNITS = 48
CELLS = {"lstm": nnjax.init_lstm, "gru": nnjax.init_gru}

# Runs a file on one utterance's frames, and returns the scores after the last frame.
Runtime = Callable[[Path, np.ndarray], np.ndarray]


def init_model(init_cell: Callable[..., Any], key: Array) -> Model:
    cell_key, head_key = jax.random.split(key)
    return {
        "layers": [init_cell(cell_key, vowels.FEATURES, UNITS)],
        "head": jax.nn.initializers.lecun_normal()(head_key, (UNITS, vowels.SPEAKERS)),
        "bias": jnp.zeros(vowels.SPEAKERS),
    }


def logits(model: Model, x: Array, lengths: Array) -> Array:
    """Returns the scores after each utterance's last frame. Training runs whole utterances."""
    y, _ = nnjax.stack(model["layers"], x, lengths=lengths)
    return y[jnp.arange(len(y)), lengths - 1] @ model["head"] + model["bias"]


def export(model: Model, path: Path) -> None:
    """Exports one step of the model. The file keeps the state from one frame to the next."""

    def step(frame: Array, state: Any) -> tuple[dict[str, Array], Any]:
        y, state = nnjax.step(model["layers"], frame, state)
        return {"logits": y @ model["head"] + model["bias"]}, state

    frame, state = jnp.zeros((1, vowels.FEATURES)), nnjax.zero_state(model["layers"], 1)
    nnjax.tflite.export(path, step, frame, state=state, target="micro")


def in_litert(path: Path, frames: np.ndarray) -> np.ndarray:
    run = Interpreter(str(path)).get_signature_runner()  # a new one starts from the initial state
    return [run(frame=frame)["logits"] for frame in frames][-1]


def each_in_micro(path: Path, frames: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the scores after each frame, from TFLite Micro."""
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**16)
    for frame in frames:
        interpreter.set_input(frame, 0)
        interpreter.invoke()
        yield np.array(interpreter.get_output(0))


def in_micro(path: Path, frames: np.ndarray) -> np.ndarray:
    return [*each_in_micro(path, frames)][-1]


def in_nnjax(model: nnjax.tflite.Model) -> Runtime:
    def run(_: Path, frames: np.ndarray) -> np.ndarray:
        state = None
        for frame in frames:
            (scores,), state = model(model.params, frame, state=state)
        return np.asarray(scores)

    return run


def arena_bytes(path: Path) -> int:
    """Returns the bytes that Micro allocates for a model here. A 32-bit device needs fewer.

    Micro only prints this figure, so it is captured from the standard error stream.
    """
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**16)
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(2)) as stderr:
        os.dup2(log.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(stderr.fileno(), 2)
        log.seek(0)
        return int(re.findall(rb"Arena allocation total (\d+)", log.read())[0])


def utterances(split: vowels.Split) -> list[np.ndarray]:
    """Returns each utterance without its padding, as `[frames, 1, FEATURES]`."""
    return [x[:length, None] for x, length in zip(split.x, split.lengths, strict=True)]


def inputs_for(model: nnjax.tflite.Model, split: vowels.Split) -> list[np.ndarray]:
    """Returns the utterances in the model's input type: quantized, if the model takes int8."""
    info = model.inputs["frame"]
    if not info.scale:
        return utterances(split)
    steps = (x / info.scale + info.zero_point for x in utterances(split))
    return [np.int8(x.round().clip(-128, 127)) for x in steps]


def report_c(path: Path, split: vowels.Split) -> None:
    """Writes the file's model as C, and compares every frame's output with Micro's."""
    model, source = nnjax.tflite.load(path, target="micro"), path.with_suffix(".c")
    nnjax.c.export(source, model)
    if not c_runner.has_cortex_m4():
        print(f"Wrote {source.name}. To run it, install gcc-arm-none-eabi and qemu-system-arm.")
        return
    inputs = inputs_for(model, split)
    run = c_runner.on_cortex_m4(source, [x for frames in inputs for x in (None, *frames[:, None])])
    micro = np.array([y for frames in inputs for y in each_in_micro(path, frames)])
    wrong = np.count_nonzero(np.array(run.outputs)[:, 0] != micro)
    print(
        f"{source.name} on a Cortex-M4: {wrong} of {micro.size:,} codes differ from Micro's. "
        f"It takes {run.instructions:,} instructions for a frame, {run.code_bytes:,} bytes of code "
        f"and {run.state_bytes + run.stack_bytes:,} of RAM."
    )


def report(path: Path, split: vowels.Split) -> None:
    """Prints one file's row of the table: its accuracy in each runtime, and its sizes."""
    model = nnjax.tflite.load(path, target="micro")
    inputs = inputs_for(model, split)
    ours, litert, micro = (
        np.concatenate([run(path, frames) for frames in inputs])
        for run in (in_nnjax(model), in_litert, in_micro)
    )
    print(
        f"{path.name:22}",
        *(f"{accuracy(scores, split):8.1%}" for scores in (ours, litert, micro)),
        f"{abs(np.float32(ours) - micro).max():17.2g}",
        f"{path.stat().st_size:7,} {arena_bytes(path):7,}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=".", help="the folder to write to")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    arguments = parser.parse_args()
    arguments.models.mkdir(parents=True, exist_ok=True)

    training, test = vowels.load()
    for name, init_cell in CELLS.items():
        model = init_model(init_cell, jax.random.key(arguments.seed))
        model, _ = train(model, training, forward=logits)
        whole, small = (arguments.models / f"{name}_{form}.tflite" for form in ("float", "int8"))
        export(model, whole)
        # Calibrate on whole utterances, so that the state takes the values that it has in use.
        streams = ([(frame,) for frame in frames] for frames in utterances(training))
        quantized = nnjax.tflite.quantize(nnjax.tflite.load(whole), streams, target="micro")
        quantized.save(small, quantized.params)

        scores = logits(model, test.x, test.lengths)
        print(f"\nThe {name.upper()} in JAX: {accuracy(scores, test):.1%}")
        print(f"{'file':22}    nnjax   LiteRT    Micro   nnjax off Micro   bytes   arena")
        report(whole, test)
        report(small, test)
        report_c(small, test)


if __name__ == "__main__":
    main()
