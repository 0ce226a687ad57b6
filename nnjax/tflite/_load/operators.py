"""How each of TFLite's operators maps onto the graph's, and which forms have no mapping."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnjax._cells.int8_lstm import TinyCellParams
from nnjax._cells.micro_lstm import MicroLSTMParams
from nnjax._graph import operands
from nnjax._graph.operators import OPERATORS, arithmetic, indexing, reductions, shapes
from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._format.micro import Target, lstm_extras
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._format.reader import listed
from nnjax.tflite._format.schema import field_name
from nnjax.tflite._load import adapters, lists, micro

_NARROW = "int8", "uint8", "int16"

# These concern the graph's wiring, so the importer handles them itself.
STRUCTURAL = "WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"


@dataclasses.dataclass(frozen=True)
class Row:
    """What the graph needs to know of a kind of operator."""

    operator: Callable[..., Any]
    options: tuple[str, ...] = ()  # names from _OPTIONS, or fields of the table in snake case
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # more options, with values
    # By position, the inputs that are options and not tensors. One named None is ignored.
    reads: Mapping[int, str | None] = dataclasses.field(default_factory=dict)
    bounds: tuple[int, ...] = ()  # inputs that decide a shape in some uses
    shapes_only: bool = False  # whether it reads no value
    states: tuple[int, ...] = ()  # the inputs that its last results are written back to
    hybrid: bool = False  # whether it takes 8-bit weights beside a float input
    unscaled: tuple[str, ...] = ()  # the narrow integers that it takes without a scale
    # Where one kind stands for several operators, this gives the row for a use of it.
    refine: "Callable[[Row, FileOperator, FileGraph, Target], Row] | None" = None
    # Yields what nnjax lacks for a use of it, to follow the kind in a sentence.
    check: Callable[[FileOperator, FileGraph], Iterator[str]] | None = None


_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "activation": lambda table: ACTIVATIONS[table.fusedActivationFunction],
    "asymmetric_inputs": lambda table: table.asymmetricQuantizeInputs,
    "padding": lambda table: ("SAME", "VALID")[table.padding],
    "strides": lambda table: (table.strideH, table.strideW),
    "dilations": lambda table: (table.dilationHFactor, table.dilationWFactor),
    "window": lambda table: (table.filterHeight, table.filterWidth),
    "mode": lambda table: ("reflect", "symmetric")[table.mode],
    "count": lambda table: table.numSplits,
    "axes": lambda table: tuple(listed(table.squeezeDims)),
}


def _refine_reshape(row: Row, op: FileOperator, graph: FileGraph, _: Target) -> Row:
    """The shape is an input if that is a vector, and otherwise an option."""
    if len(op.inputs) > 1 and op.inputs[1] >= 0 and len(graph.tensors[op.inputs[1]].shape) == 1:
        return row
    shape = listed(table_of(op).newShape)
    fixed = {"shape": () if shape == [0] else tuple(shape)}
    return dataclasses.replace(row, reads={1: None}, fixed=fixed)


def _refine_product(row: Row, op: FileOperator, graph: FileGraph, target: Target) -> Row:
    """Sums of 16-bit codes are int64, unless the bias is int32."""
    bias = [graph.tensors[i].type for i in op.inputs[2:] if i >= 0]
    rounding = "short" if _main_type(op, graph) == "int16" and bias != ["int32"] else "twice"
    if (op.kind, target) == ("FULLY_CONNECTED", "litert"):
        rounding = "once"
    return dataclasses.replace(row, fixed={"rounding": rounding})


def _refine_sum(row: Row, op: FileOperator, graph: FileGraph, target: Target) -> Row:
    tensors = [graph.tensors[i] for i in op.inputs + op.outputs]
    scales = [t.quantization.scale for t in tensors if t.type == "int16" and t.quantization]
    shifts = [math.log2(scale) for scale in scales if isinstance(scale, float) and scale]
    if len(shifts) < 3 or any(abs(shift - round(shift)) >= 1e-3 for shift in shifts):
        return row
    if target == "micro" or not getattr(op.options, "potScaleInt16", False):
        return row
    combine = jnp.add if op.kind == "ADD" else jnp.subtract
    return dataclasses.replace(row, operator=functools.partial(adapters.sum_of_shifted, combine))


def _refine_svdf(row: Row, op: FileOperator, graph: FileGraph, _: Target) -> Row:
    """The integer form ignores the activation."""
    if _main_type(op, graph) != "int8":
        return row
    return dataclasses.replace(row, operator=OPERATORS["QUANTIZED_SVDF"], options=("rank",))


def _refine_lstm(row: Row, op: FileOperator, graph: FileGraph, target: Target) -> Row:
    if getattr(op.options, "kernelType", 0):
        return Row(adapters.basic_lstm, states=operands.states(operands.BASIC_LSTM))
    if _main_type(op, graph) in ("int8", "int16"):
        return _integer_lstm(row, op, graph, target)
    inputs = operands.named(operands.LSTM, op.inputs, -1)
    aliases = tuple(name for name, index in inputs.items() if index == inputs["h"] >= 0)
    if len(aliases) > 1 and "time_major" in row.options:
        return dataclasses.replace(row, operator=adapters.aliased_lstm, fixed={"aliases": aliases})
    return row


def _integer_lstm(row: Row, op: FileOperator, graph: FileGraph, target: Target) -> Row:
    """A form that only one of the runtimes has is computed as there."""
    options = tuple(name for name in row.options if name not in _RNN)
    row = dataclasses.replace(row, operator=OPERATORS["QUANTIZED_LSTM"], options=options)
    if _micro_has(op, graph) and (target == "micro" or not _litert_has(op, graph)):
        kind = functools.partial(MicroLSTMParams, dtype=_main_type(op, graph))
        return dataclasses.replace(row, fixed={"gate_scales": (), "kind": kind})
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
    return dataclasses.replace(row, fixed=fixed)


def _litert_has(op: FileOperator, graph: FileGraph) -> bool:
    return (_main_type(op, graph), len(op.intermediates)) == ("int8", 5)


def _micro_has(op: FileOperator, graph: FileGraph) -> bool:
    integer = _main_type(op, graph) in ("int8", "int16")
    return integer and op.kind != "LSTM" and not lstm_extras(op)


def _has_tiny_cell(op: FileOperator, graph: FileGraph) -> bool:
    inputs = operands.named(operands.LSTM, op.inputs, -1)
    cell = graph.tensors[inputs["c"]].quantization
    coupled = inputs["input_weights_i"] < 0  # with CIFG, LiteRT would read stale memory
    return (
        not coupled and cell is not None and cell.axis is None and 2**-30 <= cell.scale < 2**-15.5
    )


def _main_type(op: FileOperator, graph: FileGraph) -> str:
    return next(graph.tensors[i].type for i in (*op.inputs, *op.outputs) if i >= 0)


def _check_floats(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if not _main_type(op, graph).startswith("float"):
        yield "in integers"


def _check_lstm(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    kind, table = _main_type(op, graph), table_of(op)
    basic, integer = getattr(table, "kernelType", 0), not kind.startswith("float")
    known = kind == "uint8" if basic else _litert_has(op, graph) or _micro_has(op, graph)
    if integer and not known:
        yield f"in {kind} with {len(op.intermediates)} intermediate tensors"
    if (integer or basic) and table.fusedActivationFunction != ACTIVATIONS.index("tanh"):
        yield "in integer or basic form, with an activation other than tanh"
    if basic and (table.cellClip or table.projClip):
        yield "in basic form, with a clip"


def _check_svdf(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if (kind := _main_type(op, graph)) != "int8" and not kind.startswith("float"):
        yield f"in {kind}"


def _check_dense(op: FileOperator, _: FileGraph) -> Iterator[str]:
    table = table_of(op)
    if table.weightsFormat or getattr(table, "quantSpec", None) is not None:
        yield "with shuffled or specially quantized weights"


def _check_unquantized(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    if _main_type(op, graph) in _NARROW:
        yield f"in {_main_type(op, graph)}"


def _rows(*kinds: str, operator: Any = None, adapter: Any = None, **fields: Any) -> dict[str, Row]:
    """By default an operator is the graph's of the same name, which an `adapter` takes first."""
    operators = {kind: operator or OPERATORS[kind] for kind in kinds}
    if adapter:
        operators = {kind: functools.partial(adapter, f) for kind, f in operators.items()}
    return {kind: Row(f, **fields) for kind, f in operators.items()}


