"""Names the tensors whose rounding costs a quantized model the most accuracy."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnjax.tflite._data.feeding import Feeding
from nnjax.tflite._data.ports import FilePorts
from nnjax.tflite._format.graph import FileTensor, Key
from nnjax.tflite._load import floats
from nnjax.tflite._load.model import Model
from nnjax.tflite._quantize.calibration import reach_of
from nnjax.tflite._quantize.comparison import relative
from nnjax.tflite._quantize.effects import Cause, Effects, ranked
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.sample import Sample
from nnjax.tflite._quantize.simulation import Simulation

_COUNT = 5  # how many causes to name
_NOTABLE_ZEROS = 0.05  # the report remarks on a tensor if this fraction of it rounds to zero


class Loss(NamedTuple):
    """One line of the report: a tensor, and the error that its rounding causes."""

    relative: float  # the relative RMS error of the outputs or, without data, of the weights
    name: str
    type: str
    remark: str = ""


def of_plan(plan: Plan, effects: Effects) -> list[Loss]:
    """Returns the worst causes in an integer model, each with the error that it alone gives."""
    causes = itertools.islice(effects.ranked(plan), _COUNT)
    return [Loss(error**0.5, *_described(plan, effects, cause)) for error, cause in causes if error]


def _described(plan: Plan, effects: Effects, cause: Cause) -> tuple[str, str, str]:
    """Returns the name, the type and the remark of a cause's `Loss`."""
    if cause in effects.products:
        return _of_weights(plan.file.tensor(cause), effects.rounded[cause], "int8")
    sites = effects.sites[cause]
    site = max(sites, key=lambda site: effects.grid(plan, site).step)
    step, low, high = effects.grid(plan, site)
    type = "int8" if high - low < 300 * step else "int16"
    members = (key for key, group in plan.groups.of.items() if group == cause)
    # A group is named after a port or a state, or else after the tensor that sets its range.
    ports = (name for (_, name), key in effects.ports.items() if plan.groups.of[key] == cause)
    source = max(members, key=lambda key: _importance(plan, key))
    name = next(ports, plan.file.tensor(source).name)
    remarks = [f"steps of {step:.3g}"]
    if (histogram := plan.histograms.get(cause)) is not None:
        if (zeros := histogram.share_below(step / 2)) >= _NOTABLE_ZEROS:
            remarks.append(f"{zeros:.0%} of its values round to zero")
        if (top := reach_of((low, high))) < 0.99 * (reach := reach_of(plan.full_spans[cause])):
            remarks.append(f"clipped at {top:.3g} of {reach:.3g}")
    if any(join.output == cause for join in plan.groups.joins):
        remarks.append("it packs parts of different sizes")
    return name, type, ", ".join(remarks)


def _importance(plan: Plan, key: Key) -> tuple[bool, bool, float]:
    writer = plan.file.graphs[key[0]].writers.get(key[1])
    is_state = writer is not None and writer.kind == "READ_VARIABLE"
    return is_state, key in plan.calibration.histograms, reach_of(plan.ranges.get(key, (0, 0)))


def _of_weights(tensor: FileTensor, rounded: np.ndarray, type: str) -> tuple[str, str, str]:
    zeros = np.mean((rounded == 0) & (tensor.data != 0))
    remark = f", {zeros:.0%} of which round to zero" * bool(zeros >= _NOTABLE_ZEROS)
    return tensor.name, type, f"weights{remark}"


def of_weights(
    model: Model, small: Model, feeding: Feeding[FilePorts], sample: Sample | None
) -> list[Loss]:
    """Returns the worst causes in a float16 or hybrid model.

    With a sample of data, a tensor's loss is the simulated error of the outputs. Without one, it is
    the relative error of the weights themselves.
    """
    runner = model._runner
    changed = dict(_changed_weights(model, small))

    def own_error(causes: list[Cause]) -> float:
        pairs = ((np.asarray(runner.file.tensor(key).data), changed[key][0]) for key in causes)
        return max(relative(np.square(b - a).sum(), np.square(a).sum()) ** 2 for a, b in pairs)

    def effect(causes: list[Cause]) -> float:
        return simulation.error({}, {key: changed[key][0] for key in causes})

    if sample is not None:
        tensors = (t for graph in runner.file.graphs for t in graph.tensors if t.data is None)
        size = sum(math.prod(tensor.shape) for tensor in tensors) + 100 * sample.frame_size
        simulation = Simulation(runner, feeding, sample, feeding.pairs, (), size)
    causes = itertools.islice(ranked([*changed], own_error if sample is None else effect), _COUNT)
    return [
        Loss(error**0.5, *_of_weights(runner.file.tensor(key), *changed[key]))
        for error, key in causes
        if error
    ]


def _changed_weights(model: Model, small: Model) -> Iterator[tuple[Key, tuple[np.ndarray, str]]]:
    """Yields the key of each float32 weight tensor, with its values and type in the small model.

    Tensors are matched by name and shape. Among several matches, the closest in value is taken.
    """
    forms: dict[tuple[str, tuple[int, ...]], list[tuple[np.ndarray, str]]] = {}
    for weight in small._runner.weights.values():
        values = floats.real(weight.tensor, weight.stored)
        forms.setdefault((weight.tensor.name, values.shape), []).append(
            (values, weight.tensor.type)
        )
    for weight in model._runner.weights.values():
        found = forms.get((weight.tensor.name, weight.stored.shape))
        if found and weight.tensor.type == "float32":
            exact = weight.stored
            yield weight.key, min(found, key=lambda form: np.square(form[0] - exact).sum())
