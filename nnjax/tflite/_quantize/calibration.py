"""Calibration: runs the float model on the data, and collects statistics of its tensors.

The statistics are ranges (for the scales), histograms (for clipping) and the second moments of each
product's inputs (for rounding its weights). They are accumulated inside the compiled model, so the
intermediate tensors are never returned.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._base.types import AnyArray, PyTree
from nnjax._cells.lstm import LSTMState, by_gate
from nnjax._graph.graph import Graph, Operation
from nnjax._graph.lowering import Values, observed
from nnjax._graph.operators import control, lstm
from nnjax._graph.tensor import Tensor
from nnjax._sequence.operators import lstm_cell, scan
from nnjax.tflite._data.feeding import ALONE, STREAM, Feeding
from nnjax.tflite._data.player import Player
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._format.links import keys
from nnjax.tflite._load.runner import Runner
from nnjax.tflite._quantize import forms, histogram, moments
from nnjax.tflite._quantize.histogram import Histogram
from nnjax.tflite._quantize.sample import Sample
from nnjax.tflite._targets.operators import MOVING, STRUCTURAL

# What a range is measured for: a tensor, or a value inside the operator that writes that tensor.
# - (key, "c") is an LSTM's cell state, and (key, gate) a gate's sum before layer normalization.
# - (key, "rows") is a dense layer's sums, with each row of weights scaled to a largest value of 1.
Name = Key | tuple[Key, str]
Ranges = Mapping[Name, tuple[float, float]]

# If independent windows are run as one stream, a state can grow without bound. So a range that is
# measured that way is capped at this multiple of the range from fresh states. That leaves ten bits
# of int16 for the windows themselves.
_MOST_GROWTH = 16


class Calibration(NamedTuple):
    """The statistics from one pass over the data."""

    runner: Runner
    feeding: Feeding[FilePorts]
    ranges: Ranges  # each includes zero
    histograms: Mapping[Key, Histogram]  # of the tensors for which `is_source` holds
    moments: Mapping[Key, np.ndarray]  # by the key of the weights
    sample: Sample
    size: float  # how many numbers an invocation computes, on average
    always_ends: bool  # false if a loop's exit depends on floats, so that clipping could hang it


class _Totals(NamedTuple):
    """The running statistics. Each leaf is an array, or a mutable `jax.Ref` while `_Meter` runs."""

    extremes: Any  # [names, 2]: the negated minimum and the maximum, both at least zero
    counts: Any  # [sources, bins]: the histograms
    moments: dict[Key, Any]


_Results = tuple[tuple[Array, ...], PyTree]  # an invocation's outputs, and its new state


def reach_of(span: tuple[float, float]) -> float:
    """Returns the largest absolute value in a range."""
    return max(map(abs, span))


def is_source(file: File, key: Key) -> bool:
    """Whether a tensor's values originate there, as opposed to being copied from another tensor."""
    writer = file.graphs[key[0]].writers.get(key[1])
    return writer is None or writer.kind not in (*MOVING, *STRUCTURAL)


