"""Rounds weights with GPTQ-style error compensation, and then applies bias correction.

The aim is that each product's output on the data changes as little as possible. The columns of a
weight matrix are rounded one at a time, and the remaining columns are adjusted to make up for the
error, as far as their inputs correlate with that column's. This is the method of GPTQ (Frantar and
others, 2022), except that a weight may only take one of its two nearest codes, which limits the
harm on other data. Bias correction then moves the mean of the remaining error into the bias.
"""

import numpy as np

from nnjax._graph import operands
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, Key
from nnjax.tflite._quantize import forms, moments
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import for_weights, shared_steps
from nnjax.tflite._targets.operators import PRODUCTS, bias_of

# Damping of the Hessian's diagonal. It treats each input as having this fraction of independent
# noise, to allow for what the data did not show.
_DAMPING = 0.02
_BLOCK = 64  # how many columns pass their errors on to the rest in one matrix product


def rounded_weights(plan: Plan) -> dict[Key, np.ndarray]:
    """Returns the int8 weights, dequantized to float32, and the corrected biases, by tensor."""
    found = dict[Key, np.ndarray]()
    for g, op, *_ in plan.groups.computations:
        if op.kind == forms.LSTM:
            found |= _of_lstm(plan, g, op)
        elif op.kind in PRODUCTS and (g, op.inputs[1]) not in found:
            found |= _of_product(plan, g, op) if plan.type_of(g, op) != "float32" else {}
    return found


def _of_lstm(plan: Plan, g: int, op: FileOperator) -> dict[Key, np.ndarray]:
    """Returns a fused LSTM's rounded input and recurrent weights, with a scale for each matrix."""
    given, found = operands.named(operands.LSTM, op.inputs, -1), {}
    fields = "input_weights", "recurrent_weights"
    for field, measured in zip(fields, moments.measured(op), strict=True):
        for key in ((g, given[name]) for name in operands.by_gate(field) if given[name] >= 0):
            weights = _data(plan.file, key)
            steps = np.full(len(weights), for_weights(weights).scale)
            found[key] = _rounded(weights, steps, plan.calibration.moments.get((g, measured)))
    return found


def _of_product(plan: Plan, g: int, op: FileOperator) -> dict[Key, np.ndarray]:
    """Returns a product's weights, rounded with per-channel scales, and its bias if corrected."""
    key, bias = (g, op.inputs[1]), (g, bias_of(op))
    weights = _data(plan.file, key)
    sums = plan.calibration.moments.get(key)
    rows = moments.as_rows(op, weights)
    steps = np.resize(for_weights(rows, axis=0).scale, len(rows))
    if (op.kind, plan.target) == ("FULLY_CONNECTED", "micro"):
        steps = shared_steps(steps) * steps.max()
    rounded = _rounded(rows, steps, sums)
    found = {key: moments.from_rows(op, rounded, weights.shape)}
    # Bias correction relies on the mean of the layer's input. If that input grows with the model's
    # inputs, the correction would be wrong for quieter data.
    is_bounded = plan.groups.of[g, op.inputs[0]] not in plan.groups.growing
    if sums is not None and is_bounded and _has_own_bias(plan.file.graphs[g], op):
        errors = (rows - rounded).reshape(len(sums), -1, rows.shape[1])
        shift = np.einsum("guw,gw->gu", errors, moments.means(sums)).ravel()
        found[bias] = _data(plan.file, bias) + shift.astype(np.float32)
    return found


def _has_own_bias(graph: FileGraph, op: FileOperator) -> bool:
    """Whether the bias can be corrected: it is a nonzero vector, always used with these weights.

    The weights must not be used with another bias either. A bias of zeros is left alone, since the
    layer may have to map silence to silence.
    """
    weights, bias = op.inputs[1], bias_of(op)
    if bias < 0 or not np.any(graph.tensors[bias].data) or len(graph.tensors[bias].shape) != 1:
        return False
    readers = (reader for index in (weights, bias) for reader, _ in graph.readers[index])
    return all(r.kind == op.kind and (r.inputs[1], bias_of(r)) == (weights, bias) for r in readers)


def _data(file: File, key: Key) -> np.ndarray:
    return np.asarray(file.tensor(key).data)


def _rounded(rows: np.ndarray, steps: np.ndarray, sums: np.ndarray | None) -> np.ndarray:
    """Returns the weights, rounded to multiples of each row's step.

    `sums` are the moments of the inputs. Without them, each weight is rounded to nearest.
    """
    exact = rows / steps.astype(np.float64)[:, None]
    codes = exact.round()
    # A matrix with no negative weight is taken for a filter bank, and gets no compensation, since
    # its quiet bands must stay quiet.
    if sums is not None and np.isfinite(sums).all() and (rows < 0).any():
        groups = np.split(exact, len(sums))
        codes = np.concatenate([*map(_compensated, groups, moments.products(sums))])
    return (codes * steps[:, None]).astype(np.float32)


def _compensated(exact: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Returns the codes for `exact`, a `[units, width]` matrix of weights divided by their steps.

    `products` is GPTQ's Hessian, the `[width, width]` second moments of the inputs. The largest
    weight in each row is rounded to nearest, since it sets the row's scale.
    """
    power = products.diagonal()
    damped = products + np.diag(_DAMPING * (power + power.mean()) + 1e-30)
    # The columns with the strongest inputs go first, while most others are left to compensate.
    order = np.argsort(-power, kind="stable")
    factor = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)]), upper=True)
    factor /= factor.diagonal()[:, None]

    columns = exact.T[order]
    nearest = columns.round()
    is_largest = abs(nearest) == abs(nearest).max(0)
    lowest, highest = (np.where(is_largest, nearest, f(columns)) for f in (np.floor, np.ceil))
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        errors = np.zeros_like(columns[start:end])
        for i in range(start, end):
            wanted = columns[i] - factor[start:i, i] @ errors[: i - start]
            columns[i] = wanted.round().clip(lowest[i], highest[i])
            errors[i - start] = wanted - columns[i]
        columns[end:] -= factor[start:end, end:].T @ errors
    return columns[np.argsort(order)].T
