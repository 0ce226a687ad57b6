"""Integer operators on many values, since two ways of rounding differ on few of them."""

import numpy as np
import pytest
from helpers import sweep, sweep_product
from runtimes import in_micro
from tflite_models import Tensor, chained, given, litert, one_operator, options, result, variable

RUNTIMES = {"litert": litert, "micro": in_micro}
TARGETS = tuple(RUNTIMES)


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max + 1, shape).astype(dtype)


def agree(builder, target, folder, *more):
    calls = builder.feeds, *more
    expected = RUNTIMES[target](builder.content(), *calls)
    assert len(np.unique(expected[-1][0])) > 20, "the result must not be saturated"
    for actual, wanted in zip(
        chained(builder.load(folder, target=target), *calls), expected, strict=True
    ):
        np.testing.assert_array_equal(actual[0], wanted[0], strict=True)


@pytest.mark.parametrize(
    ("kind", "types", "by_channel", "target"),
    sweep_product(
        ["FULLY_CONNECTED", "CONV_2D"],
        ["int8 int32", "int16 int64", "int16 int32"],
        [False, True],
        TARGETS,
        plain=[("FULLY_CONNECTED", "int16 int64", True, target) for target in TARGETS],
    ),
)
def test_products(kind, types, by_channel, target, tmp_path):
    rng, (dtype, wide) = np.random.default_rng(0), types.split()
    # With 1,100 like signs in a row, a sum passes 2**31.
    width, pixel = 1100 if wide == "int64" else 40, (1, 1) * (kind == "CONV_2D")
    x, w = codes(rng, dtype, 500, *pixel, width), codes(rng, np.int8, 64, *pixel, width)
    x[0], w[0] = np.iinfo(dtype).max, 127
    scale = np.float32(rng.uniform(0.005, 0.01, 64 if by_channel else ()))
    zero_point, unit = -3 * (dtype == "int8"), np.float32(0.0123)
    bias = Tensor(rng.integers(-(2**12), 2**12, 64).astype(wide), unit * scale)
    table = options("Conv2D", strideW=1, strideH=1) if pixel else options("FullyConnected")
    output = result(
        dtype, 0.0317 * width**0.5 * (1 + 7 * (width > 40)), zero_point, shape=(500, *pixel, 64)
    )
    inputs = [given(x, unit, zero_point), Tensor(w, scale), bias]
    agree(one_operator(kind, inputs, [output], table), target, tmp_path)


OUTPUT_SCALES = {"TANH": 2**-15, "LOGISTIC": 2**-15, "EXP": 0.01, "LOG": 2e-4, "RSQRT": 1e-3}


@pytest.mark.parametrize(
    "case",
    sweep(
        [f"{kind} litert" for kind in OUTPUT_SCALES]
        + ["TANH micro", "LOGISTIC micro", "RSQRT micro"],
        "TANH litert",
    ),
)
def test_functions_of_every_16_bit_code(case, tmp_path):
    kind, target = case.split()
    x = np.arange(0 if kind in ("LOG", "RSQRT") else -(2**15), 2**15).astype(np.int16)
    for scale in 2**-12, 2**-11, 3.7e-4, 1e-5:
        output = result("int16", OUTPUT_SCALES[kind], shape=x.shape)
        agree(one_operator(kind, [given(x, scale)], [output]), target, tmp_path)


@pytest.mark.parametrize(
    ("kind", "target"),
    sweep_product(
        ["TANH", "LOGISTIC", "RSQRT", "HARD_SWISH", "ELU"], TARGETS, plain=[("TANH", "micro")]
    ),
)
def test_functions_of_every_8_bit_code(kind, target, tmp_path):
    rng, x = np.random.default_rng(0), np.arange(-128, 128).astype(np.int8)
    output = {"TANH": (2**-7, 0), "LOGISTIC": (2**-8, -128), "RSQRT": (0.01, -128)}.get(
        kind, (0.02, -9)
    )
    for scale in rng.uniform(0.01, 0.1, 10):
        zero_point = -128 if kind == "RSQRT" else int(rng.integers(-60, 60))
        inputs, outputs = [given(x, scale, zero_point)], [result("int8", *output, shape=x.shape)]
        agree(one_operator(kind, inputs, outputs), target, tmp_path)


