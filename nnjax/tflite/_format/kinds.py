"""Groups of operators that several passes treat alike, and where they have their operands."""

from nnjax.tflite._format.graph import FileGraph, FileOperator

COMPARISONS = {"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}
# These only move or choose values.
MOVING = set(
    """BROADCAST_TO CONCATENATION DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP EXPAND_DIMS GATHER GATHER_ND
    MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD ONE_HOT PACK PAD PADV2 RANK REDUCE_MAX REDUCE_MIN RESHAPE
    REVERSE_SEQUENCE REVERSE_V2 SELECT SELECT_V2 SHAPE SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE
    TILE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)
# By the axis of their weights that runs over the output's channels.
PRODUCTS = {"FULLY_CONNECTED": 0, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}
# The position of the input whose type decides how an operator runs, where it is not the first.
MAIN_INPUT = {"EMBEDDING_LOOKUP": 1, "FILL": 1, "SELECT_V2": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}


def main_input(op: FileOperator) -> int:
    return MAIN_INPUT.get(op.kind, 0)


def bias_position(op: FileOperator) -> int:
    return 3 if op.kind == "TRANSPOSE_CONV" else 2


def bias_of(op: FileOperator) -> int:
    """The bias's tensor, or -1."""
    return next(iter(op.inputs[bias_position(op) :]), -1)


def bias_type(op: FileOperator, graph: FileGraph) -> str | None:
    return graph.tensors[index].type if (index := bias_of(op)) >= 0 else None
