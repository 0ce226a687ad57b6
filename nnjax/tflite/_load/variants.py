"""`OperatorSpec`, and the functions for the kinds of operator that have several variants.

A `refine_` function picks the variant for one use of an operator. A `check_` function yields a
description of each unsupported feature of that use.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping

import jax.numpy as jnp

from nnjax._cells.int8_lstm import TinyCellParams
from nnjax._cells.micro_lstm import MicroLSTMParams
from nnjax._graph import operands
from nnjax._graph.graph import Operator
from nnjax._graph.operators import OPERATORS
from nnjax.tflite._format.graph import NARROW, FileGraph, FileOperator
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._format.reader import listed
from nnjax.tflite._format.schema import schema
from nnjax.tflite._load import adapters
from nnjax.tflite._targets import Target
from nnjax.tflite._targets.fused_lstm import LSTMVariant, extras
from nnjax.tflite._targets.operators import bias_type, main_type


@dataclasses.dataclass(frozen=True)
class OperatorSpec:
    """How one kind of TFLite operator maps onto an operation of the graph."""

    operator: Operator
    # The options to read: fields of its options table in snake case, or `operators._OPTIONS` keys.
    options: tuple[str, ...] = ()
    # Further options, with their values.
    fixed: Mapping[str, object] = dataclasses.field(default_factory=dict)
    # The inputs that are passed as options, as position: option name. A name of None drops one.
    reads: Mapping[int, str | None] = dataclasses.field(default_factory=dict)
    # The positions of inputs that decide a shape only in some uses, such as the start of a SLICE.
    # Unlike those in `reads`, they stay tensors and may be computed.
    bounds: tuple[int, ...] = ()
    shapes_only: bool = False  # whether it reads only its inputs' shapes
    states: tuple[int, ...] = ()  # the inputs that its last results are written back to
    hybrid: bool = False  # whether it takes 8-bit weights beside a float input
    unscaled: tuple[str, ...] = ()  # the 8-bit and 16-bit types that it takes without a scale
    # For a kind with several variants, this returns the spec for one use of it.
    refine: "Callable[[OperatorSpec, FileOperator, FileGraph, Target], OperatorSpec] | None" = None
    # Yields the unsupported features of one use, as phrases that follow the kind: "in integers".
    check: Callable[[FileOperator, FileGraph], Iterator[str]] | None = None


def refine_reshape(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, _: Target
) -> OperatorSpec:
    """Takes the new shape from the second input if that is a vector, or else from the options.

    A file may declare a wrong shape for a tensor that is not constant. For such an input, the
    choice waits until its value is known.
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
    """Picks the `Rounding` with which the target rescales a product's integer sums.

    An int16 input has int64 sums and "short" rounding, unless its bias is int32. Other sums are
    rounded "twice". LiteRT's FULLY_CONNECTED always rounds "once".
    """
    narrow = main_type(op, graph) != "int16" or bias_type(op, graph) == "int32"
    rounding = "twice" if narrow else "short"
    if (op.kind, target) == ("FULLY_CONNECTED", "litert"):
        rounding = "once"
    return dataclasses.replace(spec, fixed={"rounding": rounding})


def refine_sum(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    """Picks LiteRT's int16 sum by shifts, if the options ask and all scales are powers of two."""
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
    """Picks the integer SVDF for an int8 input. That form ignores the activation."""
    if main_type(op, graph) != "int8":
        return spec
    return dataclasses.replace(spec, operator=OPERATORS["QUANTIZED_SVDF"], options=("rank",))


def refine_lstm(
    spec: OperatorSpec, op: FileOperator, graph: FileGraph, target: Target
) -> OperatorSpec:
    """Picks the basic LSTM, an integer one, or a float one whose weights may alias its state."""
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
    """Picks LiteRT's or Micro's integer LSTM.

    If only one of the two runtimes supports this form, that one is followed, whatever the target.
    """
    options = tuple(
        name for name in spec.options if name not in ("activation", "asymmetric_inputs")
    )
    spec = dataclasses.replace(spec, operator=OPERATORS["QUANTIZED_LSTM"], options=options)
    if _micro_has(op, graph) and (target == "micro" or not _litert_has(op, graph)):
        kind = functools.partial(MicroLSTMParams, dtype=main_type(op, graph))
        return dataclasses.replace(spec, fixed={"gate_scales": (), "kind": kind})
    *sums, hidden = (graph.tensors[i].quantization for i in op.intermediates)
    fixed: dict[str, object] = {"gate_scales": tuple(q.scale if q else 0.0 for q in sums)}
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
    return integer and op.kind != "LSTM" and not extras(LSTMVariant.of(op, graph))


def _has_tiny_cell(op: FileOperator, graph: FileGraph) -> bool:
    """Returns whether the cell's scale is so small that LiteRT skips the cell's tanh."""
    inputs = operands.named(operands.LSTM, op.inputs, -1)
    cell = graph.tensors[inputs["c"]].quantization
    # With coupled gates, LiteRT's result depends on stale memory, so nnjax does not imitate it.
    coupled = inputs["input_weights_i"] < 0
    return (
        not coupled and cell is not None and cell.axis is None and 2**-30 <= cell.scale < 2**-15.5
    )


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
