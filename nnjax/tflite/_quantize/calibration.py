"""Running a float model on data, and measuring each of its tensors on the way."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.lstm import LSTMState, by_gate
from nnjax._graph.graph import Graph, Operation
from nnjax._graph.lowering import Values, observed
from nnjax._graph.operators import lstm
from nnjax._graph.tensor import Tensor
from nnjax._sequence.operators import lstm_cell, scan
from nnjax.tflite._data.feeding import ALONE, STREAM, Feeding
from nnjax.tflite._data.player import Player
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.links import keys
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import forms

# By a tensor's key. An LSTM's output also has (key, "c") for its cell and (key, gate) for the sums.
# A dense layer's output has (key, "rows") for its sums if each row's largest weight were 1.
Ranges = Mapping[Hashable, tuple[float, float]]
Statistic = Callable[[Any, Array], Array | None]  # two numbers, of a tensor's name and values

# A state can grow without bound along windows that were never meant to follow each other. So they
# widen a range at most this much, which leaves the windows themselves ten bits of int16.
_MOST_GROWTH = 16


def ranges(program: Program, feeding: Feeding[FilePorts], frames: Iterable[Frame]) -> Ranges:
    """The lowest and highest value of each float tensor, and zero."""

    def extremes(_: Any, x: Array) -> Array:
        return jnp.stack([-x.min(initial=0), x.max(initial=0)])

    names, readings = measure(program, feeding, frames, extremes, jnp.maximum)
    feeding.check()
    if feeding.ports.takes_windows and feeding.is_all_ambiguous:
        most = _MOST_GROWTH * readings[ALONE].max(1, keepdims=True)
        readings[STREAM] = np.fmin(readings[STREAM], most)
    found = dict(zip(names, np.max([*readings.values()], 0), strict=False))
    for key, pair in found.items():
        if np.isnan(pair).any() and isinstance(key[0], int):
            raise not_finite(program.file.tensor(key))
    return {key: (-float(low), float(high)) for key, (low, high) in found.items()}


def not_finite(tensor: FileTensor) -> ValueError:
    name = checks.printable(tensor.name)
    return ValueError(f"its tensor '{name}' reaches NaN or infinity on the data.")


def measure(
    program: Program,
    feeding: Feeding[FilePorts],
    frames: Iterable[Frame],
    statistic: Statistic,
    combine: Callable[[Array, Array], Array],
) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Combines a statistic of each tensor over all steps and invocations, starting from zeros.

    Returns the tensors' names, and for each reading of the data an array with a row for each.
    """
    places: dict[Any, int] = {}
    tensors = sum(len(graph.tensors) for graph in program.file.graphs)

    @jax.jit
    def invoke(weights: Any, inputs: Any, state: Any, totals: Array) -> tuple[Any, Array]:
        reference = jax.new_ref(totals)

        def note(key: Any, x: Any) -> None:
            wanted = key is not None and x.dtype == np.float32
            if wanted and (pair := statistic(key, jnp.asarray(x))) is not None:
                place = places.setdefault(key, len(places))
                reference[place] = combine(reference[place], pair)

        def observe(graph: Graph, operation: Operation, values: Values) -> None:
            for index in operation.outputs:
                note(graph.origins[index], values[index])
            if operation.name.startswith("FULLY_CONNECTED"):
                sums = _normalized_sums(operation, values)
                note((graph.origins[operation.outputs[0]], "rows"), sums)
            if operation.name.startswith(forms.LSTM):
                for name, x in _inside_lstm(operation, values).items():
                    note((graph.origins[operation.outputs[0]], name), x)

        main = program.file.graphs[program.index]
        for key, x in zip(keys(program.index, main.inputs), inputs, strict=True):
            note(key, x)
        with observed(observe):
            results = program(weights, inputs, state)
        return results, reference[...]

    weights = jax.device_put(program.stored_weights())
    zeros = jnp.zeros((2 * tensors, 2), jnp.float32)  # with room for what is inside operators
    totals: dict[str, Array] = {}

    def step(reading: str, inputs: list[np.ndarray], state: Any) -> Any:
        results, totals[reading] = invoke(
            weights, inputs, state or None, totals.get(reading, zeros)
        )
        return results

    players, fed = dict[str, Player](), feeding.pairs
    for reading, frame, pairs in feeding.invocations(frames):
        if not fed.items() <= feeding.pairs.items():  # an input has turned out to be no state
            totals.pop(STREAM, None)
        fed = feeding.pairs
        if reading not in players:
            players[reading] = Player(program, functools.partial(step, reading))
        players[reading](frame, pairs)
    return list(places), jax.device_get(totals)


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
