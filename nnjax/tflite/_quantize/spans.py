"""Finds each group's span: the range of real values that its encoding must cover.

A span starts as the calibrated range. It is narrowed to the values that its readers can tell apart,
clipped if the plan says so, and then adjusted to what the runtimes' kernels need.
"""

import collections
import math
from collections.abc import Iterator, Mapping

import numpy as np

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import Ranges, is_source, not_finite, reach_of
from nnjax.tflite._quantize.groups import Computation, Group, Groups
from nnjax.tflite._targets.operators import MOVING, PRODUCTS

Span = tuple[float, float]

FINEST = 2**-10  # a result's range is at least this fraction of its inputs'
_LINEAR = "ABS", "ADD", "LEAKY_RELU", "MEAN", "RELU", "SUB", "SUM"
# The limit on an unfused LSTM's cell state, as in the fused operator. Its tanh saturates far
# sooner.
_LARGEST_CELL = 64
_MASKED = 16  # a logit this far below all the others contributes nothing to a softmax


def spans(file: File, groups: Groups, ranges: Ranges) -> dict[Group, Span]:
    """Returns each group's calibrated range, cut to the values that its readers can tell apart."""
    found = dict.fromkeys(groups.of.values(), (0.0, 0.0))
    for key, group in groups.of.items():
        found[group] = _hull(found[group], ranges.get(key) or _of_constant(file, key))
    for group, bounds in _bounds_of_interest(file, groups, ranges, found).items():
        found[group] = _intersection(found[group], bounds)
    for group in _lstm_cells(file, groups):
        found[group] = _intersection(found[group], (-_LARGEST_CELL, _LARGEST_CELL))
    for key, group in groups.of.items():
        if not np.isfinite(found[group]).all() and not np.isfinite(ranges.get(key, 0)).all():
            raise not_finite(file.tensor(key))
    return found


def limited(
    file: File, groups: Groups, full: Mapping[Group, Span], limits: Mapping[Group, float]
) -> dict[Group, Span]:
    """Returns the spans, clipped to ±limit where one is given, and adjusted for the operators."""
    found = {**full, **{group: _intersection(full[group], (-r, r)) for group, r in limits.items()}}
    for computation in groups.computations:
        _fit_to_operator(file, groups, computation, found)
    return found


def _intersection(a: Span, b: Span) -> Span:
    return max(a[0], b[0]), min(a[1], b[1])


def _hull(a: Span, b: Span) -> Span:
    return min(a[0], b[0]), max(a[1], b[1])


def _of_constant(file: File, key: Key) -> Span:
    """Returns the range of a float constant, or (0, 0) for any other tensor.

    A constant that is only copied or selected also gives (0, 0), since calibration measures the
    values that are actually used where they arrive.
    """
    tensor = file.tensor(key)
    readers = file.graphs[key[0]].readers.get(key[1], ())
    if (
        tensor.data is None
        or tensor.type != "float32"
        or all(op.kind in MOVING for op, _ in readers)
    ):
        return 0, 0
    if not np.isfinite(tensor.data).all():
        raise ValueError(f"its constant '{printable(tensor.name)}' is not finite.")
    return float(tensor.data.min()), float(tensor.data.max())


def _bounds_of_interest(
    file: File, groups: Groups, ranges: Ranges, measured: Mapping[Group, Span]
) -> dict[Group, Span]:
    """Returns the bounds beyond which nothing that reads a group can tell its values apart.

    A group that only a sigmoid reads gets ±8. An ADD passes its result's bounds on to its larger
    term: in `sigmoid(a + b)` with b in [-1, 1], a gets ±9.
    """
    everything = -math.inf, math.inf
    found = dict[Group, Span]()
    lowest = dict[Group, float]()  # the lowest computed value, which leaves out selected constants
    for key, group in groups.of.items():
        if key in ranges and is_source(file, key):
            lowest[group] = min(lowest.get(group, 0), ranges[key][0])
    found |= {groups.of[key]: everything for key in keys(0, file.graphs[0].outputs)}
    found |= {join.inputs[0]: everything for join in groups.joins}
    # By the larger term of an ADD: that operator, with only its other term as an input.
    terms = collections.defaultdict[Group, list[Computation]](list)
    for g, op in operators_of(file):
        read = op.inputs + op.outputs * (op.kind == forms.LSTM)
        operands = [groups.of[key] for key in keys(g, () if op.kind in MOVING else read)]
        if op.kind == "ADD":
            operands.sort(key=lambda group: reach_of(measured[group]))
            larger = operands.pop()
            total = groups.of[g, op.outputs[0]]
            terms[larger].append(Computation(g, op, operands, total))
        for group in operands:
            span = forms.SATURATION.get(op.kind, everything)
            if op.kind in forms.SOFTMAXES:  # anything lower is a mask's huge negative constant
                span = lowest.get(group, -math.inf) - _MASKED, math.inf
            found[group] = _hull(found.get(group, (0, 0)), span)

    known: dict[Group, Span] = {}
    for group in reversed(terms):  # each sum is met before its terms, unless they form a cycle
        known[group] = found.get(group, (0, 0))
        for _, _, (other,), total in terms[group]:
            low, high = (known if total in terms else found).get(total, everything)
            shifted = low - measured[other][1], high - measured[other][0]
            known[group] = _hull(known[group], everything if total == group else shifted)
    return found | known


def _lstm_cells(file: File, groups: Groups) -> Iterator[Group]:
    """Yields the groups of c and `f * c` for each unfused LSTM state `c = f * c + ...`.

    Only states that are otherwise used through a tanh alone qualify. Such a state can grow without
    bound along a stream, while its small values are the ones that matter.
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


def _fit_to_operator(
    file: File, groups: Groups, computation: Computation, found: dict[Group, Span]
) -> None:
    """Adjusts the spans in `found` around one operator.

    Most rules widen a span, since a runtime may abort, or compute noise, where one scale is far
    finer than its neighbours. Those for MUL and RSQRT also cut off results that cannot occur.
    """
    g, op, inputs, output = computation
    reaches = [reach_of(found[group]) or 1 for group in inputs]
    if op.kind == "MUL" and output in groups.with_one_source:  # a factor may have been clipped
        found[output] = _intersection(found[output], (-math.prod(reaches), math.prod(reaches)))
    low, high = found[output]
    if op.kind in ("LOGISTIC", "TANH", *forms.SOFTMAXES):
        found[inputs[0]] = _hull(found[inputs[0]], (-FINEST, FINEST))
    elif op.kind == "RSQRT":
        # The largest result comes from the smallest input above zero, which is one step of int16. A
        # sum of squares has finer steps, so its span stays uncut as long as the smallest result is
        # at least 32 codes.
        is_fine = (g, op.outputs[0]) in groups.fine_readers
        if not is_fine or high > (reaches[0] / 2**18) ** -0.5:
            found[output] = low, min(high, (reaches[0] / 2**14) ** -0.5)
    elif op.kind == "CAST" and max(-low, high) >= 2**15:
        name = printable(file.tensor((g, op.inputs[0])).name)
        raise ValueError(
            f"a CAST reads '{name}', whose integers exceed int16. Pass them as floats."
        )
    elif op.kind in (*_LINEAR, *PRODUCTS, "BATCH_MATMUL", "MUL"):
        least = FINEST * (max(reaches) if op.kind in _LINEAR else math.prod(reaches[:2]))
        found[output] = (low, high) if high - low >= least else _hull((low, high), (-least, least))
