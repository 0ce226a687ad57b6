"""The sections that compare nnjax with other libraries."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import custom_cells
import jax
import jax.numpy as jnp
import jax_peers
import measure
import native_peers
import numpy as np
from jax import Array
from measure import Bench, Call, Shape, agreeing, installed, is_untrained

import nnjax

KEY = jax.random.key(0)


def sequence(params: Any, x: Array) -> Array:
    """Runs one layer of any kind over a time-major x, and returns its outputs."""
    return nnjax.stack([params], x, time_major=True)[0]


def exported(params: Any, x: Array) -> bytes:
    """Returns the bytes of a .tflite file that computes `sequence`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.tflite"
        nnjax.tflite.export(path, functools.partial(sequence, params), x)
        return path.read_bytes()


def _one_cell(name: str, init: Callable[..., Any], bench: Bench) -> None:
    def calls(shape: Shape, train: bool) -> dict[str, Call]:
        p, x = init(KEY, shape.inputs, shape.units), shape.data()
        if name == "RNN":  # make it contractive, so that rounding differences die away
            p = p.replace(recurrent_weights=0.9 * p.recurrent_weights)
        wrap = measure.training if train else measure.forward
        found = {"nnjax": wrap(sequence, p, x)}
        if installed("flax"):
            found["Flax"] = wrap(*jax_peers.flax(p), x)
        if name == "LSTM" and installed("equinox"):
            found["Equinox"] = wrap(*jax_peers.equinox(p), x)
        if installed("torch"):
            found["PyTorch"] = native_peers.pytorch([p], x, train=train)
        if not train and measure.on_cpu() and installed("onnx", "onnxruntime"):
            found["ONNX Runtime"] = native_peers.onnx_runtime(p, x)
        return found if train else agreeing(found)

    def operations(shape: Shape, train: bool) -> int:
        """Counts the floating-point operations of the matrix products.

        Training adds the products for the gradients of h and of both matrices.
        """
        p = jax.eval_shape(lambda: init(KEY, shape.inputs, shape.units))
        weights = (1 + train) * p.input_weights.size + (1 + 2 * train) * p.recurrent_weights.size
        return 2 * shape.time * shape.batch * weights

    for title, train in (f"{name} forward", False), (f"{name} training", True):
        cases = ((shape, calls(shape, train)) for shape in bench.shapes)
        groups = ["Flax", "Equinox"], ["PyTorch", "ONNX Runtime"]
        bench.compare(
            title, cases, *groups, operations=[operations(s, train) for s in bench.shapes]
        )


lstm = functools.partial(_one_cell, "LSTM", nnjax.init_lstm)
gru = functools.partial(_one_cell, "GRU", nnjax.init_gru)
rnn = functools.partial(_one_cell, "RNN", nnjax.init_rnn)


