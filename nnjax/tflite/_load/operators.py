"""The table that maps TFLite's operators onto the graph's, and the checks for unsupported forms."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnjax._graph import operands
from nnjax._graph.graph import Operator
from nnjax._graph.operators import OPERATORS, element_wise, indexing, reductions, shapes
from nnjax.tflite._format.graph import NARROW, FileGraph, FileOperator
from nnjax.tflite._format.options import ACTIVATIONS, table_of
from nnjax.tflite._format.reader import listed
from nnjax.tflite._format.schema import field_name
from nnjax.tflite._load import adapters, lists, micro, variants
from nnjax.tflite._load.variants import OperatorSpec
from nnjax.tflite._targets import Target
from nnjax.tflite._targets.operators import STRUCTURAL, main_type

# How to read each option that is not simply the field of that name in the operator's options table.
_OPTIONS: dict[str, Callable[[Any], object]] = {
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


def _specs(
    *kinds: str, operator: Operator | None = None, adapter: Operator | None = None, **fields: Any
) -> dict[str, OperatorSpec]:
    """Returns an `OperatorSpec` with these `fields` for each of the `kinds`.

    `operator` defaults to the graph's operator of the same name. An `adapter` wraps it, and is
    called with it as the first argument.
    """
    operators = {kind: operator or OPERATORS[kind] for kind in kinds}
    if adapter:
        operators = {kind: functools.partial(adapter, f) for kind, f in operators.items()}
    return {kind: OperatorSpec(f, **fields) for kind, f in operators.items()}


_HYBRID = "activation", "asymmetric_inputs"
_LSTM = *_HYBRID, "cell_clip", "proj_clip"
_BOTH_WAYS = "time_major", "merge_outputs"
_WINDOW = "activation", "padding", "strides"
_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "offset"

_product = functools.partial(_specs, hybrid=True, adapter=adapters.hybrid)
_recurrent = functools.partial(_product, check=variants.check_floats)
_filter = functools.partial(_product, refine=variants.refine_product)
_lstm = functools.partial(
    _product,
    states=operands.states(operands.LSTM),
    refine=variants.refine_lstm,
    check=variants.check_lstm,
)
_moving = functools.partial(_specs, unscaled=NARROW)
_on_codes = functools.partial(_moving, adapter=adapters.on_codes)
_reduction = functools.partial(_specs, options=("keep_dims",), reads={1: "axes"})

# A later entry replaces an earlier one, so the first three lines give the defaults.
SPECS: dict[str, OperatorSpec] = {
    **_specs(*sorted(element_wise.ELEMENT_WISE), *sorted(reductions.REDUCTIONS)),
    **_specs("QUANTIZE", "DEQUANTIZE"),
    **_moving(*shapes.SHAPES, *indexing.INDEXING),
    **_recurrent("RNN", options=_HYBRID, states=operands.states(operands.RNN)),
    **_recurrent(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        options=(*_HYBRID, "time_major"),
        states=operands.states(operands.RNN),
    ),
    **_recurrent(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        options=(*_HYBRID, *_BOTH_WAYS),
        states=operands.states(operands.BIDIRECTIONAL_RNN),
    ),
    **_product(
        "SVDF",
        refine=variants.refine_svdf,
        check=variants.check_svdf,
        operator=adapters.svdf,
        options=(*_HYBRID, "rank"),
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
    **_filter("FULLY_CONNECTED", options=(*_HYBRID, "keep_num_dims"), check=variants.check_dense),
    **_product("BATCH_MATMUL", options=("adj_x", "adj_y", "asymmetric_inputs")),
    **_filter("CONV_2D", "DEPTHWISE_CONV_2D", options=(*_WINDOW, "dilations")),
    **_filter(
        "TRANSPOSE_CONV", options=_WINDOW, reads={0: "shape"}, check=variants.check_transposed
    ),
    **_product("EMBEDDING_LOOKUP", unscaled=NARROW),
    **_specs("AVERAGE_POOL_2D", "MAX_POOL_2D", options=(*_WINDOW, "window")),
    **_specs("ADD", options=("activation",), unscaled=("int16",), refine=variants.refine_sum),
    **_specs("SUB", options=("activation",), refine=variants.refine_sum),
    **_specs("MUL", options=("activation",), unscaled=("int16",)),
    **_specs("DIV", adapter=adapters.not_zero, options=("activation",)),
    **_moving("FLOOR_DIV", "FLOOR_MOD", adapter=adapters.floor_division),
    **_specs("POW", "RSQRT", "SQRT", adapter=adapters.not_negative),
    **_specs("ABS", unscaled=("int16",)),
    **_on_codes("MAXIMUM", "MINIMUM", "NEG", "SELECT", "SELECT_V2", "ZEROS_LIKE"),
    **_moving("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", adapter=adapters.order),
    **_moving("EQUAL", adapter=adapters.equality),
    **_specs("NOT_EQUAL", adapter=adapters.equality),
    **_specs("GELU", options=("approximate",)),
    **_specs("LEAKY_RELU", options=("alpha",)),
    **_specs("SOFTMAX", options=("beta",)),
    **_specs("CUMSUM", options=("exclusive", "reverse"), reads={1: "axis"}),
    **_moving("TOPK_V2", adapter=adapters.on_codes, reads={1: "k"}, fixed={"last_of_ties": False}),
    **_moving("ARG_MAX", "ARG_MIN", "EXPAND_DIMS", reads={1: "axis"}),
    **_reduction("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"),
    **_reduction("REDUCE_MAX", "REDUCE_MIN", adapter=adapters.on_codes, unscaled=NARROW),
    **_reduction("REDUCE_PROD", check=variants.check_unquantized),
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
    **_moving("RESHAPE", reads={1: "shape"}, refine=variants.refine_reshape),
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


def states_of(op: FileOperator) -> tuple[int, ...]:
    """Returns the positions of a fused recurrent operator's state inputs, or () for any other."""
    return SPECS[op.kind].states if op.kind in SPECS else ()


