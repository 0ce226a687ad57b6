"""Rewriting a float file so that as many of its operators as can be have an integer form."""

import copy
import functools
from collections.abc import Callable

import numpy as np

from nnjax._graph import operands
from nnjax.tflite import _convert
from nnjax.tflite._convert.expansion import expanded
from nnjax.tflite._convert.simplify import simplified
from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.kinds import PRODUCTS
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load import floats
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.operators import STRUCTURAL, states_of
from nnjax.tflite._load.program import Program, integer_operators
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.folding import with_folded_constants
from nnjax.tflite._quantize.unpacking import with_unpacked_states
from nnjax.tflite._targets import micro, vendors
from nnjax.tflite._targets.micro import Target

_MOST_RUNS = 16


def as_floats(stored: File, program: Program) -> File:
    """Float16 and hybrid weights become the float32 that they stand for."""
    if kinds := integer_operators(program.file):
        raise ValueError(f"it is quantized already: its {kinds[0]} computes in integers.")
    file = floats.in_floats(stored)
    return file.with_tensors(
        {
            weight.key: file.tensor(weight.key)._replace(data=weight.parameter())
            for weight in program.weights.values()
            if weight.hybrid
        }
    )


def prepared(file: File, activation_type: str | None, target: Target) -> File:
    """Returns the file, ready to be calibrated. Without a type, no operator stays fused."""
    file = _convert.convert(file, {}, target)
    file = rewritten(file, _with_plain_states)
    file = expanded(file, functools.partial(_has_no_form, activation_type, target), target)
    constants = Constants(file)
    file = rewritten(file, functools.partial(_with_stored_weights, constants))

    def rewrite(draft: Draft, op: FileOperator) -> None:
        if op.kind in _REWRITES and forms.floats(op, draft.old):
            _REWRITES[op.kind](draft, op)
        elif (op.kind, target) == ("GATHER", "micro") and forms.floats(op, draft.old):
            (_as_slices if draft.tensors[op.inputs[1]].shape else _one_row)(draft, op)

    file = with_unpacked_states(simplified(file))
    file = pruned(with_folded_constants(pruned(rewritten(file, rewrite))))
    return rewritten(file, _with_own_constants)


def _has_no_form(
    activation_type: str | None, target: Target, op: FileOperator, graph: FileGraph
) -> bool:
    """Whether it is a fused operator that must become a loop or a step."""
    if not states_of(op):
        return False
    if op.kind not in (forms.LSTM, "SVDF"):
        return True
    if activation_type not in forms.types_with_weights(op, graph, target):
        return True
    if op.kind == "SVDF":
        return False
    if target == "micro" and not vendors.starts_from_zero(op, graph):
        return True
    given, table = operands.named(operands.LSTM, op.inputs, -1), table_of(op)
    return (
        table.fusedActivationFunction != ACTIVATIONS.index("tanh")
        or len(graph.tensors[given["recurrent_weights_f"]].shape) != 2
        or op.inputs.count(given["h"]) > 1
        or {"peepholes", "a projection"} <= {*micro.lstm_extras(op)}  # LiteRT gets these wrong
    )


def _with_plain_states(draft: Draft, op: FileOperator) -> None:
    """Older files leave a state unmarked, and give an omitted operand no elements."""
    if states := states_of(op):
        for index in (op.inputs[position] for position in states):
            if draft.tensors[index].data is None and index not in draft.inputs:
                draft.tensors[index] = draft.tensors[index]._replace(variable=True)
        given = (
            i >= 0 and draft.tensors[i].shape and all(draft.tensors[i].shape) for i in op.inputs
        )
        inputs = tuple(i if present else -1 for i, present in zip(op.inputs, given, strict=True))
        draft.operators.append(op._replace(inputs=op.inputs[:1] + inputs[1:]))


def _with_stored_weights(constants: Constants, draft: Draft, op: FileOperator) -> None:
    def stored(index: int) -> int:
        value = None if index < 0 else constants.value((draft.index, index))
        if value is None or draft.tensors[index].data is not None:
            return index
        return draft.constant(value, value.dtype, draft.tensors[index].name)

    if op.kind in (*PRODUCTS, forms.LSTM, "SVDF"):
        draft.operators.append(op._replace(inputs=(op.inputs[0], *map(stored, op.inputs[1:]))))


def _with_own_constants(draft: Draft, op: FileOperator) -> None:
    """A constant takes the scale of what it is moved to, so each such use gets its own."""
    if op.kind in forms.OF_ONE_SCALE or op.kind in STRUCTURAL:
        shared = {i for i in forms.floats(op, draft.old) if draft.tensors[i].data is not None}
        inputs = tuple(draft.add(draft.tensors[i]) if i in shared else i for i in op.inputs)
        draft.operators.append(op._replace(inputs=inputs))


def _times(factor: float, draft: Draft, op: FileOperator) -> None:
    draft.emit("MUL", [op.inputs[0], draft.constant(factor, np.float32)], *op.outputs)


def _divide(draft: Draft, op: FileOperator) -> None:
    """The runtimes' integer DIV fails on a zero, and gives noise for a small quotient."""
    a, b = op.inputs
    maker, activation = draft.old.writers.get(b), table_of(op).fusedActivationFunction
    if (divisor := draft.tensors[b].data) is not None:
        with np.errstate(divide="ignore"):
            inverse = draft.constant(1 / divisor, np.float32, f"{draft.tensors[b].name}/inverse")
    elif maker is not None and maker.kind == "SQRT":
        inverse = draft.emit("RSQRT", maker.inputs, draft.like(b, "inverse"))
    else:
        positive = draft.emit("RELU", [b], draft.like(b, "positive"))
        root = draft.emit("RSQRT", [positive], draft.like(b, "inverse root of a positive divisor"))
        inverse = draft.emit("MUL", [root, root], draft.like(b, "inverse"))
    draft.emit("MUL", [a, inverse], *op.outputs, fused_activation_function=activation)


