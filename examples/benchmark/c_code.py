"""Times the C that nnjax writes: on an emulated Cortex-M4, and on this machine beside LiteRT."""

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import c_runner
import jax
import jax.numpy as jnp
import measure
import numpy as np
from audio import STREAMS, samples_of
from measure import Bench, Call

import nnjax

INPUTS, UNITS, FRAMES = 40, 64, 50


def cell_models(folder: Path) -> Iterator[tuple[str, nnjax.tflite.Model]]:
    """Yields a title and a model for one streaming step of an LSTM or a GRU, in each form.

    The forms are those that `export` and `quantize` write by default for each runtime.
    """
    streams = np.random.default_rng(0).normal(size=(4, FRAMES, 1, 1, INPUTS)).astype(np.float32)
    data, path = [[*map(tuple, frames)] for frames in streams], folder / "model.tflite"

    def reloaded(model: nnjax.tflite.Model, target: str) -> nnjax.tflite.Model:
        model.save(path, model.params)
        return nnjax.tflite.load(path, target=target)

    for cell, init in ("LSTM", nnjax.init_lstm), ("GRU", nnjax.init_gru):
        layers = [init(jax.random.key(0), INPUTS, UNITS)]
        x, state = jnp.zeros((1, INPUTS)), nnjax.zero_state(layers, 1)
        nnjax.tflite.export(path, lambda x, s, p=layers: nnjax.step(p, x, s), x, state=state)
        model = nnjax.tflite.load(path)
        yield f"{cell}, float", model
        yield f"{cell}, int8", reloaded(nnjax.tflite.quantize(model, data, target="micro"), "micro")
        for_litert = nnjax.tflite.quantize(model, data)
        if cell == "LSTM":
            yield "LSTM, int8, fused", reloaded(for_litert, "micro")
        yield f"{cell}, int8, as in LiteRT", reloaded(for_litert, "litert")


def on_cortex_m4(_: Bench) -> None:
    if not measure.installed("ai_edge_litert"):
        return
    if not c_runner.has_cortex_m4():
        print("\nLeft out, as they are not installed: arm-none-eabi-gcc and qemu-system-arm")
        return
    rows, rng = [], np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        for title, model in cell_models(Path(folder)):
            nnjax.c.export(source := Path(folder) / "model.c", model)
            (x,) = model.inputs.values()
            frames = rng.normal(size=(FRAMES, 1, *x.shape))
            frames = (frames / x.scale + x.zero_point).clip(-128, 127) if x.scale else frames
            portable, with_dsp = (
                c_runner.on_cortex_m4(source, frames, *flags)
                for flags in (["-DNNJAX_PORTABLE"], [])
            )
            code = max(portable.code_bytes, with_dsp.code_bytes)
            ram = portable.state_bytes + max(portable.stack_bytes, with_dsp.stack_bytes)
            figures = portable.instructions, with_dsp.instructions, code, ram
            rows.append([title, *(f"{figure:,}" for figure in figures)])
    header = ["", "instructions, portable", "with DSP", "code, bytes", "state and stack, bytes"]
    measure.table(f"One frame of {INPUTS} inputs and {UNITS} units on a Cortex-M4", header, rows)


def against_litert(bench: Bench) -> None:
    """Times the C and LiteRT. Python calls both, on one thread, with the inputs in place."""
    if bench.models is None or not measure.installed("ai_edge_litert"):
        return
    rows, ratios = [], []
    for path in sorted([*bench.models.rglob("*.tflite"), *bench.models.rglob("*.onnx")]):
        if measure.is_untrained(path) or (path.suffix == ".onnx" and path.stem not in STREAMS):
            continue
        with tempfile.TemporaryDirectory() as folder:
            model, inputs, file = _loaded(path, Path(folder))
            start = time.perf_counter()
            nnjax.c.export(source := Path(folder) / "model.c", model, *inputs)
            written = time.perf_counter()
            ours = _compiled(source, inputs)
            seconds = written - start, time.perf_counter() - written
            times = bench.race({"C": ours, "LiteRT": _in_litert(file, inputs)})
        ratios.append(times["LiteRT"] / times["C"])
        rows.append([path.name, *(f"{x:.3g}" for x in (*seconds, *times.values(), ratios[-1]))])
    if rows:
        rows.append(["geometric mean", *[""] * 4, f"{statistics.geometric_mean(ratios):.3g}"])
        header = ["", "export, s", "compile, s", "C", "LiteRT", "C's speed over LiteRT's"]
        measure.table("A frame in C, at -O3 -march=native", header, rows)


def _loaded(path: Path, folder: Path) -> tuple[Any, list[np.ndarray], Path]:
    """Returns the model, its inputs, and a file for LiteRT, which for ONNX is a conversion."""
    if path.suffix == ".tflite":
        model, rng = nnjax.tflite.load(path), np.random.default_rng(0)
        infos = model.inputs.values()
        inputs = [rng.uniform(0, 2, [n or 1 for n in i.shape]).astype(i.dtype) for i in infos]
        return model, inputs, path
    stream, file = STREAMS[path.stem], folder / "model.tflite"
    frame = stream.frames(samples_of(path.with_name("speech.wav")))[40]
    onnx = nnjax.onnx.load(path, state=stream.state, constants=stream.constants)
    state = jax.tree.map(np.zeros_like, onnx(onnx.params, frame)[1])
    nnjax.tflite.export(file, lambda x, s: onnx(onnx.params, x, state=s), frame, state=state)
    return onnx, [frame], file


def _compiled(source: Path, inputs: list[np.ndarray]) -> Call:
    library = source.with_suffix(".so")
    flags = "-O3", "-march=native", "-shared", "-fPIC"
    subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
    name, _, outputs = c_runner.interface(source)
    state = np.zeros(c_runner.state_bytes(source) // 8 + 1, np.int64)
    arrays = [state, *inputs, *(np.zeros(port.shape, port.dtype) for port in outputs)]
    pointers = [a.ctypes.data_as(ctypes.c_void_p) for a in arrays]  # each keeps its array alive
    functions = ctypes.CDLL(str(library))
    functions[f"{name}_reset"](pointers[0])
    run = functions[f"{name}_run"]
    run.restype = None
    return lambda: run(*pointers)


def _in_litert(path: Path, inputs: list[np.ndarray]) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], x)
    return interpreter.invoke
