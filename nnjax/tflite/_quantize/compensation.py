"""Rounding weights so that each product's output on the data changes as little as possible.

The columns are rounded one at a time, and those that are left make up for the error, as far as
their inputs go together with that column's. This is the method of GPTQ (Frantar and others, 2022).
Here a weight only chooses between its two nearest codes, which limits the harm on other data. The
bias then takes up the mean of the error that is left.
"""

import numpy as np

from nnjax._graph import operands
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, Key
from nnjax.tflite._format.kinds import PRODUCTS, bias_of
from nnjax.tflite._quantize import forms, moments
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import for_weights, shared_steps

# Each input is taken to have this share of independent noise, for what the data did not show.
_DAMPING = 0.02
_BLOCK = 64  # columns, whose errors are passed on in one matrix product


def rounded_weights(plan: Plan) -> dict[Key, np.ndarray]:
    """The values that the int8 weights stand for, and the biases that go with them."""
    found = dict[Key, np.ndarray]()
    for g, op, *_ in plan.groups.computations:
        if op.kind == forms.LSTM:
            found |= _of_lstm(plan, g, op)
        elif op.kind in PRODUCTS and (g, op.inputs[1]) not in found:
            found |= _of_product(plan, g, op) if plan.type_of(g, op) != "float32" else {}
    return found


def _of_lstm(plan: Plan, g: int, op: FileOperator) -> dict[Key, np.ndarray]:
    given, found = operands.named(operands.LSTM, op.inputs, -1), {}
    fields = "input_weights", "recurrent_weights"
    for field, measured in zip(fields, moments.measured(op), strict=True):
        for key in ((g, given[name]) for name in operands.by_gate(field) if given[name] >= 0):
            weights = _data(plan.file, key)
            steps = np.full(len(weights), for_weights(weights).scale)
            found[key] = _rounded(weights, steps, plan.calibration.moments.get((g, measured)))
    return found


def _of_product(plan: Plan, g: int, op: FileOperator) -> dict[Key, np.ndarray]:
    key, bias = (g, op.inputs[1]), (g, bias_of(op))
    weights, sums = _data(plan.file, key), plan.calibration.moments.get(key)
    rows = moments.as_rows(op, weights)
    steps = np.resize(for_weights(rows, axis=0).scale, len(rows))
    if (op.kind, plan.target) == ("FULLY_CONNECTED", "micro"):
        steps = shared_steps(steps) * steps.max()
    rounded = _rounded(rows, steps, sums)
    found = {key: moments.from_rows(op, rounded, weights.shape)}
    # The mean of an input that grows with the model's inputs would be wrong for quieter data.
    is_bounded = plan.groups.of[g, op.inputs[0]] not in plan.groups.growing
    if sums is not None and is_bounded and _has_own_bias(plan.file.graphs[g], op):
        errors = (rows - rounded).reshape(len(sums), -1, rows.shape[1])
        shift = np.einsum("guw,gw->gu", errors, moments.means(sums)).ravel()
        found[bias] = _data(plan.file, bias) + shift.astype(np.float32)
    return found


def _has_own_bias(graph: FileGraph, op: FileOperator) -> bool:
    """A bias of zeros stays so, since the layer may have to keep silence silent."""
    weights, bias = op.inputs[1], bias_of(op)
    if bias < 0 or not np.any(graph.tensors[bias].data) or len(graph.tensors[bias].shape) != 1:
        return False
    readers = (reader for index in (weights, bias) for reader, _ in graph.readers[index])
    return all(r.kind == op.kind and (r.inputs[1], bias_of(r)) == (weights, bias) for r in readers)


def _data(file: File, key: Key) -> np.ndarray:
    return np.asarray(file.tensor(key).data)


def _rounded(rows: np.ndarray, steps: np.ndarray, sums: np.ndarray | None) -> np.ndarray:
    """Returns multiples of each row's step."""
    exact = rows / steps.astype(np.float64)[:, None]
    codes = exact.round()
    # Weights that are all positive are a filter bank, whose quiet bands must stay quiet.
    if sums is not None and np.isfinite(sums).all() and (rows < 0).any():
        groups = np.split(exact, len(sums))
        codes = np.concatenate([*map(_compensated, groups, moments.products(sums))])
    return (codes * steps[:, None]).astype(np.float32)


def _compensated(exact: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Rounds to whole numbers. A row's largest stays as it is, since it sets the row's scale."""
    power = products.diagonal()
    damped = products + np.diag(_DAMPING * (power + power.mean()) + 1e-30)
    order = np.argsort(-power, kind="stable")  # the largest inputs leave the most to help them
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
