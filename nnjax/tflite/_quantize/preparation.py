"""Rewrites a float file so that as many of its operators as possible have an integer form."""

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
from nnjax.tflite._format.options import table_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load import floats
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._load.operators import states_of
from nnjax.tflite._load.runner import Runner, integer_operators
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.folding import with_folded_constants
from nnjax.tflite._quantize.unpacking import with_unpacked_states
from nnjax.tflite._targets import Target, fused_lstm, vendors
from nnjax.tflite._targets.operators import PRODUCTS, STRUCTURAL
from nnjax.tflite._targets.substitutes import gathers


def as_floats(stored: File, runner: Runner) -> File:
    """Returns the file with float16 and hybrid weights as float32. Refuses an integer model."""
    if kinds := integer_operators(runner.file):
        raise ValueError(f"it is quantized already: its {kinds[0]} computes in integers.")
    file = floats.in_floats(stored)
    return file.with_tensors(
        {
            weight.key: file.tensor(weight.key)._replace(data=weight.parameter())
            for weight in runner.weights.values()
            if weight.hybrid
        }
    )


def prepared(file: File, activation_type: str | None, target: Target) -> File:
    """Returns the file, ready for calibration.

    A fused operator stays fused only if it has an integer form in `activation_type`, so None
    unfuses them all.
    """
    file = _convert.convert(file, {}, target)
    file = rewritten(file, _with_plain_states)
    file = expanded(file, functools.partial(_must_unfuse, activation_type, target), target)
    constants = Constants(file)
    file = rewritten(file, functools.partial(_with_stored_weights, constants))

    def rewrite(draft: Draft, op: FileOperator) -> None:
        if op.kind in _REWRITES and forms.floats(op, draft.old):
            _REWRITES[op.kind](draft, op)
        elif (op.kind, target) == ("GATHER", "micro") and forms.floats(op, draft.old):
            # Micro's GATHER lacks int16. A stored table stays int8, but a computed tensor may need
            # int16, so it is gathered with slices.
            is_computed = draft.tensors[op.inputs[0]].data is None
            if is_computed:
                gathers.as_slices(draft, op)

    file = with_unpacked_states(simplified(file))
    file = pruned(with_folded_constants(pruned(rewritten(file, rewrite))))
    return rewritten(file, _with_own_constants)


def _must_unfuse(
    activation_type: str | None, target: Target, op: FileOperator, graph: FileGraph
) -> bool:
    """Whether a fused operator has no usable integer form, and so must be unfused."""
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
    h = operands.named(operands.LSTM, op.inputs, -1)["h"]
    limits = fused_lstm.limits(fused_lstm.LSTMVariant.of(op, graph), target, in_integers=True)
    return bool(limits) or op.inputs.count(h) > 1


def _with_plain_states(draft: Draft, op: FileOperator) -> None:
    """Marks a fused operator's states as variables, and its empty operands as omitted.

    Older files leave a state unmarked, and write an omitted operand as a tensor with no elements.
    """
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
    """Replaces weights that are computed from constants by their values."""

    def stored(index: int) -> int:
        value = None if index < 0 else constants.value((draft.index, index))
        if value is None or draft.tensors[index].data is not None:
            return index
        return draft.constant(value, value.dtype, draft.tensors[index].name)

    if op.kind in (*PRODUCTS, forms.LSTM, "SVDF"):
        draft.operators.append(op._replace(inputs=(op.inputs[0], *map(stored, op.inputs[1:]))))


def _with_own_constants(draft: Draft, op: FileOperator) -> None:
    """Gives an operator that shares scales between its tensors a private copy of each constant.

    The constant takes that shared scale, which may differ between its uses.
    """
    if op.kind in forms.OF_ONE_SCALE or op.kind in STRUCTURAL:
        shared = {i for i in forms.floats(op, draft.old) if draft.tensors[i].data is not None}
        inputs = tuple(draft.add(draft.tensors[i]) if i in shared else i for i in op.inputs)
        draft.operators.append(op._replace(inputs=inputs))


def _times(factor: float, draft: Draft, op: FileOperator) -> None:
    draft.emit("MUL", [op.inputs[0], draft.constant(factor, np.float32)], *op.outputs)


def _divide(draft: Draft, op: FileOperator) -> None:
    """Rewrites `a / b` as a product with the reciprocal of b. A computed b must be positive.

    The runtimes' integer DIV fails on a zero divisor, and gives noise for a small quotient.
    """
    a, b = op.inputs
    maker = draft.old.writers.get(b)
    activation = table_of(op).fusedActivationFunction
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
    """Drops the wide clamp that export puts before a LOGISTIC, since codes saturate anyway."""
    (x,) = op.inputs
    for kind, sign in ("MINIMUM", 1), ("MAXIMUM", -1):
        maker = draft.old.writers.get(x)
        bound = draft.tensors[maker.inputs[1]].data if maker and maker.kind == kind else None
        if maker and bound is not None and not bound.ndim and sign * bound > 20:
            x = maker.inputs[0]
    draft.emit("LOGISTIC", [x], *op.outputs)


def _svdf(draft: Draft, op: FileOperator) -> None:
    """Moves an SVDF's activation into operators of its own, since the integer form ignores it."""
    table = copy.copy(table_of(op))
    kinds = "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"  # by activation code, from 1
    if not (activation := table.fusedActivationFunction):
        return
    table.fusedActivationFunction = 0
    sums = draft.like(op.outputs[0], "sums")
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
