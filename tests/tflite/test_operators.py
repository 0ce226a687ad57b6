"""The operators around the recurrent ones, against LiteRT's reference kernels."""

import numpy as np
import pytest
from helpers import assert_close, normal
from tflite_models import Tensor, chained, given, litert, one_operator, options, result

X, IMAGE = normal(0, 2, 3, 4), normal(1, 2, 6, 7, 4)
A, B, POSITIVE = given(X), given(normal(2, 3, 1)), given(abs(X) + 0.1)
INTS, FLAGS = given((X * 9).astype(np.int32)), given(X > 0)
INT, BOOL, INDICES = [result("int32")], [result("bool")], np.array([[2, 0], [1, 1]], np.int32)
WINDOW = {"strideW": 2, "strideH": 1, "fusedActivationFunction": 3}
POOL = options("Pool2D", filterWidth=3, filterHeight=2, **WINDOW)
CONV = options("Conv2D", dilationHFactor=2, **WINDOW)
DEPTHWISE = options("DepthwiseConv2D", padding=1, depthMultiplier=2, **WINDOW)
DENSE = options("FullyConnected", fusedActivationFunction=1, keepNumDims=True)


def codes(seed, *shape, dtype="int8"):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min + 1, info.max + 1, shape).astype(dtype)


def floats():
    for kind in [
        "ABS",
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "HARD_SWISH",
        "LOGISTIC",
        "LOG_SOFTMAX",
        "NEG",
        "RELU",
        "RELU6",
    ]:
        yield kind, [A]
    for kind in [
        "RELU_0_TO_1",
        "RELU_N1_TO_1",
        "ROUND",
        "SIGN",
        "SIN",
        "SQUARE",
        "TANH",
        "ZEROS_LIKE",
    ]:
        yield kind, [A]
    for kind in "LOG", "RSQRT", "SQRT":
        yield kind, [POSITIVE]
    for kind in [
        "FLOOR_DIV",
        "FLOOR_MOD",
        "MAXIMUM",
        "MINIMUM",
        "POW",
        "PRELU",
        "SQUARED_DIFFERENCE",
    ]:
        yield kind, [POSITIVE if kind == "POW" else A, B]
    for kind in "ADD", "SUB", "MUL", "DIV":
        yield kind, [A, B], None, options(kind.title(), fusedActivationFunction=2)
        yield kind, [INTS, [3, -2, 5, 1]], INT, options(kind.title())
    for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
        yield kind, [INTS, [3, -2, 0, 1]], BOOL
    for kind in "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD":
        yield kind, [A, [0, -1, 2]], None, options("Reducer", keepDims=kind == "SUM")
    for kind in "REDUCE_ALL", "REDUCE_ANY":
        yield kind, [FLAGS, 0], BOOL, options("Reducer")
    yield from [
        ("ADD_N", [A, POSITIVE, A]),
        ("ARG_MAX", [A, 1], INT, options("ArgMax", outputType=2)),
        ("ARG_MIN", [A, [-1]], [result("int64")], options("ArgMin", outputType=4)),
        ("AVERAGE_POOL_2D", [given(IMAGE)], None, POOL),
        ("BATCH_MATMUL", [A, normal(3, 5, 4)], None, options("BatchMatMul", adjY=True)),
        ("BROADCAST_TO", [B, [2, 3, 4]]),
        ("CAST", [given(9 * X)], INT),
        ("CONCATENATION", [A, POSITIVE], None, options("Concatenation", axis=-2)),
        ("CONV_2D", [given(IMAGE), normal(3, 5, 2, 3, 4), normal(4, 5)], None, CONV),
        ("CUMSUM", [A, 1], None, options("Cumsum", exclusive=True, reverse=True)),
        ("DEPTHWISE_CONV_2D", [given(IMAGE), normal(3, 1, 2, 3, 8), normal(4, 8)], None, DEPTHWISE),
        ("DYNAMIC_UPDATE_SLICE", [A, X[:1, :2] + 1, given([1, 5, -1])]),
        ("EMBEDDING_LOOKUP", [given([1, 0, 1]), X]),
        ("EXPAND_DIMS", [A, -1]),
        ("FILL", [[2, 3], given(1.5)]),
        ("FULLY_CONNECTED", [A, normal(3, 5, 4), normal(4, 5)], None, DENSE),
        ("GATHER", [A, given(INDICES)], None, options("Gather", axis=2, batchDims=1)),
        ("GATHER_ND", [A, given(INDICES[:, ::-1].copy())]),
        ("GELU", [A], None, options("Gelu")),
        ("L2_NORMALIZATION", [A], None, options("L2Norm")),
        ("LEAKY_RELU", [A], None, options("LeakyRelu", alpha=0.2)),
        ("LOGICAL_AND", [FLAGS, X[0] < 1], BOOL),
        ("LOGICAL_NOT", [FLAGS], BOOL),
        ("LOGICAL_OR", [FLAGS, X[0] < -1], BOOL),
        ("MAX_POOL_2D", [given(IMAGE)], None, POOL),
        ("MIRROR_PAD", [A, [[1, 0], [0, 2], [1, 1]]], None, options("MirrorPad", mode=0)),
        ("MIRROR_PAD", [A, [[1, 0], [0, 2], [1, 1]]], None, options("MirrorPad", mode=1)),
        ("ONE_HOT", [given(INDICES), 3, 2.0, -1.0], None, options("OneHot", axis=1)),
        ("PACK", [A, POSITIVE], None, options("Pack", valuesCount=2, axis=-1)),
        ("PADV2", [A, [[1, 0], [0, 2], [1, 1]], 7.0]),
        ("RANGE", [9, 1, -3], INT),
        ("RANGE", [0.0, 0.3, 0.1]),
        ("RANK", [A], INT),
        ("RESHAPE", [A, [-1, 6]]),
        ("RESHAPE", [A], None, options("Reshape", newShape=[4, 6])),
        ("REVERSE_SEQUENCE", [A, given([3, 2])], None, options("ReverseSequence", seqDim=2)),
        ("REVERSE_V2", [A, [1]]),
        ("SELECT", [given(np.array([True, False])), A, POSITIVE]),
        ("SELECT_V2", [FLAGS, A, B]),
        ("SHAPE", [A], INT, options("Shape", outType=2)),
        ("SLICE", [A, [0, 1, 1], [1, -1, 2]]),
        ("SLICE", [A, given([0, 1, 1]), [1, 2, 2]]),
        ("SOFTMAX", [A], None, options("Softmax", beta=0.5)),
        ("SPLIT", [-1, A], [result()] * 2, options("Split", numSplits=2)),
        ("SPLIT_V", [A, [1, -1], 2], [result()] * 2, options("SplitV", numSplits=2)),
        ("SQUEEZE", [B], None, options("Squeeze", squeezeDims=[-1])),
        (
            "STRIDED_SLICE",
            [A, [-1, 0, 3], [0, 0, 0], [1, 2, -1]],
            None,
            options("StridedSlice", endMask=2, shrinkAxisMask=1),
        ),
        (
            "STRIDED_SLICE",
            [A, [0, 0, 1], [0, 0, 3], [1, 1, 1]],
            None,
            options("StridedSlice", ellipsisMask=1, newAxisMask=2),
        ),
        ("TILE", [B, [2, 3]]),
        ("TOPK_V2", [given(X.round()), 3], [result(), *INT]),
        ("TOPK_V2", [A, [0]], [result(), *INT]),
        ("TRANSPOSE", [A, [2, 0, 1]]),
        ("UNPACK", [A], [result()] * 3, options("Unpack", num=3, axis=1)),
    ]


