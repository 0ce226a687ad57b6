"""Running a float model on data, and measuring each of its tensors on the way."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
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
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.links import keys
from nnjax.tflite._load.model import fitted_inputs, info_of
from nnjax.tflite._load.program import Program
from nnjax.tflite._quantize import forms

# By a tensor's key. An LSTM's output also has (key, "c") for its cell and (key, gate) for the sums.
Ranges = Mapping[Hashable, tuple[float, float]]
Statistic = Callable[[Any, Array], Array | None]  # two numbers, of a tensor's name and values


def ranges(program: Program, data: Any) -> Ranges:
    """The lowest and highest value of each float tensor, and zero."""

    def extremes(_: Any, x: Array) -> Array:
        return jnp.stack([-x.min(initial=0), x.max(initial=0)])

    found = measure(program, data, extremes, jnp.maximum)
    for key, pair in found.items():
        if np.isnan(pair).any() and isinstance(key[0], int):
            raise not_finite(program.file.tensor(key))
    return {key: (-float(low), float(high)) for key, (low, high) in found.items()}


def not_finite(tensor: FileTensor) -> ValueError:
    name = checks.printable(tensor.name)
    return ValueError(f"its tensor '{name}' reaches NaN or infinity on the data.")


def measure(
    program: Program, data: Any, statistic: Statistic, combine: Callable[[Array, Array], Array]
) -> dict[Any, np.ndarray]:
    """Combines a statistic of each tensor over all steps and invocations, starting from zeros."""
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
            if operation.name.startswith(forms.LSTM):
                for name, x in _inside_lstm(operation, values).items():
                    note((graph.origins[operation.outputs[0]], name), x)

        main = program.file.graphs[program.index]
        for key, x in zip(keys(program.index, main.inputs), inputs, strict=True):
            note(key, x)
        with observed(observe):
            _, state = program(weights, inputs, state)
        return state, reference[...]

    weights = jax.device_put(program.stored_weights())
    totals, count = jnp.zeros((tensors, 2), jnp.float32), 0  # an LSTM has more weights than parts
    for stream in streams(program, data):
        state = None
        for inputs in stream:
            state, totals = jax.block_until_ready(invoke(weights, inputs, state or None, totals))
            count += 1
    if not count:
        raise ValueError("the data is empty.")
    return dict(zip(places, np.asarray(totals), strict=False))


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


def streams(program: Program, data: Any) -> Iterator[Iterator[list[Array]]]:
    """Each yields the checked inputs of its invocations."""
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping):
        raise TypeError(f"data must yield tuples of inputs, got {checks.describe(data)}.")
    needed = {name: info_of(tensor) for name, tensor in program.inputs.items()}

    def checked(where: str, entry: Any) -> list[Array]:
        given = entry if isinstance(entry, tuple) else (entry,)
        try:
            inputs = fitted_inputs(needed, given, {})
        except (ValueError, TypeError) as error:
            raise ValueError(f"{where} does not fit: {error}") from None
        for name, x in zip(needed, inputs, strict=True):
            if not np.isfinite(np.asarray(x)).all():
                raise ValueError(f"{where} holds NaN or infinity in the input {name!r}.")
        return inputs

    for i, entry in enumerate(data):
        if isinstance(entry, list):
            yield (checked(f"data[{i}][{j}]", frame) for j, frame in enumerate(entry))
        else:
            yield iter([checked(f"data[{i}]", entry)])
