"""The sections that measure nnjax alone: the cost of its options, of compiling and of export."""

import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import native_peers
import numpy as np
from against_peers import KEY, exported, sequence
from jax import Array
from measure import Bench, Call, Shape, agreeing, forward, gradient, installed, table, training

import nnjax
from nnjax import nnapi


def padded(p: Any, x: Array, lengths: Array) -> Array:
    return nnjax.lstm(p, x, lengths=lengths, time_major=True)[0]


def spread_lengths(shape: Shape) -> Array:
    """Returns a length for each row, spread evenly from 1 to T and shuffled."""
    middles = (np.arange(shape.batch) + 0.5) / shape.batch
    return jax.random.permutation(KEY, np.ceil(middles * shape.time).astype(np.int32))


def as_scan(p: Any, x: Array) -> Array:
    with nnjax.implementation("scan"):
        return sequence(p, x)


def variants(bench: Bench) -> None:
    def calls(shape: Shape, wrap: Any) -> dict[str, Call]:
        init = functools.partial(nnjax.init_lstm, KEY, shape.inputs, shape.units)
        p, x = init(), shape.data()
        found = {
            "plain": wrap(sequence, p, x),
            "layer norm": wrap(sequence, init(layer_norm=True), x),
            "peepholes": wrap(sequence, init(peephole=True), x),
            "projected to half": wrap(sequence, init(projection=-(-shape.units // 2)), x),
            "vmap over the batch": wrap(jax.vmap(sequence, (None, 1), 1), p, x),
        }
        found["batch-major"] = wrap(lambda p, x: nnjax.lstm(p, x)[0], p, x.swapaxes(0, 1))
        found["lengths spread evenly from 1 to T"] = wrap(padded, p, x, spread_lengths(shape))
        found['implementation("scan")'] = wrap(as_scan, p, x)
        for policy in "float32", "relaxed", "float16", "bfloat16":
            found[f"{policy} policy"] = wrap(nnjax.with_policy(sequence, policy), p, x)
        if wrap is forward:
            step = forward(nnjax.step, [p], x[0], nnjax.zero_state([p], shape.batch))
            found["one streaming step"] = step
        return found

    for wrap in forward, training:
        times = [bench.race(calls(shape, wrap)) for shape in bench.shapes]
        rows = []
        for name in list(times[0])[1:]:
            steps = [s.time if "step" in name else 1 for s in bench.shapes]
            ratios = [n * t[name] / t["plain"] for n, t in zip(steps, times, strict=True)]
            rows.append([name, *(f"{r:.2f}" for r in (*ratios, statistics.geometric_mean(ratios)))])
        title = f"LSTM {wrap.__name__}: time for each step, over the plain cell's"
        table(title, ["", *map(str, bench.shapes), "geometric mean"], rows)


def _compiled(f: Any, *arguments: Any) -> tuple[Call, float, Any]:
    """Compiles `f`. Returns a call of it, the seconds that took, and XLA's memory analysis."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(f).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    return functools.partial(compiled, *arguments), seconds, compiled.memory_analysis()


def scale(bench: Bench) -> None:
    for title, f in ("forward", sequence), ("training", gradient(sequence)):
        rows = []
        for shape in bench.shapes:
            p = nnjax.init_lstm(KEY, shape.inputs, shape.units)
            call, seconds, memory = _compiled(f, p, shape.data())
            peak = sum(
                getattr(memory, f"{k}_size_in_bytes") for k in ("argument", "output", "temp")
            )
            usual, *larger = bench.race(
                {
                    "usual": call,
                    "long": forward(f, p, shape._replace(time=10 * shape.time).data()),
                    "wide": forward(f, p, shape._replace(batch=10 * shape.batch).data()),
                }
            ).values()
            growth = (f"{t / usual:.1f}" for t in larger)
            rows.append([str(shape), f"{seconds:.2f}", f"{peak / 2**20:.1f}", *growth])
        header = ["", "compile, s", "peak MiB", "time at 10 x T", "time at 10 x batch"]
        table(f"LSTM {title}: compiling, memory and growth", header, rows)


def checkpoint(bench: Bench) -> None:
    shape = Shape(4096, 16, 32, 128)
    p, x = nnjax.init_lstm(KEY, shape.inputs, shape.units), shape.data()

    def last(checkpoint: int | None, p: Any, x: Array) -> Array:
        return nnjax.lstm(p, x, time_major=True, checkpoint=checkpoint)[1].h

    built = {str(n): _compiled(gradient(functools.partial(last, n)), p, x) for n in (None, 64)}
    times = bench.race({name: call for name, (call, _, _) in built.items()})
    rows = [
        [name, f"{times[name]:.0f}", f"{memory.temp_size_in_bytes / 2**20:.1f}"]
        for name, (_, _, memory) in built.items()
    ]
    title = f"Training at {shape}, with a loss on the last state"
    table(title, ["checkpoint", "time", "temporary MiB"], rows)


def _nnapi_lstm(p: nnjax.LSTMParams, x: Array, state: nnjax.LSTMState) -> Call:
    model, kinds = nnapi.Model(), nnapi.OperandCode

    def constant(value: Any, kind: Any = kinds.TENSOR_FLOAT32) -> int:
        model.set_operand_value(index := model.add_operand(kind, np.shape(value)), value)
        return index

    given = [model.add_operand(kinds.TENSOR_FLOAT32, a.shape) for a in (x, *state)]
    w, r, b = (jnp.split(a, 4) for a in (p.input_weights, p.recurrent_weights, p.bias))
    inputs = [given[0], *map(constant, [*w, *r, None, None, None, *b, None, None]), *given[1:]]
    inputs += [constant(4, kinds.INT32), *(constant(0.0, kinds.FLOAT32) for _ in range(2))]
    inputs += [constant(True, kinds.BOOL), *map(constant, [None] * 4)]
    outputs = [model.add_operand(kinds.TENSOR_FLOAT32) for _ in range(3)]
    model.add_operation(nnapi.OperationCode.UNIDIRECTIONAL_SEQUENCE_LSTM, inputs, outputs)
    model.identify_inputs_and_outputs(given, outputs)
    model.finish()
    compilation = nnapi.Compilation(model)
    compilation.finish()

    def execute() -> Any:
        execution = nnapi.Execution(compilation)
        for position, value in enumerate((x, *state)):
            execution.set_input(position, value)
        return execution.compute()[0]

    return execute


def nnapi_overhead(bench: Bench) -> None:
    direct = nnjax.with_policy(functools.partial(nnjax.lstm, time_major=True), "float32")
    rows = []
    # Short sequences, so that the noise in their time does not hide the overhead.
    for shape in (shape._replace(time=2) for shape in bench.shapes):
        p, x = nnjax.init_lstm(KEY, shape.inputs, shape.units), shape.data()
        state = nnjax.zero_state(p, shape.batch)
        call = forward(direct, p, x, state)
        calls = {"direct": lambda call=call: call()[0], "NNAPI": _nnapi_lstm(p, x, state)}
        first, second = bench.race(agreeing(calls)).values()
        rows.append([str(shape), f"{first:.3f}", f"{second:.3f}", f"{second - first:+.3f}"])
    table("A new NNAPI execution", ["", "jitted nnjax.lstm", "execution", "difference"], rows)


def export(bench: Bench) -> None:
    if not installed("ai_edge_litert"):
        return
    x, rows = Shape(100, 1, 256, 512).data(), []
    for name, init in {"LSTM": nnjax.init_lstm, "GRU": nnjax.init_gru}.items():
        p = init(KEY, 256, 512)
        for form, params in {"float": p, "hybrid": nnjax.quantize(p)}.items():
            jax.clear_caches()
            start = time.perf_counter()
            content = exported(params, x)
            seconds = time.perf_counter() - start
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
            (run,) = bench.race({"LiteRT": native_peers.litert(content, x)}).values()
            extra = f"{len(content) / size - 1:.2%}"
            rows.append([f"{name}, {form}", f"{seconds:.2f}", f"{size:,}", extra, f"{run:.1f}"])
    table("Export", ["", "export, s", "weights, bytes", "file is larger by", "in LiteRT"], rows)