def translate(
    op: FileOperator, graph: FileGraph, target: Target = "litert"
) -> tuple[OperatorSpec, dict[str, Any]]:
    """Returns the spec for this use of an operator, and the values of its options."""
    spec = SPECS[op.kind]
    spec = spec.refine(spec, op, graph, target) if spec.refine else spec
    if target == "micro" and (own := micro.OPERATORS.get((op.kind, main_type(op, graph)))):
        spec = dataclasses.replace(spec, operator=own)
    table = table_of(op)
    options = {
        name: _OPTIONS[name](table) if name in _OPTIONS else getattr(table, field_name(name))
        for name in spec.options
    }
    return spec, options | dict(spec.fixed)


def problems(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Yields a description of each feature of this operator that nnjax does not support."""
    if op.kind not in SPECS and op.kind not in STRUCTURAL:
        yield op.kind
        return
    tensors = [graph.tensors[i] for i in (*op.inputs, *op.outputs) if i >= 0]
    yield from (f"{op.kind} with {tensor.problem}" for tensor in tensors if tensor.problem)
    if op.kind in STRUCTURAL or not tensors:
        return
    spec = SPECS[op.kind]
    yield from (f"{op.kind} {problem}" for problem in (spec.check(op, graph) if spec.check else ()))
    if not spec.states:
        if op.kind in _ONLY_8_BITS and any(t.type == "int16" and t.quantization for t in tensors):
            yield f"{op.kind} with 16-bit activations (16x8)"
        for t in tensors:
            if t.type in NARROW and not t.quantization and t.type not in spec.unscaled:
                yield f"{op.kind} on {t.type} without a scale"
    for t in tensors if spec.hybrid else ():
        if t.type == "int64" and t.data is not None and (t.data != np.int32(t.data)).any():
            yield f"{op.kind} with a bias beyond the range of int32"
    if spec.hybrid and tensors[-1].type.startswith("float"):
        for t in tensors:
            if t.type == "int8" and t.quantization and t.quantization.zero_point:
                yield f"{op.kind} with hybrid weights that have a zero point"

    table = table_of(op)
    # Outside the recurrent operators, LiteRT applies only the first four activations: none and the
    # three ReLUs.
    activations = len(ACTIVATIONS) if spec.states else 4 if "activation" in spec.options else 1
    if not 0 <= (code := getattr(table, "fusedActivationFunction", 0)) < activations:
        yield f"{op.kind} with the fused activation {code}"
    for name in "padding", "mode":
        if getattr(table, name, 0) not in (0, 1):
            yield f"{op.kind} with the {name} {getattr(table, name)}"
