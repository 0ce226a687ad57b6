"""How each of TFLite's operators maps onto the graph's, and which forms have no mapping."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nnjax._graph.operators import OPERATORS
from nnjax.tflite import _adapters
from nnjax.tflite._file import FileGraph, FileOperator, listed
from nnjax.tflite._schema import field_name, schema

ACTIVATIONS = "identity", "relu", "relu1", "relu6", "tanh", "sign_bit"  # by code

# These concern the graph's wiring, so the importer handles them itself.
STRUCTURAL = "WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"


class Row(NamedTuple):
    # For each input, "_" for a tensor, or the option that it is. Any further ones are tensors.
    inputs: str = ""
    table: str | None = None  # the schema's options
    options: str = ""  # names from _OPTIONS, or fields of the table in snake case
    states: tuple[int, ...] = ()  # the inputs that its last results are written back to
    operator: Callable[..., Any] | None = None  # if not the graph's, of the same name


def _activation(table: Any) -> str:
    return ACTIVATIONS[table.fusedActivationFunction]


_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "activation": _activation,
    "asymmetric_inputs": lambda table: table.asymmetricQuantizeInputs,
    "padding": lambda table: ("SAME", "VALID")[table.padding],
    "strides": lambda table: (table.strideH, table.strideW),
    "dilations": lambda table: (table.dilationHFactor, table.dilationWFactor),
    "window": lambda table: (table.filterHeight, table.filterWidth),
    "mode": lambda table: ("reflect", "symmetric")[table.mode],
    "count": lambda table: table.numSplits,
    "axes": lambda table: tuple(listed(table.squeezeDims)),
}

_RNN = "activation asymmetric_inputs"
_LSTM = f"{_RNN} cell_clip proj_clip"
_CONVOLUTION = "activation padding strides dilations"
_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset"

ROWS: dict[str, Row] = {
    "RNN": Row("", "RNN", _RNN, (4,)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Row("", "SequenceRNN", f"{_RNN} time_major", (4,)),
    "BIDIRECTIONAL_SEQUENCE_RNN": Row(
        "", "BidirectionalSequenceRNN", f"{_RNN} time_major merge_outputs", (4, 8)
    ),
    "SVDF": Row("", "SVDF", f"{_RNN} rank", (4,), _adapters.svdf),
    "LSTM": Row("", "LSTM", _LSTM, (18, 19)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Row(
        "", "UnidirectionalSequenceLSTM", f"{_LSTM} time_major", (18, 19), _adapters.sequence_lstm
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Row(
        "", "BidirectionalSequenceLSTM", f"{_LSTM} time_major merge_outputs", (35, 36, 37, 38)
    ),
    "TOPK_V2": Row("_ k", operator=_adapters.top_k),
    "FULLY_CONNECTED": Row("", "FullyConnected", f"{_RNN} keep_num_dims"),
    "BATCH_MATMUL": Row("", "BatchMatMul", "adj_x adj_y asymmetric_inputs"),
    "CONV_2D": Row("", "Conv2D", _CONVOLUTION),
    "DEPTHWISE_CONV_2D": Row("", "DepthwiseConv2D", _CONVOLUTION),
    "AVERAGE_POOL_2D": Row("", "Pool2D", "activation padding strides window"),
    "MAX_POOL_2D": Row("", "Pool2D", "activation padding strides window"),
    **{name: Row("", name.title(), "activation") for name in ("ADD", "SUB", "MUL", "DIV")},
    "GELU": Row("", "Gelu", "approximate"),
    "LEAKY_RELU": Row("", "LeakyRelu", "alpha"),
    "SOFTMAX": Row("", "Softmax", "beta"),
    "L2_NORMALIZATION": Row("", "L2Norm"),
    "CUMSUM": Row("_ axis", "Cumsum", "exclusive reverse"),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "EXPAND_DIMS"), Row("_ axis")),
    **dict.fromkeys(
        ("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"),
        Row("_ axes", "Reducer", "keep_dims"),
    ),
    "BROADCAST_TO": Row("_ shape"),
    "CONCATENATION": Row("", "Concatenation", "axis"),
    "FILL": Row("shape"),
    "GATHER": Row("", "Gather", "axis batch_dims"),
    "MIRROR_PAD": Row("_ paddings", "MirrorPad", "mode"),
    "ONE_HOT": Row("_ depth", "OneHot", "axis"),
    "PACK": Row("", "Pack", "axis"),
    **dict.fromkeys(("PAD", "PADV2"), Row("_ paddings", operator=OPERATORS["PAD"])),
    "RANGE": Row("start limit delta"),
    "RESHAPE": Row("_ shape"),
    "REVERSE_SEQUENCE": Row("", "ReverseSequence", "seq_dim batch_dim"),
    "REVERSE_V2": Row("_ axes"),
    "SLICE": Row("_ _ size"),
    "SPLIT": Row("axis", "Split", "count"),
    "SPLIT_V": Row("_ sizes axis"),
    "SQUEEZE": Row("", "Squeeze", "axes"),
    "STRIDED_SLICE": Row("_ _ _ strides", "StridedSlice", _MASKS),
    "TILE": Row("_ multiples"),
    "TRANSPOSE": Row("_ order"),
    "UNPACK": Row("", "Unpack", "axis"),
}
# The rest take tensors alone, and have no options.
ROWS |= {name: Row() for name in OPERATORS.keys() - ROWS.keys() - set(STRUCTURAL)}


def table_of(op: FileOperator, name: str | None) -> Any:
    """An operator's options. A file may leave out a table that holds only defaults."""
    if name is None:
        return None
    kind = getattr(schema(), f"{name}OptionsT")
    return op.options if isinstance(op.options, kind) else kind()