@pytest.mark.parametrize(
    ("kind", "dtype", "target"),
    sweep_product(
        ["ADD", "SUB", "MUL", "SOFTMAX", "MEAN", "SUM", "QUANTIZE", "RELU", "LEAKY_RELU", "ABS"],
        ["int8", "int16"],
        TARGETS,
        plain=[("ADD", "int16", "litert"), ("SOFTMAX", "int16", "micro")],
    ),
)
def test_arithmetic(kind, dtype, target, tmp_path):
    rng, top = np.random.default_rng(0), np.iinfo(dtype).max + 1
    for powers_of_two in False, True, False:
        a, b, y = [4, 2, 4] if powers_of_two else rng.uniform(2, 4, 3)
        inputs, shape, table = [given(codes(rng, dtype, 4000, 7), a / top)], (4000, 7), None
        quantization = y / top, 0
        if kind in ("ADD", "SUB", "MUL"):
            inputs.append(given(codes(rng, dtype, *shape), b / top))
            table = options(kind.title())
        elif kind in ("MEAN", "SUM"):
            inputs, shape, table = [*inputs, [1]], shape[:1], options("Reducer")
        elif kind == "SOFTMAX":
            quantization = (2**-8, -128) if dtype == "int8" else (2**-15, 0)
            table = options("Softmax", beta=1.0)
        elif kind == "LEAKY_RELU":
            table = options("LeakyRelu", alpha=0.3)
        output = result(dtype, *quantization, shape=shape)
        agree(one_operator(kind, inputs, [output], table), target, tmp_path)


@pytest.mark.parametrize(
    ("kind", "target"),
    sweep_product(["LOG_SOFTMAX", "L2_NORMALIZATION"], TARGETS, plain=[("LOG_SOFTMAX", "litert")]),
)
def test_8_bit_normalizations(kind, target, tmp_path):
    x = codes(np.random.default_rng(0), np.int8, 50_000, 9)
    output = result("int8", *((2**-4, 127) if "LOG" in kind else (2**-7, 0)), shape=x.shape)
    table = None if "LOG" in kind else options("L2Norm")
    for scale in 0.007, 0.03, 0.2:
        agree(one_operator(kind, [given(x, scale, 3)], [output], table), target, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "target"), [("int16", "litert"), ("int16", "micro"), ("int8", "micro")]
)
def test_the_integer_svdf(dtype, target, tmp_path):
    rng, small = np.random.default_rng(0), dtype == "int8"
    state_scale, time_scale = (0.15, 0.004) if small else (3e-4, 1e-3)
    inputs = [
        given(codes(rng, np.int8, 2000, 9), 0.02, -7),
        Tensor(codes(rng, np.int8, 24, 9), 0.008),
        Tensor(codes(rng, dtype, 24, 5) // (1 if small else 64), time_scale),
        Tensor(rng.integers(-999, 999, 12).astype(np.int32), state_scale * time_scale),
        variable(np.zeros((2000, 120), dtype), state_scale, 4 * small),
    ]
    table = options("SVDF", rank=2, fusedActivationFunction=1)
    builder = one_operator("SVDF", inputs, [result("int8", 0.04, 11, shape=(2000, 12))], table)
    agree(builder, target, tmp_path, *([codes(rng, np.int8, 2000, 9)] for _ in range(7)))


@pytest.mark.parametrize(
    ("dtype", "power"), sweep_product(["int8", "int16"], [-16, -13, -9], plain=[("int8", -13)])
)
def test_micros_lstm(dtype, power, tmp_path):
    rng, top = np.random.default_rng(0), np.iinfo(dtype).max
    zero_point, scales = 5 * (dtype == "int8"), np.float32(rng.uniform(0.002, 0.008, 8))
    x = given(codes(rng, dtype, 200, 30, 7), 2.1 / top, -zero_point)
    inputs = [
        x,
        *(Tensor(codes(rng, np.int8, 16, 7 if i < 4 else 16), s) for i, s in enumerate(scales)),
    ]
    inputs += [None] * 3
    biases = rng.integers(-30 * top, 30 * top, (4, 16)).astype("int32" if top == 127 else "int64")
    inputs += [Tensor(b, np.float32(x.scale) * s) for b, s in zip(biases, scales, strict=False)]
    inputs += [None, None, variable(np.zeros((200, 16), dtype), 0.93 / top, zero_point)]
    inputs += [variable(np.zeros((200, 16), np.int16), 2.0**power), *[None] * 4]
    output = result(dtype, 0.93 / top, zero_point, shape=(200, 30, 16))
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=1.3)
    builder = one_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [output], table)
    agree(builder, "micro", tmp_path, builder.feeds)
