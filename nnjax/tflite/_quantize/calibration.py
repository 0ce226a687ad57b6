"""Running a float model on data, and measuring each of its tensors on the way."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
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
from nnjax.tflite._format.kinds import MOVING
from nnjax.tflite._format.links import keys
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import forms, histogram, moments
from nnjax.tflite._quantize.histogram import Histogram
from nnjax.tflite._quantize.sample import Sample

# By a tensor's key. An LSTM's output also has (key, "c") for its cell and (key, gate) for the sums.
# A dense layer's output has (key, "rows") for its sums if each row's largest weight were 1.
Ranges = Mapping[Hashable, tuple[float, float]]

# A state can grow without bound along windows that were never meant to follow each other. So they
# widen a range at most this much, which leaves the windows themselves ten bits of int16.
_MOST_GROWTH = 16


class Calibration(NamedTuple):
    """All that one reading of the data has shown."""

    program: Program
    feeding: Feeding[FilePorts]
    ranges: Ranges  # each includes zero
    histograms: Mapping[Key, Histogram]  # of the tensors for which `is_source` holds
    moments: Mapping[Key, np.ndarray]  # by the key of the weights
    sample: Sample
    size: float  # how many numbers an invocation computes, on average
    always_ends: bool  # false if the values decide when a loop ends, so that clipping could hang it


class _Totals(NamedTuple):
    extremes: Any  # for each name, how far its values reach below and above zero
    counts: Any  # for each source, its histogram
    moments: dict[Key, Any]


def reach_of(span: tuple[float, float]) -> float:
    """The largest size within a range."""
    return max(map(abs, span))


def is_source(file: File, key: Key) -> bool:
    """Whether values are rounded into a tensor, and not just moved there."""
    writer = file.graphs[key[0]].writers.get(key[1])
    return writer is None or writer.kind not in (*MOVING, *STRUCTURAL)


def calibrate(program: Program, frames: Iterable[Frame]) -> Calibration:
    feeding, meter, sample = Feeding(FilePorts(program)), _Meter(program), Sample()
    weights, invoke = jax.device_put(program.stored_weights()), jax.jit(meter, donate_argnums=0)
    fresh = jax.device_put(program.first_state(weights))
    totals, calls = dict[str, _Totals](), collections.Counter[str]()

    def step(reading: str, inputs: list[np.ndarray], state: Any) -> Any:
        if reading not in totals:
            totals[reading], calls[reading] = meter.zeros(), 0
        totals[reading], results = invoke(totals[reading], weights, inputs, state or fresh)
        calls[reading] += 1
        return results

    players, fed = dict[str, Player](), feeding.pairs
    for reading, frame, pairs in feeding.invocations(frames):
        if not fed.items() <= feeding.pairs.items():  # an input has turned out to be no state
            totals.pop(STREAM, None)
        fed = feeding.pairs
        if reading not in players:
            players[reading] = Player(program, functools.partial(step, reading))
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
    ranges = dict(_ranges(program.file, meter.names, np.max([*extremes.values()], 0)))
    _, counts, sums = jax.tree.map(lambda *parts: sum(map(np.float64, parts)), *totals.values())
    histograms = dict(zip(meter.sources, map(Histogram, counts), strict=False))
    size = counts.sum() / calls.total()
    return Calibration(program, feeding, ranges, histograms, sums, sample, size, meter.always_ends)


def _ranges(file: File, names: Iterable[Any], extremes: np.ndarray) -> Iterator[Any]:
    for name, (below, above) in zip(names, extremes.tolist(), strict=False):
        if np.isnan([below, above]).any() and isinstance(name[0], int):
            raise not_finite(file.tensor(name))
        yield name, (-below, above)


def not_finite(tensor: FileTensor) -> ValueError:
    name = checks.printable(tensor.name)
    return ValueError(f"its tensor '{name}' reaches NaN or infinity on the data.")


class _Meter:
    """One invocation of the model, which adds to the totals."""

    def __init__(self, program: Program) -> None:
        self._program, self._file = program, program.file
        self._shapes = moments.shapes(program.file)
        # The row of each in the totals, which it gets when it is first traced.
        self.names, self.sources = dict[Any, int](), dict[Key, int]()
        self.always_ends = True

    def zeros(self) -> _Totals:
        tensors = [(g, i) for g, c in enumerate(self._file.graphs) for i in range(len(c.tensors))]
        computed = [key for key in tensors if self._file.tensor(key).data is None]
        sources = sum(is_source(self._file, key) for key in computed)
        return _Totals(
            np.zeros((2 * len(tensors), 2), np.float32),  # with room for what is inside operators
            np.zeros((sources, histogram.BINS), np.float32),
            {key: np.zeros(shape, np.float32) for key, shape in self._shapes.items()},
        )

    def __call__(self, totals: _Totals, weights: Any, inputs: Any, state: Any) -> Any:
        counts = jnp.zeros(totals.counts.size, jnp.int32)  # float32 could not count far in ones
        references = jax.tree.map(jax.new_ref, totals._replace(counts=counts))
        # A graph's tensors are noted all at once, which takes far fewer kernels.
        pending = collections.defaultdict[int, dict[Any, Array]](dict)

        def observe(graph: Graph, operation: Operation, values: Values) -> None:
            pending[id(graph)] |= self._inspect(references, graph, operation, values)
            if operation is graph.operations[-1]:
                self._note(references, pending.pop(id(graph)))

        main = self._file.graphs[self._program.index]
        self._note(
            references, dict(zip(keys(self._program.index, main.inputs), inputs, strict=True))
        )
        with observed(observe):
            results = self._program(weights, inputs, state)
        new = jax.tree.map(jax.freeze, references)
        counts = totals.counts + new.counts.reshape(totals.counts.shape).astype(jnp.float32)
        return new._replace(counts=counts), results

    def _inspect(
        self, totals: _Totals, graph: Graph, operation: Operation, values: Values
    ) -> dict[Any, Any]:
        """Adds to the moments, and returns the arrays whose ranges are wanted, by their names."""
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

    def _note(self, totals: _Totals, arrays: Mapping[Any, Any]) -> None:
        floats = {name: jnp.ravel(x) for name, x in arrays.items() if x.dtype == np.float32}
        if not floats:
            return
        by_size = collections.defaultdict[int, list[Any]](list)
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
    x, weights = (jnp.asarray(values[i]) for i in operation.inputs[:2] if i is not None)
    sums = jnp.matmul(x.reshape(-1, weights.shape[1]), weights.T, precision="highest")
    return sums / jnp.maximum(abs(weights).max(1), 1e-20)[None]


def _inside_lstm(operation: Operation, values: Values) -> dict[str, Array]:
    """At each step, the largest |c|, and a bound on each gate's sum."""
    x, *tensors = (Tensor("an operand", None if i is None else values[i]) for i in operation.inputs)
    options = dict(operation.options)
    p: Any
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
