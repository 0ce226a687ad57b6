"""The range of values that each group's codes must span."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File, Key
from nnjax.tflite._format.kinds import MOVING, PRODUCTS
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Ranges, not_finite
from nnjax.tflite._quantize.groups import Computation, Group, Groups

Span = tuple[float, float]

FINEST = 2**-10  # a result's range is at least this fraction of its inputs'
_LINEAR = "ABS", "ADD", "LEAKY_RELU", "MEAN", "RELU", "SUB", "SUM"
_LARGEST_CELL = 64  # as in the fused LSTM. It is far beyond where the cell's tanh saturates.
_MASKED = 16  # a logit that is so far below all others has no share in a softmax


def is_source(file: File, key: Key) -> bool:
    """Whether values are rounded into a tensor, and not just moved there."""
    writer = file.graphs[key[0]].writers.get(key[1])
    return writer is None or writer.kind not in (*MOVING, *STRUCTURAL)


def spans(file: File, groups: Groups, ranges: Ranges) -> dict[Group, Span]:
    found = dict.fromkeys(groups.of.values(), (0.0, 0.0))
    for key, group in groups.of.items():
        found[group] = _hull(found[group], ranges.get(key) or _of_constant(file, key))
    for group, (low, high) in _of_interest(file, groups, ranges).items():
        found[group] = max(found[group][0], low), min(found[group][1], high)
    for group in _lstm_cells(file, groups):
        found[group] = max(found[group][0], -_LARGEST_CELL), min(found[group][1], _LARGEST_CELL)
    for key, group in groups.of.items():
        if not np.isfinite(found[group]).all() and not np.isfinite(ranges.get(key, 0)).all():
            raise not_finite(file.tensor(key))
    for computation in groups.computations:
        _fit_to_operator(file, computation, found)
    return found


def _hull(a: Span, b: Span) -> Span:
    return min(a[0], b[0]), max(a[1], b[1])


def _of_constant(file: File, key: Key) -> Span:
    """A constant that is only copied or selected adds no range: calibration sees what is used."""
    tensor, readers = file.tensor(key), file.graphs[key[0]].readers.get(key[1], ())
    if (
        tensor.data is None
        or tensor.type != "float32"
        or all(op.kind in MOVING for op, _ in readers)
    ):
        return 0, 0
    if not np.isfinite(tensor.data).all():
        raise ValueError(f"its constant '{printable(tensor.name)}' is not finite.")
    return float(tensor.data.min()), float(tensor.data.max())


def _of_interest(file: File, groups: Groups, ranges: Ranges) -> dict[Group, Span]:
    """Beyond these bounds, nothing that reads a group can tell values apart."""
    everything, found, lowest = (-math.inf, math.inf), dict[Group, Span](), dict[Group, float]()
    for key, group in groups.of.items():
        if key in ranges and is_source(file, key):
            lowest[group] = min(lowest.get(group, 0), ranges[key][0])
    found |= {groups.of[key]: everything for key in keys(0, file.graphs[0].outputs)}
    for g, op in operators_of(file):
        read = op.inputs + op.outputs * (op.kind == forms.LSTM)
        for group in map(groups.of.__getitem__, keys(g, () if op.kind in MOVING else read)):
            span = forms.SATURATION.get(op.kind, everything)
            if op.kind in forms.SOFTMAXES:  # below that lies only a mask's huge constant
                span = lowest.get(group, -math.inf) - _MASKED, math.inf
            found[group] = _hull(found.get(group, (0, 0)), span)
    return found


def _lstm_cells(file: File, groups: Groups) -> Iterator[Group]:
    """Yields c and f * c of each state `c = f * c + ...` of which only the tanh is used.

    Along a stream such a state can grow without bound, and its small values are those that matter.
    """
    readers = collections.defaultdict[Group, list[Computation]](list)
    for computation in groups.computations:
        for group in computation.inputs:
            readers[group].append(computation)
    states = {key for pair in groups.state_pairs for key in pair}
    shown = {groups.of[key] for key in keys(0, file.graphs[0].outputs) if key not in states}
    for c in groups.carried - shown:
        if {reader.op.kind for reader in readers[c]} != {"MUL", "TANH"}:
            continue
        kept = [reader.output for reader in readers[c] if reader.op.kind == "MUL"]
        if all([(r.op.kind, r.output) for r in readers[term]] == [("ADD", c)] for term in kept):
            yield from (c, *kept)


def _fit_to_operator(file: File, computation: Computation, found: dict[Group, Span]) -> None:
    """A runtime may abort, or compute noise, where a scale is far finer than its neighbours."""
    _, op, inputs, output = computation
    reaches = [max(map(abs, found[group])) or 1 for group in inputs]
    low, high = found[output]
    if op.kind in ("LOGISTIC", "TANH", *forms.SOFTMAXES):
        found[inputs[0]] = _hull(found[inputs[0]], (-FINEST, FINEST))
    elif op.kind == "RSQRT":  # the largest result is that of the smallest input above zero
        found[output] = low, min(high, (reaches[0] / 2**14) ** -0.5)
    elif op.kind == "CAST" and max(-low, high) >= 2**15:
        name = printable(file.tensor((computation.graph, op.inputs[0])).name)
        raise ValueError(
            f"a CAST reads '{name}', whose integers exceed int16. Pass them as floats."
        )
    elif op.kind in (*_LINEAR, *PRODUCTS, "BATCH_MATMUL", "MUL"):
        least = FINEST * (max(reaches) if op.kind in _LINEAR else math.prod(reaches[:2]))
        found[output] = (low, high) if high - low >= least else _hull((low, high), (-least, least))