def hybrids():
    scales = np.linspace(0.002, 0.004, 8)
    for scale in 0.003, scales:
        for asymmetric in False, True:
            table = options("FullyConnected", asymmetricQuantizeInputs=asymmetric)
            yield "FULLY_CONNECTED", [A, Tensor(codes(0, 8, 4), scale), normal(4, 8)], None, table
        yield (
            "CONV_2D",
            [given(IMAGE), Tensor(codes(0, 8, 2, 3, 4), scale), normal(4, 8)],
            None,
            CONV,
        )
        pixel = [given(IMAGE[:, :1, :1]), Tensor(codes(0, 8, 1, 1, 4), scale), normal(4, 8)]
        yield "CONV_2D", pixel, None, CONV
    weights = Tensor(codes(0, 1, 2, 3, 8), scales, axis=3)
    yield "DEPTHWISE_CONV_2D", [given(IMAGE), weights, normal(4, 8)], None, DEPTHWISE
    yield "BATCH_MATMUL", [A, Tensor(codes(0, 4, 5), 0.01)], None, options("BatchMatMul")
    yield "EMBEDDING_LOOKUP", [given([1, 0, 1]), Tensor(codes(0, 8, 4), 0.003)]
    yield "EMBEDDING_LOOKUP", [given([1, 0, 1]), Tensor(codes(0, 8, 4, dtype="uint8"), 0.003)]