def padded_stack(bench: Bench) -> None:
    def ours(layers: Any, x: Array, lengths: Array) -> Array:
        return nnjax.stack(layers, x, lengths=lengths, time_major=True)[0]

    def calls(shape: Shape, train: bool) -> dict[str, Call]:
        keys = iter(jax.random.split(KEY, 4))
        layers = [
            tuple(nnjax.init_lstm(next(keys), width, shape.units) for _ in range(2))
            for width in (shape.inputs, 2 * shape.units)
        ]
        lengths = jax.random.randint(KEY, (shape.batch,), -(-shape.time // 2), shape.time + 1)
        wrap, x = measure.training if train else measure.forward, shape.data()
        found = {"nnjax": wrap(ours, layers, x, lengths)}
        if installed("flax"):
            found["Flax"] = wrap(*jax_peers.flax_bidirectional(layers), x, lengths)
        if installed("torch"):
            found["PyTorch"] = native_peers.pytorch(layers, x, lengths, train=train)
        return found if train else agreeing(found)

    for title, train in ("forward", False), ("training", True):
        cases = ((shape, calls(shape, train)) for shape in bench.shapes)
        bench.compare(f"Padded two-layer BiLSTM {title}", cases, ["Flax"], ["PyTorch"])


def own_cell(bench: Bench) -> None:
    cell = custom_cells.CELLS["sLSTM"]

    def calls(shape: Shape, wrap: Any) -> dict[str, Call]:
        state = (jnp.zeros((shape.batch, shape.units)),) * cell.states

        def ours(p: Any, x: Array) -> Array:
            return nnjax.scan(functools.partial(cell.step, p), x, state, time_major=True)[0]

        def plain(p: Any, x: Array) -> Array:
            step = jax.vmap(functools.partial(cell.step, p))
            return jax.lax.scan(lambda state, x: step(x, state)[::-1], state, x)[1]

        p, x = custom_cells.init_weights(KEY, cell, shape.inputs, shape.units), shape.data()
        found = {"nnjax": wrap(ours, p, x), "lax.scan": wrap(plain, p, x)}
        return agreeing(found) if wrap is measure.forward else found

    for wrap in measure.forward, measure.training:
        cases = ((shape, calls(shape, wrap)) for shape in bench.shapes)
        bench.compare(f"A user's sLSTM {wrap.__name__}", cases, ["lax.scan"])


def hybrid(bench: Bench) -> None:
    def calls(shape: Shape) -> dict[str, Call]:
        p, x = nnjax.init_lstm(KEY, shape.inputs, shape.units), shape.data()
        q = nnjax.quantize(p)
        found = {"nnjax": measure.forward(sequence, q, x)}
        if installed("ai_edge_litert"):
            found["LiteRT"] = native_peers.litert(exported(q, x), x)
        return agreeing(found, 2 / 127) | {"our float": measure.forward(sequence, p, x)}

    cases = ((shape, calls(shape)) for shape in bench.shapes)
    bench.compare("Hybrid LSTM forward", cases, ["LiteRT"], ["our float"])


def top_k(bench: Bench) -> None:
    def calls(dtype: str) -> dict[str, Call]:
        rng, shape = np.random.default_rng(0), (64, 32000)
        x = (
            rng.normal(size=shape)
            if "float" in dtype
            else rng.integers(np.iinfo(dtype).max, size=shape)
        )
        ours = measure.forward(lambda x: nnjax.top_k(x, 10), jnp.asarray(x.astype(dtype)))
        theirs = native_peers.to_torch(x.astype(dtype))
        found = {
            "nnjax": lambda: ours()[0],
            "PyTorch": lambda: native_peers.waited_for(theirs.topk(10)[0]),
        }
        return agreeing(found, 0)

    if installed("torch"):
        cases = ((dtype, calls(dtype)) for dtype in ("float32", "float16", "uint8", "int32"))
        bench.compare("top_k", cases, ["PyTorch"])


def speaker_model(bench: Bench) -> None:
    if not installed("ai_edge_litert", "flax", "matplotlib", "optax", "sktime", "tqdm"):
        return
    import optax
    import speakers
    import vowels

    split, optimizer = jax.device_put(vowels.load()[0]), optax.adam(1e-2)
    ours = speakers.init_model(KEY)
    flax, weights = jax_peers.flax_bidirectional([(ours["fw"], ours["bw"])], time_major=False)
    theirs = {"lstm": weights, "head": ours["head"], "bias": ours["bias"]}

    def flax_logits(model: Any, x: Array, lengths: Array) -> Array:
        mean = flax(model["lstm"], x, lengths).sum(1) / lengths[:, None]
        return mean @ model["head"] + model["bias"]

    def loss_after(forward: Any, model: Any) -> Call:
        step, state = speakers.make_step(forward, optimizer), optimizer.init(model)
        return lambda: step(model, state, split)[2]

    calls = {"nnjax": loss_after(speakers.logits, ours), "Flax": loss_after(flax_logits, theirs)}
    bench.compare("Speaker example", [("training step", agreeing(calls))], ["Flax"])


def tflite_models(bench: Bench) -> None:
    if bench.models is None or not installed("ai_edge_litert"):
        return
    rows, rng = [], np.random.default_rng(0)
    for path in sorted(bench.models.rglob("*.tflite")):
        if is_untrained(path):
            continue
        start = time.perf_counter()
        try:
            model = nnjax.tflite.load(path)
        except ValueError:
            print(f"Left out, as it does not load: {path.name}")
            continue
        batch = [
            rng.uniform(0, 2, (64, *(size or 1 for size in info.shape))).astype(info.dtype)
            for info in model.inputs.values()
        ]

        first, f = [jnp.asarray(x[0]) for x in batch], functools.partial(model, model.params)
        one = functools.partial(jax.jit(f), *first)
        jax.block_until_ready(one())
        seconds = time.perf_counter() - start
        calls = {"nnjax": one, "LiteRT": native_peers.litert(path.read_bytes(), *first)}
        # Quantized models are not compared here, since LiteRT's default kernels round in their own
        # ways. The tests compare those models with its reference kernels.
        has_codes = any(weight.dtype.kind != "f" for weight in model.params.values())
        if not has_codes and "hybrid" not in path.name:
            agreeing(calls | {"nnjax": lambda one=one: one()[0][0]}, 1e-3)
        calls["batch"] = functools.partial(jax.jit(jax.vmap(f)), *jax.device_put(batch))
        ours, theirs, many = bench.race(calls).values()
        figures = seconds, theirs, ours, many / 64, 64 * theirs / many
        rows.append([path.stem, *(f"{figure:.3g}" for figure in figures)])
    header = ["", "load and compile, s", "LiteRT", "one call", "each of 64", "batch over LiteRT"]
    measure.table(".tflite models", header, rows)
