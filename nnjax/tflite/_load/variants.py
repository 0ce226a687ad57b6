"""An entry of the table of operators, and the kinds of operator that have several variants.

A `refine_` function picks the variant for one use, and a `check_` function names what nnjax lacks.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from nnjax._cells.int8_lstm import TinyCellParams
from nnjax._cells.micro_lstm import MicroLSTMParams
from nnjax._graph import operands
from nnjax._graph.operators import OPERATORS
from nnjax.tflite._format.graph import NARROW, FileGraph, FileOperator
from nnjax.tflite._format.kinds import bias_type, main_input
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._format.reader import listed
from nnjax.tflite._format.schema import schema
from nnjax.tflite._load import adapters
from nnjax.tflite._targets.micro import Target, lstm_extras


@dataclasses.dataclass(frozen=True)
class OperatorSpec:
    """What the graph needs to know of a kind of operator."""

    operator: Callable[..., Any]
    options: tuple[str, ...] = ()  # fields of its table in snake case, or in `operators._OPTIONS`
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # more options, with values
    # By position, the inputs that are options and not tensors. One named None is ignored.
    reads: Mapping[int, str | None] = dataclasses.field(default_factory=dict)
    bounds: tuple[int, ...] = ()  # inputs that decide a shape in some uses
    shapes_only: bool = False  # whether it reads no value
    states: tuple[int, ...] = ()  # the inputs that its last results are written back to
    hybrid: bool = False  # whether it takes 8-bit weights beside a float input
    unscaled: tuple[str, ...] = ()  # the narrow integers that it takes without a scale
    # Where one kind stands for several operators, this gives the spec for a use of it.
    refine: "Callable[[OperatorSpec, FileOperator, FileGraph, Target], OperatorSpec] | None" = None
    # Yields what nnjax lacks for a use of it, to follow the kind in a sentence.
    check: Callable[[FileOperator, FileGraph], Iterator[str]] | None = None


def refine_reshape(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, _: Target
) -> OperatorSpec:
    """The shape is an input if that is a vector, and otherwise an option.

    A file may declare any shape for a tensor that is computed, so that one's value decides.
    """
    shape = listed(table_of(op).newShape)
    option = () if shape == [0] else tuple(shape)
    if len(op.inputs) > 1 and (index := op.inputs[1]) >= 0:
        if len(graph.tensors[index].shape) == 1:
            return spec
        if index in graph.writers or index in graph.inputs:
            return dataclasses.replace(spec, operator=adapters.reshape, fixed={"option": option})
    return dataclasses.replace(spec, reads={1: None}, fixed={"shape": option})


def refine_product(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    """Sums of 16-bit codes are int64, unless the bias is int32."""
    narrow = main_type(op, graph) != "int16" or bias_type(op, graph) == "int32"
    rounding = "twice" if narrow else "short"
    if (op.kind, target) == ("FULLY_CONNECTED", "litert"):
        rounding = "once"
    return dataclasses.replace(spec, fixed={"rounding": rounding})


def refine_sum(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    tensors = [graph.tensors[i] for i in op.inputs + op.outputs]
    scales = [t.quantization.scale for t in tensors if t.type == "int16" and t.quantization]
    shifts = [math.log2(scale) for scale in scales if isinstance(scale, float) and scale]
    if len(shifts) < 3 or any(abs(shift - round(shift)) >= 1e-3 for shift in shifts):
        return spec
    if target == "micro" or not getattr(op.options, "potScaleInt16", False):
        return spec
    combine = jnp.add if op.kind == "ADD" else jnp.subtract
    return dataclasses.replace(spec, operator=functools.partial(adapters.sum_of_shifted, combine))


def refine_svdf(spec: OperatorSpec, op: FileOperator, graph: FileGraph, _: Target) -> OperatorSpec:
    """The integer form ignores the activation."""
    if main_type(op, graph) != "int8":
        return spec
    return dataclasses.replace(spec, operator=OPERATORS["QUANTIZED_SVDF"], options=("rank",))


def refine_lstm(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    if getattr(op.options, "kernelType", 0):
        return OperatorSpec(adapters.basic_lstm, states=operands.states(operands.BASIC_LSTM))
    if main_type(op, graph) in ("int8", "int16"):
        return _integer_lstm(spec, op, graph, target)
    inputs = operands.named(operands.LSTM, op.inputs, -1)
    aliases = tuple(name for name, index in inputs.items() if index == inputs["h"] >= 0)
    if len(aliases) > 1 and "time_major" in spec.options:
        return dataclasses.replace(spec, operator=adapters.aliased_lstm, fixed={"aliases": aliases})
    return spec


def _integer_lstm(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    """If only one runtime supports the form, it follows that one, whatever the target."""
    options = tuple(
        name for name in spec.options if name not in ("activation", "asymmetric_inputs")
    )
    spec = dataclasses.replace(spec, operator=OPERATORS["QUANTIZED_LSTM"], options=options)
    if _micro_has(op, graph) and (target == "micro" or not _litert_has(op, graph)):
        kind = functools.partial(MicroLSTMParams, dtype=main_type(op, graph))
        return dataclasses.replace(spec, fixed={"gate_scales": (), "kind": kind})
    *sums, hidden = (graph.tensors[i].quantization for i in op.intermediates)
    fixed: dict[str, Any] = {"gate_scales": tuple(q.scale if q else 0.0 for q in sums)}
    if hidden is not None:
        fixed["hidden_scale"], fixed["hidden_zero_point"] = hidden[:2]
    if _has_tiny_cell(op, graph):
        fixed["kind"] = TinyCellParams
        warnings.warn(
            f"The model's {op.kind} has a cell scale below 2**-15, for which LiteRT skips the "
            "cell's tanh. nnjax gives LiteRT's numbers, which are not an LSTM's.",
            stacklevel=1,
        )
    return dataclasses.replace(spec, fixed=fixed)


def _litert_has(op: FileOperator, graph: FileGraph) -> bool:
    return (main_type(op, graph), len(op.intermediates)) == ("int8", 5)


def _micro_has(op: FileOperator, graph: FileGraph) -> bool:
    integer = main_type(op, graph) in ("int8", "int16")
    return integer and op.kind != "LSTM" and not lstm_extras(op)


def _has_tiny_cell(op: FileOperator, graph: FileGraph) -> bool:
    inputs = operands.named(operands.LSTM, op.inputs, -1)
    cell = graph.tensors[inputs["c"]].quantization
    coupled = inputs["input_weights_i"] < 0  # with CIFG, LiteRT would read stale memory
    return (
        not coupled and cell is not None and cell.axis is None and 2**-30 <= cell.scale < 2**-15.5
    )


def main_type(op: FileOperator, graph: FileGraph) -> str:
    indices = (*op.inputs, *op.outputs)
    return next(graph.tensors[i].type for i in (*indices[main_input(op) :], *indices) if i >= 0)


def check_floats(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if not main_type(op, graph).startswith("float"):
        yield "in integers"


def check_lstm(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    kind, table = main_type(op, graph), table_of(op)
    basic, integer = getattr(table, "kernelType", 0), not kind.startswith("float")
    known = kind == "uint8" if basic else _litert_has(op, graph) or _micro_has(op, graph)
    if integer and not known:
        yield f"in {kind} with {len(op.intermediates)} intermediate tensors"
    if (integer or basic) and table.fusedActivationFunction != ACTIVATIONS.index("tanh"):
        yield "in integer or basic form, with an activation other than tanh"
    if basic and (table.cellClip or table.projClip):
        yield "in basic form, with a clip"


def check_svdf(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if (kind := main_type(op, graph)) != "int8" and not kind.startswith("float"):
        yield f"in {kind}"


def check_dense(op: FileOperator, _: FileGraph) -> Iterator[str]:
    table = table_of(op)
    if table.weightsFormat or getattr(table, "quantSpec", None) is not None:
        yield "with shuffled or specially quantized weights"


def check_transposed(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Unless its options say otherwise, both runtimes read a 16x8 operator's bias as int64."""
    declared = table_of(op).quantizedBiasType == schema().TensorType.INT32
    if (main_type(op, graph), bias_type(op, graph)) == ("int16", "int32") and not declared:
        yield "in 16x8, with an int32 bias that its options do not declare"


def check_unquantized(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if main_type(op, graph) in NARROW:
        yield f"in {main_type(op, graph)}"