def integers(dtype):
    zero = 0 if dtype == "int8" else 128
    x, other = (
        given(codes(i, 4, 6, 7, 4, dtype=dtype), s, zero + 5) for i, s in enumerate((0.03, 0.02))
    )
    same, out = [result(dtype, 0.03, zero + 5)], [result(dtype, 0.05, zero - 9)]
    for kind in "ADD", "SUB", "MUL":
        yield kind, [x, other], out, options(kind.title(), fusedActivationFunction=3)
    yield from [
        ("AVERAGE_POOL_2D", [x], same, POOL),
        ("DEQUANTIZE", [x]),
        ("LESS", [x, other], BOOL),
        ("LOGISTIC", [x], [result(dtype, 1 / 256, zero - 128)]),
        ("MAX_POOL_2D", [x], same, POOL),
        ("MEAN", [x, [1, 3]], out, options("Reducer")),
        ("PAD", [x, [[1, 0], [0, 2], [1, 1], [0, 0]]], same),
        ("QUANTIZE", [given(np.arange(-300, 300, dtype=np.float32) * 0.025)], out),
        ("QUANTIZE", [x], [result("int8", 0.07, 3)]),
        ("REDUCE_MAX", [x, [1]], same, options("Reducer")),
        ("RELU6", [x], out),
        ("SOFTMAX", [x], [result(dtype, 1 / 256, zero - 128)], options("Softmax", beta=1.0)),
        ("SUM", [x, [3]], out, options("Reducer")),
        ("TANH", [x], [result(dtype, 1 / 128, zero)]),
    ]
    for scale in [0.002] if zero else [0.002, np.linspace(0.002, 0.004, 8)]:
        bias = Tensor(codes(1, 8).astype(np.int32) * 50, 0.03 * scale)
        for kind, shape, axis, table in (
            ("FULLY_CONNECTED", (8, 4), 0, DENSE),
            ("CONV_2D", (8, 2, 3, 4), 0, CONV),
            ("DEPTHWISE_CONV_2D", (1, 2, 3, 8), 3, DEPTHWISE),
        ):
            weights = Tensor(codes(2, *shape, dtype=dtype), scale, zero and 120, axis)
            yield kind, [x, weights, bias], out, table
    deep = given(codes(3, 1, 3, 3, 600, dtype=dtype) | 96, 0.03, zero - 128)
    weights = Tensor(codes(4, 8, 3, 3, 600, dtype=dtype) | 96, 0.002, zero)
    yield (
        "CONV_2D",
        [deep, weights, bias],
        [result(dtype, 2.0, 0)],
        options("Conv2D", strideW=1, strideH=1),
    )


def cases(name, generated, *marks):
    return [pytest.param(case, marks=marks, id=f"{name}-{case[0]}") for case in generated]


@pytest.mark.parametrize(
    "case",
    [
        *cases("float", floats()),
        *cases("hybrid", hybrids(), pytest.mark.optimized),
        *cases("int8", integers("int8"), pytest.mark.optimized),
        *cases("uint8", integers("uint8"), pytest.mark.optimized, pytest.mark.thorough),
    ],
)
def test_against_litert(case, tmp_path):
    builder = one_operator(*case)
    actual = chained(builder.load(tmp_path), builder.feeds)
    expected = litert(builder.content(), builder.feeds)
    assert [a.dtype.kind for a in actual[0]] == [e.dtype.kind for e in expected[0]]
    assert_close(actual, expected)