def _squared_difference(draft: Draft, op: FileOperator) -> None:
    difference = draft.emit("SUB", op.inputs, draft.like(op.outputs[0], "difference"))
    draft.emit("MUL", [difference, difference], *op.outputs)


def _add_all(draft: Draft, op: FileOperator) -> None:
    total, *others, last = op.inputs
    for term in others:
        total = draft.emit("ADD", [total, term], draft.like(op.outputs[0], "part"))
    draft.emit("ADD", [total, last], *op.outputs)


def _cast(draft: Draft, op: FileOperator) -> None:
    source, result = (draft.tensors[i].type for i in op.inputs + op.outputs)
    if source == result:
        draft.emit("MAXIMUM", op.inputs * 2, *op.outputs)  # a copy, of any shape
    elif source == "bool":
        cases = (draft.constant(value, np.float32) for value in (1, 0))
        draft.emit("SELECT_V2", [*op.inputs, *cases], *op.outputs)
    elif result == "bool":
        draft.emit("NOT_EQUAL", [*op.inputs, draft.constant(0, np.float32)], *op.outputs)


def _logistic(draft: Draft, op: FileOperator) -> None:
    """Export clamps its input far out, which codes have no need of."""
    (x,) = op.inputs
    for kind, sign in ("MINIMUM", 1), ("MAXIMUM", -1):
        maker = draft.old.writers.get(x)
        bound = draft.tensors[maker.inputs[1]].data if maker and maker.kind == kind else None
        if maker and bound is not None and not bound.ndim and sign * bound > 20:
            x = maker.inputs[0]
    draft.emit("LOGISTIC", [x], *op.outputs)


def _svdf(draft: Draft, op: FileOperator) -> None:
    """The integer form ignores its activation, so that becomes an operator."""
    table, kinds = copy.copy(table_of(op)), ("RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")
    if not (activation := table.fusedActivationFunction):
        return
    table.fusedActivationFunction, sums = 0, draft.like(op.outputs[0], "sums")
    draft.operators.append(op._replace(outputs=(sums,), options=table))
    if kinds[activation - 1] == "RELU_N1_TO_1":
        low = draft.emit("MAXIMUM", [sums, draft.constant(-1, np.float32)], draft.like(sums, "low"))
        draft.emit("MINIMUM", [low, draft.constant(1, np.float32)], *op.outputs)
    elif kinds[activation - 1] == "SIGN_BIT":
        negative = draft.like(sums, "negative", type="bool")
        draft.emit("LESS", [sums, draft.constant(0, np.float32)], negative)
        _cast(draft, FileOperator("CAST", (negative,), op.outputs))
    else:
        draft.emit(kinds[activation - 1], [sums], *op.outputs)


def _one_row(draft: Draft, op: FileOperator) -> None:
    """Micro's GATHER takes no int16, and its SLICE does."""
    x, index = op.inputs
    shape = draft.tensors[x].shape
    if draft.tensors[x].data is not None:
        return
    along = np.arange(len(shape)) == table_of(op).axis % len(shape)
    sizes = tuple(np.where(along, 1, shape).tolist())
    corner = draft.like(index, "corner", shape=along.shape)
    draft.emit("MUL", [index, draft.constant(along)], corner)
    row = draft.like(x, "row", shape=sizes)
    draft.reshape(draft.emit("SLICE", [x, corner, draft.constant(sizes)], row), *op.outputs)


def _as_slices(draft: Draft, op: FileOperator) -> None:
    """Likewise, for constant indices that form a few runs, as those of sliding windows do."""
    x, indices, table = draft.tensors[op.inputs[0]], draft.tensors[op.inputs[1]].data, table_of(op)
    if x.data is not None or indices is None or not indices.size or table.batchDims:
        return
    axis, flat = table.axis % len(x.shape), indices.ravel()
    runs = np.split(flat, 1 + np.flatnonzero(np.diff(flat) != 1))
    if len(runs) > _MOST_RUNS or len(x.shape) > 5 or flat.min() < 0 or flat.max() >= x.shape[axis]:
        return

    def sizes(count: int) -> tuple[int, ...]:
        return *x.shape[:axis], count, *x.shape[axis + 1 :]

    parts = []
    for run in runs:
        corner = draft.constant(run[0] * (np.arange(len(x.shape)) == axis))
        inputs = op.inputs[0], corner, draft.constant(sizes(len(run)))
        parts.append(
            draft.emit("SLICE", inputs, draft.like(op.inputs[0], "run", shape=sizes(len(run))))
        )
    if len(parts) > 1:
        whole = draft.like(op.inputs[0], "runs", shape=sizes(len(flat)))
        parts = [draft.emit("CONCATENATION", parts, whole, axis=axis)]
    draft.reshape(parts[0], *op.outputs)


_REWRITES: dict[str, Callable[[Draft, FileOperator], object]] = {
    "ADD_N": _add_all,
    "CAST": _cast,
    "DIV": _divide,
    "FILL": lambda draft, op: draft.emit("BROADCAST_TO", op.inputs[::-1], *op.outputs),
    "LOGISTIC": _logistic,
    "NEG": functools.partial(_times, -1),
    "SQUARE": lambda draft, op: draft.emit("MUL", op.inputs * 2, *op.outputs),
    "SQUARED_DIFFERENCE": _squared_difference,
    "SVDF": _svdf,
    "ZEROS_LIKE": functools.partial(_times, 0),
}
