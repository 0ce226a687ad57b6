"""How far a quantized model is from its float one, and where the accuracy went."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.links import keys
from nnjax.tflite._load import floats
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.weights import find_weights
from nnjax.tflite._quantize import calibration
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding
from nnjax.tflite._quantize.spans import is_source


class OutputError(NamedTuple):
    largest: float
    rms: float
    relative: float  # to the RMS of the float output


class Loss(NamedTuple):
    relative: float  # the RMS of a tensor's own rounding error, over that of its values
    name: str
    tensor: FileTensor


def output_errors(model: Model, small: Model, data: Iterable[Any]) -> dict[str, OutputError]:
    totals = {name: np.zeros(4) for name in model.outputs}
    for stream in calibration.streams(model._program, data):
        state = small_state = None
        for inputs in stream:
            exact, state = model(model.params, *inputs, state=state)
            given = map(_encoded, small._program.inputs.values(), map(np.asarray, inputs))
            rounded, small_state = small(small.params, *given, state=small_state)
            pairs = zip(exact, rounded, small._program.outputs.values(), strict=True)
            for total, (wanted, b, tensor) in zip(totals.values(), pairs, strict=True):
                a = np.asarray(wanted, np.float64)
                gaps = abs(floats.real(tensor, np.asarray(b)) - a)
                total[:3] += a.size, np.square(gaps).sum(), np.square(a).sum()
                total[3] = max(total[3], gaps.max(initial=0))
    return {
        name: OutputError(largest, (error / max(count, 1)) ** 0.5, _ratio(error, signal))
        for name, (count, error, signal, largest) in totals.items()
    }


def _encoded(tensor: FileTensor, x: np.ndarray) -> np.ndarray:
    if tensor.quantization is None:
        return x
    return Encoding(tensor.type, tensor.quantization).codes(x).astype(tensor.dtype)


def _ratio(error: float, signal: float) -> float:
    return float(error / signal) ** 0.5 if signal else 0.0


def losses(model: Model, small: Model, plan: Plan | None, data: Iterable[Any]) -> list[Loss]:
    """Of each tensor on its own, the largest first. So they show causes, and not consequences."""
    found = _of_weights(model, small, plan)
    if plan is not None:
        found += _of_activations(plan, data)
    return sorted(found, key=lambda loss: -loss.relative)


def _of_weights(model: Model, small: Model, plan: Plan | None) -> list[Loss]:
    originals: dict[Any, list[np.ndarray]] = {}
    for weight in find_weights(plan.file if plan else model._program.file).values():
        values = weight.parameter()
        originals.setdefault((weight.tensor.name, values.shape), []).append(values)
    found = []
    for name, weight in small._program.weights.items():
        values = floats.real(weight.tensor, weight.stored)
        ratios = [
            _ratio(np.square(values - original).sum(), np.square(original).sum())
            for original in originals.get((weight.tensor.name, values.shape), ())
        ]
        found += [Loss(min(ratios), name, weight.tensor)] if ratios else []
    return found


def _of_activations(plan: Plan, data: Iterable[Any]) -> list[Loss]:
    """In the coarsest form that each is rounded to."""
    coarsest = {key: plan.stored(key) for key in plan.groups.of if is_source(plan.file, key)}
    for g, op, *_ in plan.groups.computations:
        for key in keys(g, op.inputs):
            if (form := plan.for_reader(key, plan.type_of(g, op))).scale > plan.stored(key).scale:
                coarsest[key] = form

    def squares(key: Any, x: Array) -> Array | None:
        if key not in coarsest:
            return None
        encoding, x = coarsest[key], x.clip(*plan.span(key))
        steps = encoding.codes(x) - encoding.quantization.zero_point
        return jnp.stack([jnp.square(steps * encoding.scale - x).sum(), jnp.square(x).sum()])

    sums = calibration.measure(plan.program, data, squares, jnp.add)
    tensors = {key: coarsest[key].applied(plan.file.tensor(key)) for key in sums}
    return [Loss(_ratio(*pair), tensors[key].name, tensors[key]) for key, pair in sums.items()]
