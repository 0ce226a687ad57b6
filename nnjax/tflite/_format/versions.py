"""The version that an operator needs, so that an older runtime refuses what it would get wrong.

The numbers are those of LiteRT's `op_version.cc`.
"""

from collections.abc import Iterator

from nnjax.tflite._format.graph import FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.kinds import main_input
from nnjax.tflite._format.options import table_of

_INT8_FROM_2 = """ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE
    EXP GATHER GELU GREATER GREATER_EQUAL L2_NORMALIZATION LESS LESS_EQUAL LOG LOGISTIC LOG_SOFTMAX
    MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN
    REDUCE_PROD RELU RELU6 RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQRT SQUARED_DIFFERENCE STRIDED_SLICE
    SUB SUM TANH TOPK_V2 TRANSPOSE UNPACK EQUAL FLOOR_MOD"""
_INT16_FROM_3 = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION DEQUANTIZE FILL
    FLOOR_DIV GATHER_ND GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD PACK PAD PADV2
    REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH TOPK_V2"""

# By the type of the main input, the version that brought it to each operator.
_TYPES: dict[str, dict[str, int]] = {
    "int8": {
        **dict.fromkeys(_INT8_FROM_2.split(), 2),
        **dict.fromkeys(("BROADCAST_TO", "CAST", "CONV_2D", "DEPTHWISE_CONV_2D", "FILL"), 3),
        **dict.fromkeys(("FLOOR_DIV", "REVERSE_V2", "SVDF", "TILE"), 3),
        "FULLY_CONNECTED": 4,
    },
    "int16": {
        **dict.fromkeys(("EXP", "FLOOR_MOD", "LEAKY_RELU", "LOG", "REDUCE_PROD", "SQRT"), 2),
        **dict.fromkeys(_INT16_FROM_3.split(), 3),
        **dict.fromkeys(("CONV_2D", "DYNAMIC_UPDATE_SLICE", "GATHER", "MAXIMUM", "MINIMUM"), 4),
        **dict.fromkeys(("MUL", "NOT_EQUAL", "SLICE", "SPLIT", "UNPACK"), 4),
        **dict.fromkeys(("DEPTHWISE_CONV_2D", "EQUAL", "SUB", "TRANSPOSE"), 5),
        **{"FULLY_CONNECTED": 7, "UNIDIRECTIONAL_SEQUENCE_LSTM": 5},
    },
    "uint8": dict.fromkeys(("ABS", "GELU", "RELU", "UNPACK"), 2),
    "bool": {
        **dict.fromkeys(("FILL", "REVERSE_V2"), 2),
        **dict.fromkeys(("ARG_MAX", "ARG_MIN", "GATHER", "STRIDED_SLICE", "TRANSPOSE"), 3),
        **{"UNPACK": 3, "GATHER_ND": 5, "PAD": 5, "PADV2": 5},
    },
    "int32": {"SIGN": 2, "SPLIT": 3, "ABS": 5},
    "int64": {"RANGE": 2, "ADD": 4, "SUB": 4, "MUL": 5},
    "float16": {"DEQUANTIZE": 3},
    "float32": {"FLOOR_DIV": 2},
}
_FIVE_AXES = {"PAD": 4, "PADV2": 4, "SELECT": 3, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCAST_OVER_FIVE_AXES = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}
# For int8 weights beside floats: plain, with asymmetric inputs, and with a scale for each channel.
_HYBRID = {
    "FULLY_CONNECTED": (3, 9, 12),
    "CONV_2D": (2, 2, 5),
    "DEPTHWISE_CONV_2D": (4, 4, 6),
    "BATCH_MATMUL": (1, 4, 1),
    "LSTM": (3, 4, 3),
    "SVDF": (2, 4, 2),
    **dict.fromkeys(
        ("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"), (2, 3, 2)
    ),
    **dict.fromkeys(("UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"), (2, 3, 2)),
}
# The version that brought an option, where it is set.
_OPTIONS = {
    "FULLY_CONNECTED": {"keepNumDims": 5, "quantizedBiasType": 11},
    "GATHER": {"batchDims": 5},
    "LSTM": {"kernelType": 2},
    "TRANSPOSE_CONV": {"fusedActivationFunction": 4, "quantizedBiasType": 5},
    "STRIDED_SLICE": {"ellipsisMask": 6, "newAxisMask": 6, "offset": 8},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"diagonalRecurrentTensors": 4},
}


def version(op: FileOperator, graph: FileGraph) -> int:
    inputs = [graph.tensors[i] for i in op.inputs if i >= 0]
    if not inputs or not op.outputs:
        return 1
    return max(_needs(op, inputs, graph.tensors[op.outputs[0]]))


def _needs(op: FileOperator, inputs: list[FileTensor], output: FileTensor) -> Iterator[int]:
    kind, table, main = op.kind, table_of(op), inputs[main_input(op)]
    by_channel = any(t.quantization and t.quantization.axis is not None for t in (*inputs, output))
    yield _TYPES.get(main.type, {}).get(kind, 1)
    yield from (n for field, n in _OPTIONS.get(kind, {}).items() if getattr(table, field))
    if max(len(t.shape) for t in inputs) > 4:
        yield _FIVE_AXES.get(kind, 1)
        yield _BROADCAST_OVER_FIVE_AXES.get(kind, 1) if main.shape != inputs[-1].shape else 1
    if kind in _HYBRID and main.type == "float32" and inputs[1].type == "int8":
        plain, asymmetric, per_channel = _HYBRID[kind]
        yield asymmetric if getattr(table, "asymmetricQuantizeInputs", False) else plain
        yield per_channel if by_channel else 1
    match kind:
        case "BROADCAST_TO":
            yield 2
        case "CAST" if output.type == "int8":
            yield 3
        case "CONV_2D" if main.shape[3] != inputs[1].shape[3]:
            yield 6
        case "DEPTHWISE_CONV_2D" if table.dilationHFactor * table.dilationWFactor > 1:
            yield 2
        case "DEQUANTIZE" if by_channel:
            yield 5
        case "DYNAMIC_UPDATE_SLICE" if inputs[2].type == "int64":
            yield 2
        case "EMBEDDING_LOOKUP" if by_channel:
            yield 4
        case "FULLY_CONNECTED" if len(op.inputs) == 2:
            yield 6
        case "MUL" if main.quantization and inputs[1].quantization and output.quantization:
            product = main.quantization.scale * inputs[1].quantization.scale
            yield 3 if product >= output.quantization.scale else 1
        case "QUANTIZE":
            yield 3 if by_channel else 2 if output.type == "int16" else 1
        case "TRANSPOSE_CONV":
            yield 3 if len(inputs) == 4 else 2 if inputs[1].type == "int8" else 1
