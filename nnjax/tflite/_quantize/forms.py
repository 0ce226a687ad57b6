"""Which operators have an integer form, in which types, and what that asks of their scales."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjax._base.checks import tallied
from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import File, FileGraph, FileOperator
from nnjax.tflite._format.kinds import COMPARISONS, MOVING, PRODUCTS, main_input
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.options import table_of
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._targets import micro
from nnjax.tflite._targets.micro import Target

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
WITH_WEIGHTS = {*PRODUCTS, "BATCH_MATMUL", LSTM, "SVDF"}
# All their operands have one scale.
OF_ONE_SCALE = MOVING | COMPARISONS | {"ARG_MAX", "ARG_MIN", "AVERAGE_POOL_2D", "RELU6", "TOPK_V2"}
_COMPUTING = {*PRODUCTS, LSTM} | set(
    """ABS ADD BATCH_MATMUL CAST ELU EXP GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG LOGISTIC
    LOG_SOFTMAX MEAN MUL PRELU RELU RELU_0_TO_1 RELU_N1_TO_1 RSQRT SOFTMAX SQRT SUB SUM SVDF
    TANH""".split()  # noqa: SIM905
)
_ONLY_INT8 = set(
    """ARG_MAX ARG_MIN BATCH_MATMUL ELU EMBEDDING_LOOKUP GELU HARD_SWISH L2_NORMALIZATION
    LOG_SOFTMAX ONE_HOT PRELU RELU_0_TO_1 RELU_N1_TO_1 SVDF""".split()  # noqa: SIM905
)

# The outputs whose scale the operator dictates.
FIXED: dict[tuple[str, str], Quantization] = {
    **{(kind, "int8"): Quantization(2**-8, -128) for kind in ("LOGISTIC", "SOFTMAX")},
    **{(kind, "int8"): Quantization(2**-7) for kind in ("TANH", "L2_NORMALIZATION")},
    **{(kind, "int16"): Quantization(2**-15) for kind in ("LOGISTIC", "SOFTMAX", "TANH")},
    ("LOG_SOFTMAX", "int8"): Quantization(2**-4, 127),
    ("CAST", "int16"): Quantization(1.0),
}
# These turn a small error in a small input into a large one, so they run in int16.
STEEP = {"EXP", "LOG", "RSQRT", "SQRT"}
SOFTMAXES = {"LOG_SOFTMAX", "SOFTMAX"}
BOUNDED = {"L2_NORMALIZATION", "LOGISTIC", LSTM, "SOFTMAX", "TANH"}
# The inputs beyond which an operator's output no longer changes.
SATURATION = {"RELU": (0, math.inf), "LOGISTIC": (-8, 8), "TANH": (-4, 4)}


def floats(op: FileOperator, graph: FileGraph) -> list[int]:
    return [i for i in op.inputs + op.outputs if i >= 0 and graph.tensors[i].type == "float32"]


def types(op: FileOperator, graph: FileGraph, target: Target) -> list[str]:
    """Returns the integer types in which the target can run the operator."""
    return [] if _has_computed_weights(op, graph) else types_with_weights(op, graph, target)


def types_with_weights(op: FileOperator, graph: FileGraph, target: Target) -> list[str]:
    """Likewise, once its weights are stored constants."""
    if op.kind == "CAST":  # an integer is its own code
        return ["int16"] * (graph.tensors[op.outputs[0]].type == "float32")
    if (op.kind, target) == ("SQRT", "micro"):  # `powers` writes it with RSQRT
        return ["int16"]
    found = ["int8", "int16"] if op.kind in OF_ONE_SCALE or op.kind in _COMPUTING else []
    table = op.kind.startswith("GATHER") and graph.tensors[op.inputs[0]].data is not None
    if op.kind in _ONLY_INT8 or table or (op.kind, target) == (LSTM, "litert"):
        found = found[:1]
    if (op.kind, target) == ("FULLY_CONNECTED", "micro") and has_channel_scales(op, graph):
        found = ["int16"]  # its sums are rounded twice, which would lose too much in 8 bits
    if (op.kind, target) == ("SOFTMAX", "micro") and graph.tensors[op.inputs[0]].shape[-1] >= 512:
        found = ["int16"]  # in int8 it overflows, or aborts, once its exponentials sum to 512
    if target == "micro" and op.kind not in COMPARISONS:
        found = [name for name in found if name in micro.TYPES.get(op.kind, ())]
    return found


def has_channel_scales(op: FileOperator, graph: FileGraph) -> bool:
    """Whether a dense layer has rows whose largest weights differ."""
    weights = graph.tensors[op.inputs[1]].data
    return weights is not None and bool(np.ptp(abs(weights).max(1)))


def integer_options(op: FileOperator) -> Any:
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
            f"these have no integer form in {micro.RUNTIMES[target]}, and may stay float only "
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
