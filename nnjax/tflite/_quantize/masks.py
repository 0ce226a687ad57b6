"""Masks that are added to the input of a softmax, as in `softmax(x + flag * -1e9)`.

An integer sum whose range reaches -1e9 has no codes left for x. So such a sum is rewritten as
`where(flag, -1e9, x)`, whose constant is clamped to just below the range of x.

A file does not say that `flag` is only ever 0 or 1. The rewrite is a guess, which the caller keeps
only if the model still gives the same outputs on the calibration data.
"""

from collections.abc import Callable

import numpy as np

from nnjax._base.checks import printable
from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import table_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._targets.operators import bias_of, bias_position

_MASKED = -100  # adding this or less to a logit is taken to exclude it
_LEAST_FLAG = 1 / 32  # a flag is 0 or 1, and this leaves room for a few int8 steps of error
_COARSEST_LOGIT = 0.5  # rounding to this step moves a probability by over a quarter
_MOST_ERROR = 0.15  # as a fraction of an output's RMS
_EXPONENTIALS = "EXP", "LOG_SOFTMAX", "SOFTMAX"
_RESHAPING = "BROADCAST_TO", "EXPAND_DIMS", "RESHAPE"


def as_selections(file: File) -> File | None:
    """Returns the file with its added masks as selections, or None if it has none."""
    new = rewritten(file, _as_selection)
    is_same = all(
        len(a.tensors) == len(b.tensors) for a, b in zip(file.graphs, new.graphs, strict=True)
    )
    return None if is_same else pruned(new)


def _as_selection(draft: Draft, op: FileOperator) -> None:
    """Rewrites `op` if it adds a mask to the input of a softmax, and otherwise writes nothing."""
    if op.kind not in ("ADD", "SUB", "FULLY_CONNECTED") or table_of(op).fusedActivationFunction:
        return
    if not _only_softmaxes_read(draft.old, op.outputs[0]):
        return
    # The positions that may hold the mask, each with the sign with which it enters the sum.
    if op.kind == "FULLY_CONNECTED":
        terms = {bias_position(op): 1} if bias_of(op) >= 0 else {}
    else:
        terms = {0: 1, 1: 1} if op.kind == "ADD" else {1: -1}
    for position, sign in terms.items():
        if found := _flag_and_logits(draft, op, position, sign):
            flag, logits = found
            draft.emit("SELECT_V2", [flag, draft.constant(-1e9, np.float32), logits], *op.outputs)
            return


def _flag_and_logits(
    draft: Draft, op: FileOperator, position: int, sign: int
) -> tuple[int, int] | None:
    """If the input at `position` is a mask, returns its flag and the sum without the mask."""
    mask = draft.tensors[op.inputs[position]]
    if mask.data is None:
        flag = None if op.kind == "FULLY_CONNECTED" else _flag(draft, op.inputs[position], sign)
        return None if flag is None else (flag, op.inputs[1 - position])
    is_masked = sign * mask.data <= _MASKED
    if not is_masked.any():
        return None
    # The constant's other elements may be a real bias, so the sum stays.
    inputs = list(op.inputs)
    inputs[position] = draft.constant(np.where(is_masked, 0, mask.data), np.float32, mask.name)
    logits = draft.again(op, inputs, draft.like(op.outputs[0], "unmasked"))
    return draft.constant(is_masked, bool), logits


def check(plan: Plan, measure_error: Callable[[], float]) -> None:
    """Refuses a plan in which a huge negative value leaves the logits too few codes.

    A softmax that only picks its largest input needs few codes, so the model's error decides. That
    error is relative, and says nothing if a mask's -1e9 reaches the outputs, as in a log softmax.
    """
    for g, op in operators_of(plan.file):
        if op.kind not in _EXPONENTIALS or (key := (g, op.inputs[0])) not in plan.ranges:
            continue
        low, high = plan.ranges[key]
        is_stretched = low < _MASKED and high < -low / 16
        if not is_stretched or plan.stored(key).step <= _COARSEST_LOGIT:
            continue
        if low < -1e6 or measure_error() > _MOST_ERROR:
            raise ValueError(
                f"the input '{printable(plan.file.tensor(key).name)}' of its {op.kind} reaches "
                f"{low:.3g}, which leaves no codes for its other values. Write a mask as "
                "`softmax(where(mask, x, -1e9))`, or set max_error or --max-error."
            )


def _only_softmaxes_read(graph: FileGraph, index: int) -> bool:
    """Whether the tensor goes to softmaxes and nowhere else, perhaps by way of reshapes."""
    readers = [op for op, _ in graph.readers.get(index, ())]
    return (
        bool(readers)
        and index not in graph.outputs
        and all(
            op.kind == "SOFTMAX"
            or (op.kind == "RESHAPE" and _only_softmaxes_read(graph, *op.outputs))
            for op in readers
        )
    )


def _flag(draft: Draft, mask: int, sign: int) -> int | None:
    """Emits a bool tensor of the mask's shape that is True where it excludes a logit.

    Returns None, and emits nothing, unless the mask is a huge constant times a flag, or a choice
    between such a constant and zero.
    """

    def scalar(index: int) -> float:
        data = draft.tensors[index].data
        return sign * data.item() if data is not None and data.size == 1 else np.nan

    def new_flag() -> int:
        return draft.like(mask, "flag", type="bool")

    if (op := draft.old.writers.get(mask)) is None:
        return None
    if op.kind in _RESHAPING and (flag := _flag(draft, op.inputs[0], sign)) is not None:
        return draft.again(op, [flag, *op.inputs[1:]], new_flag())
    if op.kind == "MUL" and not table_of(op).fusedActivationFunction:
        for flag, factor in op.inputs, op.inputs[::-1]:
            is_huge = abs(scalar(factor)) >= -_MASKED
            if is_huge and draft.tensors[flag].shape == draft.tensors[mask].shape:
                # In `(keep - 1) * 1e9`, the flag is 0 or -1.
                kind, least = (
                    ("GREATER", _LEAST_FLAG) if scalar(factor) < 0 else ("LESS", -_LEAST_FLAG)
                )
                return draft.emit(kind, [flag, draft.constant(least, np.float32)], new_flag())
    if op.kind == "SELECT_V2" and draft.tensors[op.inputs[0]].shape == draft.tensors[mask].shape:
        condition, if_true, if_false = op.inputs
        if scalar(if_true) <= _MASKED and scalar(if_false) == 0:
            return condition
        if scalar(if_false) <= _MASKED and scalar(if_true) == 0:
            return draft.emit("LOGICAL_NOT", [condition], new_flag())
    return None