def translate(op: FileOperator, graph: FileGraph) -> tuple[Row, dict[str, Any]]:
    """Returns the row, with its operator filled in, and the options from the table."""
    row = ROWS[op.kind]
    row = row._replace(operator=row.operator or OPERATORS[op.kind])
    table = table_of(op, row.table)
    options = {
        name: _OPTIONS[name](table) if name in _OPTIONS else getattr(table, field_name(name))
        for name in row.options.split()
    }
    if op.kind == "RESHAPE" and not _has_shape_input(op, graph):
        shape = listed(table_of(op, "Reshape").newShape)
        return row._replace(inputs="_ -"), {"shape": () if shape == [0] else tuple(shape)}
    if op.kind == "LSTM" and table.kernelType:
        return Row(states=(1, 4), operator=_adapters.basic_lstm), {}
    if "LSTM" in op.kind and graph.tensors[op.inputs[0]].type == "int8":
        *sums, hidden = (graph.tensors[i].quantization for i in op.intermediates)
        del options["activation"], options["asymmetric_inputs"]
        options["gate_scales"] = tuple(q.scale if q else 0.0 for q in sums)
        if hidden is not None:
            options["hidden_scale"], options["hidden_zero_point"] = hidden[:2]
        if _has_tiny_cell(op, graph):
            options["tiny_cell"] = True
            warnings.warn(
                f"The model's {op.kind} has a cell scale below 2**-15, for which LiteRT skips the "
                "cell's tanh. nnjax gives LiteRT's numbers, which are not an LSTM's.",
                stacklevel=1,
            )
        return row._replace(operator=OPERATORS["QUANTIZED_LSTM"]), options
    if op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        aliases = tuple(i for i, index in enumerate(op.inputs) if (index,) == op.inputs[18:19])
        if len(aliases) > 1:
            return row._replace(operator=_adapters.aliased_lstm), options | {"aliases": aliases}
    return row, options


def _has_tiny_cell(op: FileOperator, graph: FileGraph) -> bool:
    cell = graph.tensors[op.inputs[19]].quantization if len(op.inputs) > 19 else None
    coupled = min(op.inputs[1:2], default=-1) < 0  # with CIFG, LiteRT would read stale memory
    return (
        not coupled and cell is not None and cell.axis is None and 2**-30 <= cell.scale < 2**-15.5
    )


def _has_shape_input(op: FileOperator, graph: FileGraph) -> bool:
    return len(op.inputs) > 1 and op.inputs[1] >= 0 and len(graph.tensors[op.inputs[1]].shape) == 1


def problems(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Describes each thing about an operator that nnjax lacks."""
    if op.kind not in ROWS and op.kind not in STRUCTURAL:
        yield op.kind
        return
    tensors = [graph.tensors[i] for i in (*op.inputs, *op.outputs) if i >= 0]
    yield from (f"{op.kind} with {tensor.problem}" for tensor in tensors if tensor.problem)
    if op.kind in STRUCTURAL or not tensors:
        return
    first, table = tensors[0], table_of(op, ROWS[op.kind].table)
    integer = first.type not in ("float32", "float16")
    converts = op.kind in ("QUANTIZE", "DEQUANTIZE")
    if "LSTM" in op.kind and integer:
        basic = op.kind == "LSTM" and table.kernelType and first.type == "uint8"
        if not basic and (first.type != "int8" or len(op.intermediates) != 5 or "BI" in op.kind):
            yield f"{op.kind} in {first.type} with {len(op.intermediates)} intermediate tensors"
    elif ROWS[op.kind].states and integer:
        yield f"{op.kind} in integers"
    elif not converts and any(t.type == "int16" and t.quantization for t in tensors):
        yield f"{op.kind} with 16-bit activations (16x8)"

    code = getattr(table, "fusedActivationFunction", 0)
    # Outside the recurrent operators, LiteRT applies only the four that clamp.
    row = ROWS[op.kind]
    if (
        not 0
        <= code
        < (len(ACTIVATIONS) if row.states else 4 if "activation" in row.options else 1)
    ):
        yield f"{op.kind} with the fused activation {code}"
    if "LSTM" in op.kind and (integer or getattr(table, "kernelType", None)) and code != 4:
        yield f"{op.kind} in integer or basic form, with an activation other than tanh"
    if getattr(table, "kernelType", 0) and (table.cellClip or table.projClip):
        yield f"{op.kind} in basic form, with a clip"
    if getattr(table, "weightsFormat", 0) or getattr(table, "quantSpec", None) is not None:
        yield f"{op.kind} with shuffled or specially quantized weights"
    for name in "padding", "mode":
        if getattr(table, name, 0) not in (0, 1):
            yield f"{op.kind} with the {name} {getattr(table, name)}"
