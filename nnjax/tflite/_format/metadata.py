"""Keeping a file's metadata true when its tensors and operators change."""

import re

from nnjax._base.checks import printable
from nnjax.tflite._format.graph import File
from nnjax.tflite._format.links import operators_of
from nnjax.tflite._format.versions import version

_RUNTIME = "min_runtime_version"
# These refer to tensors and operators by their indices.
_STALE = "OfflineMemoryAllocation", "model_control_dependencies"

# For each release of the runtime, the operators' versions that it brought, as LiteRT's
# `runtime_version.cc` has them. All the others that nnjax knows are in the oldest release here.
_OLDEST = 1, 14, 0
_RELEASES = {
    (1, 15, 0): """DEQUANTIZE:3 GATHER:3 HARD_SWISH:1 IF:1 MUL:3 QUANTIZE:2 SUM:2 TRANSPOSE:3
        WHILE:1""",
    (2, 0, 0): "FULLY_CONNECTED:5",
    (2, 1, 0): "FULLY_CONNECTED:6 RELU:2 STRIDED_SLICE:3",
    (2, 2, 0): """DEPTHWISE_CONV_2D:4 DEQUANTIZE:4 REVERSE_V2:2 SELECT_V2:1 STRIDED_SLICE:4 SVDF:3
        TILE:2 TRANSPOSE_CONV:2 UNPACK:3""",
    (2, 3, 0): """AVERAGE_POOL_2D:3 BATCH_MATMUL:1 BIDIRECTIONAL_SEQUENCE_RNN:3 CONCATENATION:3
        CONV_2D:4 DEPTHWISE_CONV_2D:5 DIV:2 EQUAL:3 FILL:2 FULLY_CONNECTED:7 GATHER_ND:2
        LEAKY_RELU:2 LOGISTIC:3 LSTM:4 MAXIMUM:3 MAX_POOL_2D:3 MINIMUM:3 MIRROR_PAD:2 MUL:4
        NOT_EQUAL:3 PACK:3 RNN:3 SOFTMAX:3 SPLIT:4 SPLIT_V:2 SUB:3 SVDF:4 TANH:3 TRANSPOSE:4
        TRANSPOSE_CONV:3 UNIDIRECTIONAL_SEQUENCE_LSTM:3 UNIDIRECTIONAL_SEQUENCE_RNN:3 UNPACK:4""",
    (2, 4, 0): """ABS:2 ADD:3 BATCH_MATMUL:3 CONV_2D:5 CUMSUM:1 GATHER:4 MEAN:3 PAD:3 PADV2:3
        SLICE:4 SUB:4 TRANSPOSE:5""",
    (2, 5, 0): """ABS:3 BATCH_MATMUL:4 BROADCAST_TO:2 CALL_ONCE:1 FILL:3 GATHER:5 GATHER_ND:3
        REDUCE_MAX:3 REDUCE_MIN:3 RELU:3 RELU6:3 REVERSE_V2:3 RSQRT:2 SLICE:5 SQUARED_DIFFERENCE:2
        SQUEEZE:2 STRIDED_SLICE:5""",
    (2, 6, 0): """ABS:4 ADD:4 ASSIGN_VARIABLE:1 MUL:5 PAD:4 PADV2:4 READ_VARIABLE:1 REDUCE_ALL:1
        REDUCE_PROD:2 STRIDED_SLICE:6 VAR_HANDLE:1""",
    (2, 7, 0): "CAST:2 DEQUANTIZE:5 QUANTIZE:3",
    (2, 8, 0): "CAST:3 TILE:3",
    (2, 9, 0): "ARG_MAX:3 ARG_MIN:3 CAST:4 CONV_2D:6 DYNAMIC_UPDATE_SLICE:1 GELU:1",
    (2, 10, 0): "RELU_0_TO_1:1",
    (2, 11, 0): "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 MUL:6 SIGN:1",
    (2, 12, 0): """ABS:5 CAST:5 EXP:2 FILL:4 MIRROR_PAD:3 SELECT:3 SELECT_V2:2 SIGN:2 TRANSPOSE:6
        UNIDIRECTIONAL_SEQUENCE_LSTM:4""",
    (2, 13, 0): """ADD:5 EQUAL:4 FLOOR_DIV:3 FLOOR_MOD:2 GATHER:6 GATHER_ND:4 GREATER_EQUAL:3 LESS:3
        MUL:7 PACK:4 TOPK_V2:3 TRANSPOSE_CONV:4""",
    (2, 14, 0): "CONCATENATION:4 RANGE:2 SLICE:6 STRIDED_SLICE:7",
    (2, 14, 4): "TRANSPOSE:7",
    (2, 15, 0): "CAST:6 CONV_2D:8 FULLY_CONNECTED:11 GATHER:7 LOG:2 RSQRT:3 TRANSPOSE_CONV:5",
    (2, 16, 0): "GATHER_ND:5",
    (2, 17, 0): "CAST:7 DYNAMIC_UPDATE_SLICE:2 FULLY_CONNECTED:12",
    (2, 18, 0): "DEQUANTIZE:6 EMBEDDING_LOOKUP:4 FULLY_CONNECTED:13",
    (2, 19, 0): "DYNAMIC_UPDATE_SLICE:3",
    (2, 20, 0): "DYNAMIC_UPDATE_SLICE:4 PAD:5 PADV2:5",
    (2, 21, 0): """CAST:8 CONCATENATION:5 DEQUANTIZE:7 DYNAMIC_UPDATE_SLICE:5 EMBEDDING_LOOKUP:5
        EQUAL:5 FULLY_CONNECTED:14 NOT_EQUAL:4 QUANTIZE:4 SLICE:7 SQRT:2""",
    (2, 22, 0): "DEQUANTIZE:8 DYNAMIC_UPDATE_SLICE:6 TRANSPOSE:8 UNPACK:5",
    (2, 23, 0): """ADD:6 BROADCAST_TO:4 CAST:9 CONCATENATION:6 COS:2 DEQUANTIZE:9 FILL:5 GATHER:8
        GATHER_ND:6 GELU:3 MUL:8 PACK:5 PAD:6 PADV2:6 REVERSE_V2:4 SIN:2 SLICE:8 SOFTMAX:4 SPLIT:5
        SPLIT_V:3 TRANSPOSE:9 UNPACK:6""",
}
_BROUGHT = [
    (kind, int(number), release)
    for release, entries in _RELEASES.items()
    for kind, number in (entry.split(":") for entry in entries.split())
]


def refreshed(file: File) -> File:
    """Leaves out what no longer holds, and raises the oldest runtime to what the operators need."""
    kept = (
        (name, _runtime(file, data) if name == _RUNTIME else data)
        for name, data in file.metadata
        if name not in _STALE
    )
    return file._replace(metadata=tuple(kept))


def left_out(old: File, new: File) -> list[str]:
    """A sentence for each entry of metadata that the new file lacks."""
    return [
        f"The metadata '{printable(name)}' was left out, since it describes the old operators."
        for name in dict(old.metadata)
        if name not in dict(new.metadata)
    ]


def _runtime(file: File, stated: bytes) -> bytes:
    used: dict[str, int] = {}
    for g, op in operators_of(file):
        used[op.kind] = max(used.get(op.kind, 1), op.version or version(op, file.graphs[g]))
    needed = max([_OLDEST, *(r for kind, number, r in _BROUGHT if used.get(kind, 0) >= number)])
    if tuple(map(int, re.findall(rb"\d{1,9}", stated))) >= needed:
        return stated
    return ".".join(map(str, needed)).encode().ljust(16, b"\0")