def calibrate(runner: Runner, frames: Iterable[Frame]) -> Calibration:
    """Runs the model on the frames in each way that `Feeding` reads them, and merges the ranges."""
    feeding = Feeding(FilePorts(runner))
    meter = _Meter(runner)
    sample = Sample()
    weights = jax.device_put(runner.stored_weights())
    invoke = jax.jit(meter, donate_argnums=0)
    fresh = jax.device_put(runner.first_state(weights))
    totals, calls = dict[str, _Totals](), collections.Counter[str]()  # by reading

    def step(reading: str, inputs: list[np.ndarray], state: PyTree) -> _Results:
        if reading not in totals:
            totals[reading], calls[reading] = meter.zeros(), 0
        totals[reading], results = invoke(totals[reading], weights, inputs, state or fresh)
        calls[reading] += 1
        return results

    players = dict[str, Player]()
    fed = feeding.pairs
    for reading, frame, pairs in feeding.invocations(frames):
        # If a guessed pair of a state input and output proves wrong, the stream so far was fed
        # wrong values, so drop its statistics.
        if not fed.items() <= feeding.pairs.items():
            totals.pop(STREAM, None)
        fed = feeding.pairs
        if reading not in players:
            players[reading] = Player(runner, functools.partial(step, reading))
        players[reading](frame, pairs)
        if reading == STREAM:
            sample.add(frame)
    feeding.check()

    totals = jax.device_get(totals)
    extremes = {reading: found.extremes for reading, found in totals.items()}
    if feeding.holds_windows and ALONE in totals:
        most = _MOST_GROWTH * extremes[ALONE].max(1, keepdims=True)
        extremes[STREAM] = np.fmin(extremes[STREAM], most)
        del totals[STREAM], calls[STREAM]
    ranges = dict(_ranges(runner.file, meter.names, np.max([*extremes.values()], 0)))
    _, counts, sums = jax.tree.map(lambda *parts: sum(map(np.float64, parts)), *totals.values())
    histograms = dict(zip(meter.sources, map(Histogram, counts), strict=False))
    size = counts.sum() / calls.total()
    return Calibration(runner, feeding, ranges, histograms, sums, sample, size, meter.always_ends)


def _ranges(
    file: File, names: Iterable[Name], extremes: np.ndarray
) -> Iterator[tuple[Name, tuple[float, float]]]:
    for name, (below, above) in zip(names, extremes.tolist(), strict=False):
        if np.isnan([below, above]).any() and isinstance(name[0], int):
            raise not_finite(file.tensor(name))
        yield name, (-below, above)


def not_finite(tensor: FileTensor) -> ValueError:
    name = checks.printable(tensor.name)
    return ValueError(f"its tensor '{name}' reaches NaN or infinity on the data.")


class _Meter:
    """The model, instrumented so that each invocation also updates the totals."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._file = runner, runner.file
        self._shapes = moments.shapes(runner.file)
        # Rows in the totals are assigned when a value is first traced.
        self.names = dict[Name, int]()  # rows of `extremes`
        self.sources = dict[Key, int]()  # rows of `counts`
        self.always_ends = True

    def zeros(self) -> _Totals:
        tensors = [(g, i) for g, c in enumerate(self._file.graphs) for i in range(len(c.tensors))]
        computed = [key for key in tensors if self._file.tensor(key).data is None]
        sources = sum(is_source(self._file, key) for key in computed)
        return _Totals(
            np.zeros((2 * len(tensors), 2), np.float32),  # spare rows for values inside operators
            np.zeros((sources, histogram.BINS), np.float32),
            {key: np.zeros(shape, np.float32) for key, shape in self._shapes.items()},
        )

    def __call__(
        self, totals: _Totals, weights: PyTree, inputs: list[Array], state: PyTree
    ) -> tuple[_Totals, _Results]:
        # One invocation counts in int32, since adding 1 to a float32 has no effect from 2**24 on.
        counts = jnp.zeros(totals.counts.size, jnp.int32)
        references = jax.tree.map(jax.new_ref, totals._replace(counts=counts))
        # A subgraph's tensors are measured together at its end, which takes far fewer XLA kernels.
        pending = collections.defaultdict[int, dict[Name, Array]](dict)

        def observe(graph: Graph, operation: Operation, values: Values) -> None:
            pending[id(graph)] |= self._inspect(references, graph, operation, values)
            if operation is graph.operations[-1]:
                self._record(references, pending.pop(id(graph)))

        main = self._file.graphs[self._runner.index]
        self._record(
            references, dict(zip(keys(self._runner.index, main.inputs), inputs, strict=True))
        )
        with observed(observe):
            results = self._runner(weights, inputs, state)
        new = jax.tree.map(jax.freeze, references)
        counts = totals.counts + new.counts.reshape(totals.counts.shape).astype(jnp.float32)
        return new._replace(counts=counts), results

    def _inspect(
        self, totals: _Totals, graph: Graph, operation: Operation, values: Values
    ) -> dict[Name, Array]:
        """Adds an operation's inputs to the moments, and returns the arrays to measure, by name."""
        found = {graph.origins[index]: values[index] for index in operation.outputs}
        found.pop(None, None)
        if operation.operator is control.while_loop:
            options = dict(operation.options)
            deciding = (
                operation.inputs[i] for i in control.counters(options["cond"], options["body"])
            )
            self.always_ends &= all(values[i].dtype.kind != "f" for i in deciding if i is not None)
        key = graph.origins[operation.outputs[0]]
        op = self._file.graphs[key[0]].writers.get(key[1]) if key else None
        if op is None or not (measured := moments.measured(op)):
            return found
        for index, x in zip(measured, moments.rows(op, operation, values), strict=True):
            if (total := totals.moments.get((key[0], index))) is not None:
                groups, size, _ = total.shape
                total[...] += moments.of_rows(x.reshape(-1, groups, size - 1))
        if op.kind == "FULLY_CONNECTED":
            found[key, "rows"] = _normalized_sums(operation, values)
        elif op.kind == forms.LSTM:
            found |= {(key, name): x for name, x in _inside_lstm(operation, values).items()}
        return found

    def _record(self, totals: _Totals, arrays: Mapping[Name, AnyArray]) -> None:
        """Adds the float arrays to the ranges, and those that are sources to the histograms."""
        floats = {name: jnp.ravel(x) for name, x in arrays.items() if x.dtype == np.float32}
        if not floats:
            return
        by_size = collections.defaultdict[int, list[Name]](list)
        for name, x in floats.items():
            by_size[x.size].append(name)
        stacks = [jnp.stack([floats[name] for name in names]) for names in by_size.values()]
        extremes = [jnp.stack([-x.min(1, initial=0), x.max(1, initial=0)], 1) for x in stacks]
        names = itertools.chain(*by_size.values())
        rows = np.array([self.names.setdefault(name, len(self.names)) for name in names], np.int32)
        totals.extremes[rows] = jnp.maximum(totals.extremes[rows], jnp.concatenate(extremes))
        counted = {
            self.sources.setdefault(name, len(self.sources)): x
            for name, x in floats.items()
            if isinstance(name[0], int) and is_source(self._file, name)
        }
        if counted:
            sizes = np.array([x.size for x in counted.values()])
            starts = np.array([*counted], np.int32) * histogram.BINS
            places = np.repeat(starts, sizes) + histogram.bins(jnp.concatenate([*counted.values()]))
            totals.counts[...] = totals.counts[...].at[places].add(1)


