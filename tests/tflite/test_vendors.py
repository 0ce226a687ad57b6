"""The forms that the vendors' kernels for TFLite Micro get wrong: named, mended and never written.

A source is a file and a line in one of these:

- `micro/` is `tensorflow/lite/micro/kernels/` of tensorflow/tflite-micro at 90b983c.
- `CMSIS-NN/` is `Source/` of ARM-software/CMSIS-NN at 99f736a.
- `esp/` is `tensorflow/lite/micro/kernels/esp_nn/` of espressif/esp-tflite-micro at 99f49e1.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import Exported, check, exported
from firmware import wrong_in_firmware
from helpers import assert_close, codes, layer, normal, sweep, thorough
from quantizing import check_quantized, decoded, encoded, saved_bytes
from runtimes import in_micro
from tflite_models import Tensor, chained, given, litert, one_operator, options, result, variable

import nnjax
from nnjax._cli import main
from nnjax.tflite._format import reader
from nnjax.tflite._targets import micro, vendors
from nnjax.tflite._targets.use import Use

pytestmark = pytest.mark.usefixtures("standard_promotion", "in_a_folder")

SCALES = {"int8": (0.02, 3), "int16": (1e-4, 0)}
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def values(dtype, *shape):
    rng = np.random.default_rng(shape)
    if dtype in SCALES:
        return Tensor(codes(rng, dtype, shape), *SCALES[dtype])
    return Tensor(np.asarray(20 * rng.normal(size=shape), dtype))


def x(dtype, *shape):
    return given(*values(dtype, *shape)[:3])


def y(dtype, *shape):
    return result(dtype, *SCALES.get(dtype, ()), shape=shape)


def weights(dtype, *shape, axis=0, bias=None):
    """Returns the bias too. Without an axis, the weights have one scale."""
    units, rng = shape[axis or 0], np.random.default_rng(0)
    if dtype == "float32":
        return values(dtype, *shape), values(dtype, units)
    gain = 0.3 / 127 / np.sqrt(np.prod(shape) / units)
    scale = np.float32(gain if axis is None else gain * rng.uniform(0.1, 3, units))
    added = rng.integers(-999, 999, units).astype(bias or {"int8": "int32"}.get(dtype, "int64"))
    w = Tensor(codes(rng, np.int8, shape).clip(-127), scale, 0, axis or 0)
    return w, Tensor(added, scale * np.float32(SCALES[dtype][0]))


def dense(dtype, *rows, width=8, biased=True, **fields):
    w, b = weights(dtype, 5, width, **fields)
    table = options("FullyConnected", keepNumDims=True, fusedActivationFunction=2)
    inputs = [x(dtype, *rows, width), w, b if biased else None]
    return one_operator("FULLY_CONNECTED", inputs, [y(dtype, *rows, 5)], table)


def window(name, stride=(1, 1), same=False, **fields):
    return options(name, padding=int(not same), strideH=stride[0], strideW=stride[1], **fields)


def convolution(dtype, image, kernel, out, biased=True, **fields):
    w, b = weights(dtype, *kernel)
    inputs = [x(dtype, *image), w, *[b] * biased]
    return one_operator("CONV_2D", inputs, [y(dtype, *out)], window("Conv2D", **fields))


def depthwise(dtype, image, kernel, out, biased=True):
    w, b = weights(dtype, *kernel, axis=3)
    table = window("DepthwiseConv2D", same=True, depthMultiplier=kernel[3] // image[3])
    inputs = [x(dtype, *image), w, *[b] * biased]
    return one_operator("DEPTHWISE_CONV_2D", inputs, [y(dtype, *out)], table)


def transposed(dtype, image, kernel, out, biased=True, **fields):
    w, b = weights(dtype, *kernel)
    inputs, table = [out, w, x(dtype, *image), *[b] * biased], window("TransposeConv", **fields)
    return one_operator("TRANSPOSE_CONV", inputs, [y(dtype, *out)], table)


def binary(kind, dtype, a, b, table=None):
    shape = np.broadcast_shapes(a, b)
    return one_operator(kind, [x(dtype, *a), x(dtype, *b)], [y(dtype, *shape)], table)


def permuted(shape, order):
    out = y("int8", *(shape[axis] for axis in order))
    return one_operator("TRANSPOSE", [x("int8", *shape), order], [out])


def padded(kind, *value):
    widths = [[0, 1], [1, 0], [0, 0], [2, 1], [1, 1]]
    inputs = [x("int8", 2, 3, 2, 2, 3), widths, *value]
    return one_operator(kind, inputs, [y("int8", 3, 4, 2, 5, 5)])


def softmax(dtype, *shape):
    out = result(dtype, *{"int8": (2**-8, -128), "int16": (2**-15,)}[dtype], shape=shape)
    return one_operator("SOFTMAX", [x(dtype, *shape)], [out], options("Softmax", beta=1))


def lstm(dtype, steps, batch=1, time_major=False, cell_scale=2**-11, computed=False, **fields):
    def gates(width):
        pairs = [weights(dtype, 4, width, axis=None) for _ in range(4)]
        if dtype == "float32":
            return zip(
                *((Tensor(w.value / 40), Tensor(b.value / 40)) for w, b in pairs), strict=True
            )
        own = (
            w._replace(value=np.roll(w.value, i), scale=w.scale * (2 + i))
            for i, (w, _) in enumerate(pairs)
        )
        return own, [b for _, b in pairs]

    (w, b), (r, _) = gates(3), gates(4)
    w = [given(t.value) for t in w] if computed else w
    sizes = (steps, batch) if time_major else (batch, steps)
    hidden = {"int8": (0.006, -9), "int16": (3e-5,)}.get(dtype, ())
    h = variable(np.zeros((batch, 4), dtype), *hidden)
    c = variable(np.zeros((batch, 4), np.int16), cell_scale) if hidden else h
    inputs = [x(dtype, *sizes, 3), *w, *r, *[None] * 3, *b, None, None, h, c, *[None] * 4]
    table = options(
        "UnidirectionalSequenceLSTM", fusedActivationFunction=4, timeMajor=time_major, **fields
    )
    return one_operator(LSTM, inputs, [result(dtype, *hidden, shape=(*sizes, 4))], table)


def svdf():
    features, _ = weights("int8", 4, 8, axis=None)
    time, bias = weights("int8", 4, 3, axis=None)
    state = variable(np.zeros((1, 12), np.int8), 0.05, -20)
    inputs = [x("int8", 1, 8), features, time, bias._replace(scale=0.05 * time.scale), state]
    table = options("SVDF", rank=1, fusedActivationFunction=1)
    return one_operator("SVDF", inputs, [y("int8", 1, 4)], table)


def matmul(dtype):
    inputs = [x(dtype, 2, 1, 2, 3, 4), x(dtype, 3, 1, 4, 2)]
    return one_operator("BATCH_MATMUL", inputs, [y(dtype, 2, 3, 2, 3, 2)], options("BatchMatMul"))


def pooling():
    table = window("Pool2D", (2, 2), filterHeight=2, filterWidth=2)
    return one_operator("AVERAGE_POOL_2D", [x("int8", 3, 4, 4, 2)], [y("int8", 3, 2, 2, 2)], table)


ADD, SUB = (options(name, potScaleInt16=False) for name in ("Add", "Sub"))
FIVE = (2, 3, 2, 3, 2)

# By the rule's name: the vendors that it must name, its sources, and files that hold the form.
RULES = {
    "kept_state": (
        "CMSIS-NN",
        "micro/cmsis_nn/unidirectional_sequence_lstm.cc:287 and 315",
        lambda: lstm("int8", 1),
        lambda: lstm("int16", 1, 2, cell_scale=0.000488281),
        lambda: lstm("int8", 4, 2, cellClip=0.3),
        lambda: lstm("int16", 3, 2, time_major=True, cell_scale=2**-14),
    ),
    "computed_weights": (
        "CMSIS-NN",
        "micro/cmsis_nn/unidirectional_sequence_lstm.cc:355",
        lambda: lstm("float32", 2, computed=True),
    ),
    "narrow_state": ("CMSIS-NN", "micro/cmsis_nn/svdf.cc:286", svdf),
    "channel_scales": (
        "Xtensa",
        "micro/xtensa/fully_connected_int8.cc:97",
        lambda: dense("int8", 3),
        lambda: dense("int8", 2, 3, biased=False),
    ),
    "wide_channel_scales": (
        "CMSIS-NN ESP Xtensa",
        "micro/cmsis_nn/fully_connected.cc:116, esp/fully_connected.cc:263 and "
        "micro/xtensa/fully_connected.cc:112",
        lambda: dense("int16", 1),
        lambda: dense("int16", 3, width=1200, biased=False),
    ),
    "narrow_bias": (
        "CMSIS-NN ESP Xtensa",
        "micro/cmsis_nn/fully_connected.cc:388, esp/fully_connected.cc:270 and "
        "micro/xtensa/fully_connected.cc:127",
        lambda: dense("int16", 2, axis=None, bias="int32"),
    ),
    "dense_rank": (
        "CMSIS-NN",
        "micro/cmsis_nn/fully_connected.cc:94 and 309",
        lambda: dense("int8", 2, 3, axis=None),
        lambda: dense("float32"),
        lambda: dense("int16", 2, 1, 2, 2, axis=None),
    ),
    "matmul_rank": (
        "CMSIS-NN",
        "micro/cmsis_nn/batch_matmul.cc:219",
        lambda: matmul("float32"),
        lambda: matmul("int8"),
    ),
    "extreme_rank": (
        "CMSIS-NN",
        "micro/cmsis_nn/maximum_minimum.cc:34",
        lambda: binary("MAXIMUM", "float32", FIVE, ()),
        lambda: binary("MINIMUM", "int8", (2, 1, 2, 1, 2), (3, 1, 3, 1)),
        lambda: binary("MINIMUM", "int16", FIVE, (3, 2)),
    ),
    "extreme_broadcast": (
        "CMSIS-NN",
        "CMSIS-NN/BasicMathFunctions/arm_maximum_s8.c:198",
        lambda: binary("MAXIMUM", "int8", (2, 3, 4), (2, 1, 1)),
        lambda: binary("MINIMUM", "int8", (1, 2, 1, 1), (3, 2, 3, 1)),
    ),
    "sum_rank": (
        "Xtensa",
        "micro/xtensa/add.cc:132 and micro/xtensa/sub.cc:125",
        lambda: binary("SUB", "int16", FIVE, (2, 1, 1, 1, 2), SUB),
        lambda: binary("ADD", "int8", FIVE, FIVE, ADD),
    ),
    "plain_difference": (
        "Xtensa",
        "micro/xtensa/sub.cc:237",
        lambda: binary("SUB", "int32", (2, 3), (3,), SUB),
        lambda: one_operator("SUB", [x("int32", 3), 7], [y("int32", 3)], SUB),
    ),
    "cast_to_bool": (
        "ESP",
        "micro/cast.cc, and the copy of it in espressif/esp-tflite-micro",
        *(
            lambda dtype=dtype: one_operator(
                "CAST", [given(np.array([0, 1, 0, -3], dtype))], [result("bool", shape=4)]
            )
            for dtype in ("int8", "float32", "bool")
        ),
    ),
    "pad_rank": (
        "CMSIS-NN",
        "micro/cmsis_nn/pad.cc:54",
        lambda: padded("PAD"),
        lambda: padded("PADV2", values("int8")),
    ),
    "transpose_rank": (
        "CMSIS-NN",
        "micro/cmsis_nn/transpose.cc:30",
        lambda: permuted(FIVE, [4, 3, 2, 1, 0]),
        lambda: permuted((2, 1, 3, 4, 2), [2, 3, 1, 0, 4]),
    ),
    "matrix_transpose": (
        "CMSIS-NN",
        "CMSIS-NN/TransposeFunctions/arm_transpose_s8.c:57, 65, 193 and 232",
        lambda: permuted((2, 3), [0, 1]),
        lambda: permuted((2, 3, 4, 2), [0, 1, 2, 3]),
        lambda: permuted((9, 10_000), [1, 0]),
        lambda: permuted((2**16 + 1, 2), [1, 0]),
    ),
    "softmax_scratch": (
        "ESP",
        "esp/softmax.cc:153",
        lambda: softmax("int8", 1, 1, 10),
        lambda: softmax("int8", 12),
    ),
    "one_class": (
        "CMSIS-NN",
        "CMSIS-NN/SoftmaxFunctions/arm_softmax_s16.c:110",
        lambda: softmax("int16", 3, 1),
    ),
    "float_depthwise": (
        "Xtensa",
        "micro/xtensa/depthwise_conv.cc:193",
        lambda: depthwise("float32", (1, 2, 4, 3), (1, 2, 3, 6), (1, 2, 4, 6)),
    ),
    "no_bias": (
        "CMSIS-NN ESP Xtensa",
        "esp/conv.cc:218, micro/xtensa/conv_hifi.cc:57 and micro/cmsis_nn/transpose_conv.cc:134",
        lambda: convolution("int8", (1, 1, 4, 3), (2, 1, 2, 3), (1, 1, 3, 2), False),
        lambda: depthwise("int8", (1, 2, 4, 1), (1, 2, 3, 1), (1, 2, 4, 1), False),
        lambda: transposed("int16", (1, 1, 3, 2), (2, 1, 2, 2), (1, 1, 4, 2), False),
    ),
    "groups": (
        "CMSIS-NN ESP Xtensa",
        "CMSIS-NN/ConvolutionFunctions/arm_convolve_s16.c:79, esp/conv.cc:215 and "
        "micro/xtensa/conv_hifi.cc:81",
        lambda: convolution("int16", (1, 1, 4, 4), (6, 1, 2, 2), (1, 1, 3, 6)),
        lambda: convolution("int8", (1, 1, 4, 24), (12, 1, 2, 2), (1, 1, 3, 12)),
        lambda: convolution("int8", (1, 1, 4, 3), (6, 1, 2, 1), (1, 1, 3, 6)),
    ),
    "pointwise_stride": (
        "Xtensa",
        "micro/xtensa/conv_hifi.cc:185 and 319",
        lambda: convolution("int8", (1, 3, 5, 2), (3, 1, 1, 2), (1, 2, 3, 3), stride=(2, 2)),
    ),
    "strided_row": (
        "CMSIS-NN",
        "CMSIS-NN/ConvolutionFunctions/arm_convolve_1_x_n_s8.c:79",
        lambda: convolution("int8", (1, 1, 10, 4), (3, 1, 3, 4), (1, 1, 4, 3), stride=(1, 2)),
        lambda: convolution(
            "int8", (1, 1, 9, 2), (3, 1, 5, 2), (1, 1, 5, 3), stride=(1, 2), same=True
        ),
    ),
    "uneven_padding": (
        "ESP",
        "esp_nn_conv_esp32s3.c:521 and esp_nn_depthwise_conv_s8_esp32s3.c:684 of espressif/esp-nn "
        "at d45b843, which were read and not run",
        lambda: convolution("int8", (1, 1, 6, 2), (3, 1, 4, 2), (1, 1, 6, 3), same=True),
        lambda: depthwise("int8", (1, 50, 64, 8), (1, 5, 1, 8), (1, 50, 64, 8)),
    ),
    "dilation": (
        "Xtensa",
        "micro/xtensa/conv.cc:124 and micro/xtensa/conv_hifi.cc:210",
        lambda: convolution(
            "int16",
            (1, 2, 9, 2),
            (3, 2, 3, 2),
            (1, 2, 5, 3),
            stride=(1, 2),
            same=True,
            dilationWFactor=3,
        ),
    ),
    "small_image": (
        "Xtensa",
        "micro/xtensa/conv_hifi.cc:66 and 346",
        lambda: convolution("int8", (1, 1, 2, 2), (3, 3, 4, 2), (1, 1, 2, 3), same=True),
    ),
    "long_sums": (
        "CMSIS-NN",
        "CMSIS-NN/ConvolutionFunctions/arm_convolve_s16.c:212",
        lambda: convolution("int16", (1, 1, 3, 400), (2, 1, 3, 400), (1, 1, 3, 2), same=True),
    ),
    "transposed_activation": (
        "CMSIS-NN Xtensa",
        "micro/cmsis_nn/transpose_conv.cc:122 and micro/xtensa/transpose_conv.cc:122",
        *(
            lambda dtype=dtype: transposed(
                dtype, (1, 1, 3, 2), (2, 1, 2, 2), (1, 1, 4, 2), fusedActivationFunction=1
            )
            for dtype in SCALES
        ),
    ),
    "transposed_geometry": (
        "CMSIS-NN",
        "CMSIS-NN/ConvolutionFunctions/arm_transpose_conv_get_buffer_sizes_s8.c:74, "
        "arm_transpose_conv_s8.c:149, and commit 4a8f5b5, which Micro's pinned copy lacks",
        lambda: transposed("int8", (1, 1, 3, 2), (2, 1, 2, 2), (1, 1, 9, 2), stride=(1, 3)),
        lambda: transposed("int8", (1, 2, 2, 2), (2, 3, 3, 2), (1, 6, 5, 2), stride=(2, 2)),
        lambda: transposed(
            "int8", (1, 2, 2, 2), (2, 4, 4, 2), (1, 4, 4, 2), stride=(2, 2), same=True
        ),
    ),
    "pooled_batch": ("Xtensa", "micro/xtensa/pooling_int8.cc:181", pooling),
    "long_axis": (
        "CMSIS-NN ESP",
        "CMSIS-NN/ConvolutionFunctions/arm_depthwise_conv_s8.c:190 and arm_convolve_s8.c:71",
        lambda: depthwise("int8", (1, 1, 2**15, 1), (1, 1, 2, 1), (1, 1, 2**15, 1)),
    ),
}
CASES = [(name, i) for name, (_, _, *files) in RULES.items() for i in range(len(files))]


def test_every_rule_has_a_source_and_a_file():
    assert RULES.keys() == {name for name, f in vars(vendors).items() if type(f) is vendors.Fault}


@pytest.mark.parametrize(("name", "number"), CASES)
def test_a_form_is_named_with_its_vendors(name, number):
    named, _, *files = RULES[name]
    file = reader.parse(files[number]().content())
    (graph,), fault = file.graphs, getattr(vendors, name)
    assert fault in vendors.faults(Use(graph.operators[0], graph))
    (line,) = (problem for problem in micro.problems_of(file) if fault.description in problem)
    assert all(vendor in line for vendor in named.split())


@pytest.mark.parametrize(
    ("name", "number"),
    [
        case
        if case in {("kept_state", 2), ("wide_channel_scales", 0)}
        else pytest.param(*case, marks=pytest.mark.thorough)
        for case in CASES
    ],
)
def test_convert_mends_it_bit_for_bit(name, number, capsys):
    builder = RULES[name][2 + number]()
    Path("old.tflite").write_bytes(builder.content())
    assert main(["inspect", "old.tflite", "--target", "micro"]) == 1
    status = main(["convert", "old.tflite", "-o", "new.tflite", "--target", "micro"])
    if name == "long_axis":
        assert status == 1
        assert "16-bit indices" in capsys.readouterr().err
        return
    assert status == main(["inspect", "new.tflite", "--target", "micro"]) == 0
    content = Path("new.tflite").read_bytes()
    assert not wrong_in_firmware(content)
    calls = [[np.array(np.roll(a, shift)) for a in builder.feeds] for shift in range(4)]
    atol = 1e-6 * (name == "computed_weights")
    expected = in_micro(builder.content(), *calls)
    assert len(np.unique(expected)) > 1 or name == "one_class"
    assert_close(in_micro(content, *calls), expected, atol, 0)
    assert np.shape(litert(content, *calls)) == np.shape(expected)


def test_reset_clears_an_unfused_state_whatever_its_zero_point():
    builder = lstm("int8", 1)
    Path("old.tflite").write_bytes(builder.content())
    assert main(["convert", "old.tflite", "-o", "new.tflite", "--target", "micro"]) == 0
    calls = builder.feeds, builder.feeds, None, builder.feeds
    first, second, again = in_micro(Path("new.tflite").read_bytes(), *calls)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("mode", ["int8", *thorough("16x8")])
def test_a_dense_layer_with_one_scale_is_as_accurate_as_with_many(mode):
    """One row has a huge weight on an input that is always zero, and one is all bias."""
    w = normal(0, 16, 66) / 4 * np.float32([1] * 32 + [0.05] * 32 + [1e-6, 0])
    w[0, 0], bias = 40, np.float32([0.1] * 64 + [1, 0.5])
    xs = normal(1, 16, 8, 16) * np.float32(np.arange(16) > 0)
    model = exported(lambda x: x @ w + bias, xs[0]).model
    errors = {}
    for target in "litert", "micro":
        small = check_quantized(model, [(x,) for x in xs], mode, target, 1)
        ys = chained(small, *(encoded([x], small.inputs) for x in xs))
        gaps = np.array([decoded(y, small.outputs)[0] for y in ys]) - (xs @ w + bias)
        errors[target] = np.array([np.sqrt(np.mean(g**2)) for g in np.split(gaps, [1, 32, 64], 2)])
    assert "FULLY_CONNECTED" in Exported(saved_bytes(small), small, []).kinds
    assert errors["litert"][1] < errors["litert"][0] / 10, "the rows must need their own scales"
    np.testing.assert_array_less(errors["micro"], 1.1 * errors["litert"] + 1e-4)


X5, KERNEL = normal(0, 2, 3, 2, 3, 2), normal(1, 6, 2, 3) / 2


def convolved(x, kernel, stride=1, dilation=1):
    groups, layout = x.shape[-1] // kernel.shape[-1], ("NWC", "OWI", "NWC")
    return jax.lax.conv_general_dilated(
        x, kernel, [stride], "SAME", None, [dilation], layout, groups
    )


WRITTEN = {
    "five axes": lambda x: jnp.pad(jnp.clip(x, -1, x[:, :1, :, :1]).T, 1) - x.max(),
    "convolutions": lambda x: (
        convolved(frames := x.reshape(2, 6, 6), KERNEL, dilation=2),
        convolved(frames, KERNEL[..., :1]),
        convolved(frames[..., :3], KERNEL[:, :1], stride=2),
    ),
    "a softmax and an extreme": lambda x: (
        jax.nn.softmax(x.reshape(2, 3, 12)),
        jnp.maximum(x[..., 0, 0], x[:, :1, :1, 1, 1]),
    ),
    "a reversed loop": lambda x: nnjax.gru(layer("gru"), x.reshape(2, 12, 3), reverse=True)[0],
}


@pytest.mark.parametrize("name", sweep(WRITTEN, "five axes"))
@pytest.mark.parametrize("mode", ["int8", *thorough("16x8")])
def test_export_and_quantize_write_none_of_the_forms(name, mode):
    model = check(WRITTEN[name], X5, target="micro").model
    check_quantized(model, [(np.roll(X5, shift),) for shift in range(6)], mode, "micro", 0.08)


@pytest.mark.thorough
def test_a_softmax_over_many_even_classes():
    data = [(normal(seed, 1, 600) / 100,) for seed in range(2)]
    check_quantized(exported(jax.nn.softmax, *data[0]).model, data, "int8", "micro", 1 / 256)


def test_an_lstm_whose_weights_are_inputs_is_a_loop():
    file = check(
        lambda p, x: nnjax.lstm(p, x)[0], layer("lstm"), normal(0, 1, 2, 3), target="micro"
    )
    assert "cannot take weights that depend on an input" in file.warnings[0]