_RNN = "activation", "asymmetric_inputs"
_LSTM = *_RNN, "cell_clip", "proj_clip"
_BOTH_WAYS = "time_major", "merge_outputs"
_WINDOW = "activation", "padding", "strides"
_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "offset"

_product = functools.partial(_rows, hybrid=True, adapter=adapters.hybrid)
_recurrent = functools.partial(_product, check=_check_floats)
_filter = functools.partial(_product, refine=_refine_product)
_lstm = functools.partial(
    _product, states=operands.states(operands.LSTM), refine=_refine_lstm, check=_check_lstm
)
_moving = functools.partial(_rows, unscaled=_NARROW)
_on_codes = functools.partial(_moving, adapter=adapters.on_codes)
_reduction = functools.partial(_rows, options=("keep_dims",), reads={1: "axes"})

ROWS: dict[str, Row] = {
    **_rows(*sorted(arithmetic.ELEMENT_WISE), *sorted(reductions.REDUCTIONS)),
    **_rows("QUANTIZE", "DEQUANTIZE"),
    **_moving(*shapes.SHAPES, *indexing.INDEXING),
    **_recurrent("RNN", options=_RNN, states=operands.states(operands.RNN)),
    **_recurrent(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        options=(*_RNN, "time_major"),
        states=operands.states(operands.RNN),
    ),
    **_recurrent(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        options=(*_RNN, *_BOTH_WAYS),
        states=operands.states(operands.BIDIRECTIONAL_RNN),
    ),
    **_product(
        "SVDF",
        refine=_refine_svdf,
        check=_check_svdf,
        operator=adapters.svdf,
        options=(*_RNN, "rank"),
        states=operands.states(operands.SVDF),
    ),
    **_lstm("LSTM", options=_LSTM),
    **_lstm(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        operator=adapters.sequence_lstm,
        options=(*_LSTM, "time_major"),
    ),
    **_recurrent(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        options=(*_LSTM, *_BOTH_WAYS),
        states=operands.states(operands.BIDIRECTIONAL_LSTM),
    ),
    **_filter("FULLY_CONNECTED", options=(*_RNN, "keep_num_dims"), check=_check_dense),
    **_product("BATCH_MATMUL", options=("adj_x", "adj_y", "asymmetric_inputs")),
    **_filter("CONV_2D", "DEPTHWISE_CONV_2D", options=(*_WINDOW, "dilations")),
    **_product("EMBEDDING_LOOKUP", unscaled=_NARROW),
    **_rows("AVERAGE_POOL_2D", "MAX_POOL_2D", options=(*_WINDOW, "window")),
    **_rows("ADD", options=("activation",), unscaled=("int16",), refine=_refine_sum),
    **_rows("SUB", options=("activation",), refine=_refine_sum),
    **_rows("MUL", options=("activation",), unscaled=("int16",)),
    **_rows("DIV", adapter=adapters.not_zero, options=("activation",)),
    **_moving("FLOOR_DIV", "FLOOR_MOD", adapter=adapters.floor_division),
    **_rows("POW", "RSQRT", "SQRT", adapter=adapters.not_negative),
    **_rows("ABS", unscaled=("int16",)),
    **_on_codes("MAXIMUM", "MINIMUM", "NEG", "SELECT", "SELECT_V2", "ZEROS_LIKE"),
    **_moving("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", adapter=adapters.order),
    **_moving("EQUAL", adapter=adapters.equality),
    **_rows("NOT_EQUAL", adapter=adapters.equality),
    **_rows("GELU", options=("approximate",)),
    **_rows("LEAKY_RELU", options=("alpha",)),
    **_rows("SOFTMAX", options=("beta",)),
    **_rows("CUMSUM", options=("exclusive", "reverse"), reads={1: "axis"}),
    **_moving("TOPK_V2", adapter=adapters.on_codes, reads={1: "k"}, fixed={"last_of_ties": False}),
    **_moving("ARG_MAX", "ARG_MIN", "EXPAND_DIMS", reads={1: "axis"}),
    **_reduction("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"),
    **_reduction("REDUCE_MAX", "REDUCE_MIN", adapter=adapters.on_codes, unscaled=_NARROW),
    **_reduction("REDUCE_PROD", check=_check_unquantized),
    **_moving("BROADCAST_TO", reads={1: "shape"}),
    **_moving("CONCATENATION", options=("axis",)),
    **_moving("FILL", reads={0: "shape"}),
    **_moving("GATHER", options=("axis", "batch_dims")),
    **_moving("MIRROR_PAD", options=("mode",), reads={1: "paddings"}),
    **_moving("ONE_HOT", options=("axis",), reads={1: "depth"}),
    **_moving("PACK", options=("axis",)),
    **_moving("PAD", "PADV2", operator=OPERATORS["PAD"], reads={1: "paddings"}),
    **_moving("RANGE", reads={0: "start", 1: "limit", 2: "delta"}),
    **_moving("RANK", "SHAPE", shapes_only=True),
    **_moving("RESHAPE", reads={1: "shape"}, refine=_refine_reshape),
    **_moving("REVERSE_SEQUENCE", options=("seq_dim", "batch_dim")),
    **_moving("REVERSE_V2", reads={1: "axes"}),
    **_moving("SLICE", reads={2: "size"}, bounds=(1,)),
    **_moving("SPLIT", options=("count",), reads={0: "axis"}),
    **_moving("SPLIT_V", reads={1: "sizes", 2: "axis"}),
    **_moving("SQUEEZE", options=("axes",)),
    **_moving("STRIDED_SLICE", options=_MASKS, reads={3: "strides"}, bounds=(1, 2)),
    **_moving("TILE", reads={1: "multiples"}),
    **_moving("TRANSPOSE", reads={1: "order"}),
    **_moving("UNPACK", options=("axis",)),
    **_moving(lists.PREFIX + "Reserve", operator=lists.reserve, reads={0: "shape", 1: "count"}),
    **_moving(lists.PREFIX + "SetItem", operator=lists.set_item),
    **_moving(lists.PREFIX + "GetItem", operator=lists.get_item, reads={2: None}),
    **_moving(lists.PREFIX + "Length", operator=lists.length, shapes_only=True),
    **_moving(
        lists.PREFIX + "FromTensor", lists.PREFIX + "Stack", operator=lists.same, reads={1: None}
    ),
}
# For 16-bit codes, LiteRT computes these by methods that nnjax lacks.
_ONLY_8_BITS = {"BATCH_MATMUL", "GELU", "HARD_SWISH", "LOG_SOFTMAX", "PRELU"}