def _normalized_sums(operation: Operation, values: Values) -> Array:
    """Returns a dense layer's sums without bias, each divided by its row's largest |weight|."""
    x, weights = (jnp.asarray(values[i]) for i in operation.inputs[:2] if i is not None)
    sums = jnp.matmul(x.reshape(-1, weights.shape[1]), weights.T, precision="highest")
    return sums / jnp.maximum(abs(weights).max(1), 1e-20)[None]


def _inside_lstm(operation: Operation, values: Values) -> dict[str, Array]:
    """Runs a fused LSTM again, and returns the values inside it at each time step.

    "c" is the absolute cell state. With layer normalization, each gate's letter also maps to a
    bound on the absolute value of that gate's sum before it is normalized.
    """
    x, *tensors = (Tensor("an operand", None if i is None else values[i]) for i in operation.inputs)
    options = dict(operation.options)
    p: Any  # `LSTMParams`, whose weights are plain arrays in a float model
    p, state = lstm.parameters(x, *tensors, **options)

    def cell(x: Array, state: LSTMState) -> tuple[dict[str, Array], LSTMState]:
        _, after = lstm_cell(p, x, state)
        found = {"c": abs(after.c)}
        if p.layer_norm_weights is not None:
            sums = abs(jnp.matmul(p.input_weights, x)) + abs(
                jnp.matmul(p.recurrent_weights, state.h)
            )
            peepholes = by_gate(p.peephole_weights, "ifo", p.units)
            for gate, z in by_gate(sums, "ifgo", p.units).items():
                found[gate] = z + abs(
                    peepholes.get(gate, 0) * jnp.maximum(found["c"], abs(state.c))
                )
        return found, after

    return scan(cell, x.array, state, time_major=options["time_major"])[0]
