"""How far a quantized model is from its float one, and where the accuracy went."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax.tflite._data.feeding import ALONE, AS_GIVEN, STREAM, Feeding
from nnjax.tflite._data.pairs import Pairs
from nnjax.tflite._data.player import Player
from nnjax.tflite._data.ports import FilePorts, Frame
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.links import keys
from nnjax.tflite._load import floats
from nnjax.tflite._load.model import Model
from nnjax.tflite._load.weights import find_weights
from nnjax.tflite._quantize import calibration
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.spans import is_source


class OutputError(NamedTuple):
    largest: float
    rms: float
    relative: float  # to the RMS of the float output


class Loss(NamedTuple):
    relative: float  # the RMS of a tensor's own rounding error, over that of its values
    name: str
    tensor: FileTensor


def output_errors(
    model: Model,
    small: Model,
    feeding: Feeding[FilePorts],
    frames: Iterable[Frame],
    recorded: Pairs,
) -> dict[str, dict[str, OutputError]]:
    """For each reading of the data, by the output's name. Each model carries its own state.

    The inputs in `recorded` are fed back too, where the data holds the float model's last output.
    """

    @functools.cache
    def player(_reading: str, m: Model) -> Player:
        return Player(m._program, lambda inputs, state: m(m.params, *inputs, state=state))

    totals = collections.defaultdict[tuple[str, str], np.ndarray](lambda: np.zeros(4))
    for reading, frame, pairs in feeding.invocations(frames):
        if reading == AS_GIVEN:
            continue
        last = player(reading, model).outputs
        pairs = pairs | {
            i: o for i, o in recorded.items() if _same(frame.inputs.get(i), last.get(o))
        }
        exact, rounded = (player(reading, m)(frame, pairs) for m in (model, small))
        for (name, wanted), (key, tensor) in zip(
            exact.items(), small._program.outputs.items(), strict=True
        ):
            a, total = np.asarray(wanted, np.float64), totals[reading, name]
            gaps = abs(floats.real(tensor, rounded[key]) - a)
            total[:3] += a.size, np.square(gaps).sum(), np.square(a).sum()
            total[3] = max(total[3], gaps.max(initial=0))
    return {
        reading: {name: _error(*totals[reading, name]) for name in model.outputs}
        for reading in (STREAM, ALONE)
        if any(reading == key[0] for key in totals)
    }


def _same(given: np.ndarray | None, computed: np.ndarray | None) -> bool:
    if given is None or computed is None or given.size != computed.size:
        return False
    return np.allclose(given.ravel(), computed.ravel(), 1e-3, 1e-4)


def _error(count: float, error: float, signal: float, largest: float) -> OutputError:
    return OutputError(largest, (error / max(count, 1)) ** 0.5, _ratio(error, signal))


def _ratio(error: float, signal: float) -> float:
    return float(error / signal) ** 0.5 if signal else 0.0


def losses(model: Model, small: Model, plan: Plan | None, frames: Iterable[Frame]) -> list[Loss]:
    """Of each tensor on its own, the largest first. So they show causes, and not consequences."""
    found = _of_weights(model, small, plan)
    if plan is not None:
        found += _of_activations(plan, frames)
    return sorted(found, key=lambda loss: -loss.relative)


def _of_weights(model: Model, small: Model, plan: Plan | None) -> list[Loss]:
    originals: dict[Any, list[np.ndarray]] = {}
    for weight in find_weights(plan.file if plan else model._program.file).values():
        values = weight.parameter()
        originals.setdefault((weight.tensor.name, values.shape), []).append(values)
    found = []
    for name, weight in small._program.weights.items():
        values = floats.real(weight.tensor, weight.stored) * weight.factors
        ratios = [
            _ratio(np.square(values - original).sum(), np.square(original).sum())
            for original in originals.get((weight.tensor.name, values.shape), ())
        ]
        found += [Loss(min(ratios), name, weight.tensor)] if ratios else []
    return found


def _of_activations(plan: Plan, frames: Iterable[Frame]) -> list[Loss]:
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

    names, readings = calibration.measure(plan.program, plan.feeding, frames, squares, jnp.add)
    sums = dict(zip(names, readings[STREAM], strict=False))
    tensors = {key: coarsest[key].applied(plan.file.tensor(key)) for key in sums}
    return [Loss(_ratio(*pair), tensors[key].name, tensors[key]) for key, pair in sums.items()]
