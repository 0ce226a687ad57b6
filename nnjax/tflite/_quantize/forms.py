"""Which operators have an integer form, in which types, and with which constraints on scales."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax._base.checks import tallied
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import table_of
from nnjax.tflite._targets import RUNTIMES, Target, micro
from nnjax.tflite._targets.operators import (
    COMPARISONS,
    MOVING,
    PRODUCTS,
    RECORDS,
    STRUCTURAL,
    main_input,
    record_of,
)

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
WITH_WEIGHTS = {*PRODUCTS, "BATCH_MATMUL", LSTM, "SVDF"}
# Operators whose inputs and outputs must all share one scale and zero point.
OF_ONE_SCALE = MOVING | COMPARISONS | {kind for kind, r in RECORDS.items() if r.shares_scale}
# Operators that amplify a small error in their input, and therefore run in int16.
STEEP = {"EXP", "LOG", "RSQRT", "SQRT"}
SOFTMAXES = {"LOG_SOFTMAX", "SOFTMAX"}
# Operators whose output is bounded, however large their input is.
BOUNDED = {"L2_NORMALIZATION", "LOGISTIC", LSTM, "SOFTMAX", "TANH"}
# The range of inputs outside which an operator's output no longer changes.
SATURATION = {"RELU": (0, math.inf), "LOGISTIC": (-8, 8), "TANH": (-4, 4)}


def floats(op: FileOperator, graph: FileGraph) -> list[int]:
    """Returns the indices of the operator's float32 tensors: its inputs, and then its outputs."""
    return [i for i in op.inputs + op.outputs if i >= 0 and graph.tensors[i].type == "float32"]


def types(op: FileOperator, graph: FileGraph, target: Target) -> list[str]:
    """Returns the integer types in which the target can run the operator."""
    return [] if _has_computed_weights(op, graph) else types_with_weights(op, graph, target)


def types_with_weights(op: FileOperator, graph: FileGraph, target: Target) -> list[str]:
    """Returns what `types` will return once the operator's weights are stored constants."""
    found = list(record_of(op.kind).integer_types)
    if op.kind == "CAST":  # a cast to float keeps each integer as a code with a scale of 1
        return found if graph.tensors[op.outputs[0]].type == "float32" else []
    if (op.kind, target) == ("SQRT", "micro"):  # `powers` writes it with RSQRT
        return ["int16"]
    table = op.kind.startswith("GATHER") and graph.tensors[op.inputs[0]].data is not None
    if table or (op.kind, target) == (LSTM, "litert"):
        found = found[:1]
    if (op.kind, target) == ("FULLY_CONNECTED", "micro") and has_channel_scales(op, graph):
        found = ["int16"]  # `products` adds a MUL, and rounding twice loses too much in 8 bits
    if (op.kind, target) == ("SOFTMAX", "micro") and graph.tensors[op.inputs[0]].shape[-1] >= 512:
        found = ["int16"]  # in int8 it overflows, or aborts, once its exponentials sum to 512
    if target == "micro" and op.kind not in COMPARISONS:
        found = [name for name in found if name in micro.TYPES.get(op.kind, ())]
    return found


def has_channel_scales(op: FileOperator, graph: FileGraph) -> bool:
    """Whether a dense layer needs per-channel scales, since its rows' largest weights differ."""
    weights = graph.tensors[op.inputs[1]].data
    return weights is not None and bool(np.ptp(abs(weights).max(1)))


def integer_options(op: FileOperator) -> Any:
    """Returns a copy of the operator's options, with the flags for other quantizations cleared."""
    table = copy.copy(table_of(op) if op.kind in ("ADD", "SUB", *PRODUCTS) else op.options)
    for field in "asymmetricQuantizeInputs", "potScaleInt16", "quantizedBiasType":
        if hasattr(table, field):
            setattr(table, field, False)
    return table


def _has_computed_weights(op: FileOperator, graph: FileGraph) -> bool:
    if op.kind not in (*PRODUCTS, LSTM, "SVDF"):
        return False
    others = (i for p, i in enumerate(op.inputs) if p not in (0, main_input(op)) and i >= 0)
    return any(graph.tensors[i].data is None and not graph.tensors[i].variable for i in others)


def check(file: File, target: Target) -> None:
    """Refuses the operators that have no integer form, before any data is read."""
    found = tallied(
        problem for g, op in operators_of(file) for problem in _problems(op, file.graphs[g], target)
    )
    if found:
        title = (
            f"these have no integer form in {RUNTIMES[target]}, and may stay float only "
            "with max_error or --max-error:"
        )
        raise ValueError("\n  ".join([title, *found]))


def _problems(op: FileOperator, graph: FileGraph, target: Target) -> Iterator[str]:
    if op.kind in STRUCTURAL:
        return
    if not floats(op, graph):
        yield from micro.problems(op, graph) if target == "micro" else ()
    elif _has_computed_weights(op, graph):
        yield f"{op.kind} with weights that depend on an input"
    elif not types(op, graph, target):
        yield f"CAST to {graph.tensors[op.outputs[0]].type}" if op.kind == "CAST" else op.kind