def translate(
    op: FileOperator, graph: FileGraph, target: Target = "litert"
) -> tuple[Row, dict[str, Any]]:
    """Returns the row for this use of an operator, and the values of its options."""
    row = ROWS[op.kind]
    row = row.refine(row, op, graph, target) if row.refine else row
    if target == "micro" and (own := micro.OPERATORS.get((op.kind, _main_type(op, graph)))):
        row = dataclasses.replace(row, operator=own)
    table = table_of(op)
    options = {
        name: _OPTIONS[name](table) if name in _OPTIONS else getattr(table, field_name(name))
        for name in row.options
    }
    return row, options | dict(row.fixed)


def problems(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Describes each thing about an operator that nnjax lacks."""
    if op.kind not in ROWS and op.kind not in STRUCTURAL:
        yield op.kind
        return
    tensors = [graph.tensors[i] for i in (*op.inputs, *op.outputs) if i >= 0]
    yield from (f"{op.kind} with {tensor.problem}" for tensor in tensors if tensor.problem)
    if op.kind in STRUCTURAL or not tensors:
        return
    row = ROWS[op.kind]
    yield from (f"{op.kind} {problem}" for problem in (row.check(op, graph) if row.check else ()))
    if not row.states:
        if op.kind in _ONLY_8_BITS and any(t.type == "int16" and t.quantization for t in tensors):
            yield f"{op.kind} with 16-bit activations (16x8)"
        for t in tensors:
            if t.type in _NARROW and not t.quantization and t.type not in row.unscaled:
                yield f"{op.kind} on {t.type} without a scale"
    for t in tensors if row.hybrid else ():
        if t.type == "int64" and t.data is not None and (t.data != np.int32(t.data)).any():
            yield f"{op.kind} with a bias beyond the range of int32"
    if row.hybrid and tensors[-1].type.startswith("float"):
        for t in tensors:
            if t.type == "int8" and t.quantization and t.quantization.zero_point:
                yield f"{op.kind} with hybrid weights that have a zero point"

    table = table_of(op)
    # Outside the recurrent operators, LiteRT applies only the four that clamp.
    activations = len(ACTIVATIONS) if row.states else 4 if "activation" in row.options else 1
    if not 0 <= (code := getattr(table, "fusedActivationFunction", 0)) < activations:
        yield f"{op.kind} with the fused activation {code}"
    for name in "padding", "mode":
        if getattr(table, name, 0) not in (0, 1):
            yield f"{op.kind} with the {name} {getattr(table, name)}"
