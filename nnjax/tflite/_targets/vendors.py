"""The uses of operators that TFLite Micro's reference kernels get right and a vendor's do not.

Firmware is built with Arm's CMSIS-NN, Espressif's ESP-NN or Cadence's Xtensa kernels in place of
the reference ones. Each such use is a `Fault`, and `substitutes/` rewrites most of them.
`tests/tflite/test_vendors.py` gives the source of each.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nnjax._graph import operands
from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._targets.operators import bias_type
from nnjax.tflite._targets.use import Use
from nnjax.tflite._targets.windows import Window, has_window

Predicate = Callable[[Use], bool]

_INTEGERS = "int8 int16"
_ALL = "float32 int8 int16 int32 int64"
_WINDOWED = "AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D TRANSPOSE_CONV"


class Fault(NamedTuple):
    """A use of an operator that some vendor's kernel refuses, crashes on or gets wrong."""

    kinds: tuple[str, ...]
    types: tuple[str, ...]  # of the main input
    description: str  # follows "CONV_2D on int8", for example, in a message
    applies: Predicate


_FAULTS: list[Fault] = []


def faults(use: Use) -> Iterator[Fault]:
    """Yields the faults that apply. The operator must already pass `micro.reference_problems`."""
    if use.op.kind not in _WINDOWED.split() or has_window(use):
        for fault in _FAULTS:
            if use.op.kind in fault.kinds and use.main.type in fault.types and fault.applies(use):
                yield fault


def problems(use: Use) -> Iterator[str]:
    for fault in faults(use):
        advice = "nnjax convert --target micro rewrites it where it can"
        yield f"{use.op.kind} on {use.main.type} {fault.description}: {advice}"


def _fault(kinds: str, types: str, description: str) -> Callable[[Predicate], Fault]:
    """Registers a predicate, and replaces it by its `Fault`. Spaces separate kinds and types."""

    def register(applies: Predicate) -> Fault:
        _FAULTS.append(Fault(tuple(kinds.split()), tuple(types.split()), description, applies))
        return _FAULTS[-1]

    return register


def starts_from_zero(op: FileOperator, graph: FileGraph) -> bool:
    """Returns whether an LSTM's state is zeroed before each run, and read by nothing else."""

    def is_zeroed(index: int) -> bool:
        writer, tensor = graph.writers.get(index), graph.tensors[index]
        if writer is None or writer.kind not in ("FILL", "BROADCAST_TO"):
            return False
        value = graph.tensors[writer.inputs[writer.kind == "FILL"]].data
        zero = tensor.quantization.zero_point if tensor.quantization else 0
        is_private = len(graph.readers[index]) == 1 and index not in graph.outputs
        return is_private and value is not None and bool(np.all(value == zero))

    return all(is_zeroed(op.inputs[position]) for position in operands.states(operands.LSTM))


@_fault(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    _INTEGERS,
    "that keeps its state, which CMSIS-NN starts from zero at every invocation, with no error",
)
def kept_state(use: Use) -> bool:
    return not starts_from_zero(use.op, use.graph)


@_fault("UNIDIRECTIONAL_SEQUENCE_LSTM", _ALL, "with computed weights, which CMSIS-NN refuses")
def computed_weights(use: Use) -> bool:
    *weights, _h, _c = filter(None, list(use.inputs.values())[1:])
    return any(tensor.data is None for tensor in weights)


@_fault("SVDF", "int8", "with an int8 state, which CMSIS-NN gets wrong with no error")
def narrow_state(use: Use) -> bool:
    return use.type(4) == "int8"


def _has_channel_scales(use: Use) -> bool:
    weights = use.inputs.get(1)
    return bool(weights and weights.quantization and weights.quantization.axis is not None)


@_fault(
    "FULLY_CONNECTED",
    "int16",
    "with a scale for each channel, which CMSIS-NN refuses, and ESP and Xtensa get wrong with no "
    "error",
)
def wide_channel_scales(use: Use) -> bool:
    return _has_channel_scales(use)


@_fault(
    "FULLY_CONNECTED", "int8", "with a scale for each channel, which Xtensa ignores with no error"
)
def channel_scales(use: Use) -> bool:
    return _has_channel_scales(use)


@_fault(
    "FULLY_CONNECTED", "int16", "with an int32 bias, which CMSIS-NN, ESP and Xtensa read as int64"
)
def narrow_bias(use: Use) -> bool:
    return use.type(2) == "int32"


@_fault("FULLY_CONNECTED", _ALL, "with an output that is no matrix, at which CMSIS-NN aborts")
def dense_rank(use: Use) -> bool:
    rank, weights = len(use.output.shape), use.inputs.get(1)
    if use.main.type == "int8" and weights and not _has_channel_scales(use):
        return rank != 2 and (rank not in (3, 4) or math.prod(weights.shape[1:]) % 4 == 0)
    return rank not in (2, 3, 4)


@_fault("BATCH_MATMUL", _ALL, "with more than 4 axes, which CMSIS-NN refuses")
def matmul_rank(use: Use) -> bool:
    return len(use.output.shape) > 4


@_fault("MAXIMUM MINIMUM", _ALL, "with more than 4 axes, at which CMSIS-NN aborts")
def extreme_rank(use: Use) -> bool:
    return len(use.output.shape) > 4


@_fault(
    "MAXIMUM MINIMUM",
    "int8",
    "with an operand that is one number for each matrix, which CMSIS-NN gets wrong with no error",
)
def extreme_broadcast(use: Use) -> bool:
    shapes = [(1, 1, 1, *tensor.shape)[-3:] for tensor in filter(None, use.inputs.values())]
    return any(a[0] > 1 and a[1:] == (1, 1) and b[1] > 1 for a in shapes for b in shapes)


@_fault("ADD SUB", _INTEGERS, "with more than 4 axes, which Xtensa gets wrong or aborts at")
def sum_rank(use: Use) -> bool:
    return len(use.output.shape) > 4


@_fault("SUB", "int32", "without a scale, which Xtensa refuses")
def plain_difference(_: Use) -> bool:
    return True


@_fault(
    "CAST",
    "float32 int8 int16 int32 bool",
    "to bool, which ESP's copy of Micro refuses, as older ones do",
)
def cast_to_bool(use: Use) -> bool:
    return use.output.type == "bool"


@_fault("PAD PADV2", "int8", "with more than 4 axes, which CMSIS-NN gets wrong with no error")
def pad_rank(use: Use) -> bool:
    return len(use.main.shape) > 4


@_fault("TRANSPOSE", "int8", "with more than 4 axes, which CMSIS-NN gets wrong with no error")
def transpose_rank(use: Use) -> bool:
    return len(use.main.shape) > 4


@_fault(
    "TRANSPOSE",
    "int8",
    "that changes no axis, or of very large matrices, which CMSIS-NN gets wrong with no error",
)
def matrix_transpose(use: Use) -> bool:
    order = use.data(1).tolist()
    if order in ([1, 0], [0, 1, 3, 2]):
        return use.main.shape[-1] > 2**16 // 7 or use.main.shape[-2] >= 2**16
    return order in ([0, 1], [0, 1, 2, 3])


@_fault(
    "SOFTMAX", "int8", "with a last axis longer than the second, for which ESP overruns its memory"
)
def softmax_scratch(use: Use) -> bool:
    shape = use.main.shape
    return use.output.type == "int8" and (len(shape) < 2 or shape[-1] > shape[1])


@_fault("SOFTMAX", "int16", "of one class, which CMSIS-NN gets wrong with no error")
def one_class(use: Use) -> bool:
    return use.main.shape[-1:] == (1,)


@_fault("DEPTHWISE_CONV_2D", "float32", "weights, which Xtensa refuses")
def float_depthwise(_: Use) -> bool:
    return True


@_fault(
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV",
    _INTEGERS,
    "without a bias, at which CMSIS-NN, ESP or Xtensa crashes",
)
def no_bias(use: Use) -> bool:
    is_safe = (use.op.kind, use.main.type) == ("TRANSPOSE_CONV", "int8")
    return not is_safe and bias_type(use.op, use.graph) is None


@_fault(
    "CONV_2D",
    _INTEGERS,
    "with groups, at which ESP and Xtensa abort, and which CMSIS-NN ignores in int16",
)
def groups(use: Use) -> bool:
    return use.main.shape[3] > use.graph.tensors[use.op.inputs[1]].shape[3]


@_fault("CONV_2D", _INTEGERS, "with a window of one pixel and a stride, which Xtensa ignores")
def pointwise_stride(use: Use) -> bool:
    window = Window.of(use)
    return window.taps == (1, 1) and window.strides != (1, 1)


@_fault(
    "CONV_2D DEPTHWISE_CONV_2D",
    "int8",
    "along one row, with a stride that does not end at its end, which CMSIS-NN gets wrong on "
    "Helium",
)
def strided_row(use: Use) -> bool:
    _, height, width, depth = use.main.shape
    (rows, taps), (_, stride), (_, gap), _ = Window.of(use)
    if use.op.kind == "DEPTHWISE_CONV_2D" and not depth == 1 < use.output.shape[3]:
        return False
    is_special = height == rows == gap == 1 < min(taps, stride) and stride * depth % 4 == 0
    return is_special and (use.output.shape[2] - 1) * stride + taps != width


@_fault("CONV_2D DEPTHWISE_CONV_2D", "int8", "with padding that ESP gets wrong on the ESP32-S3")
def uneven_padding(use: Use) -> bool:
    window, weights = Window.of(use), use.graph.tensors[use.op.inputs[1]]
    if window.dilations != (1, 1):
        return False
    if use.op.kind == "CONV_2D":
        return any(0 < before < after for before, after in window.widths)
    is_large = math.prod(use.main.shape[1:]) + math.prod(weights.shape) > 24_576
    is_tiled = is_large and use.main.shape[3] == weights.shape[3] and weights.shape[3] % 8 == 0
    return is_tiled and window.taps != (3, 3) and any(window.widths[0])


@_fault("CONV_2D", "int16", "with a dilation, which Xtensa ignores or crashes at")
def dilation(use: Use) -> bool:
    return Window.of(use).dilations != (1, 1) and use.type(2) != "int32"


@_fault(
    "CONV_2D",
    _INTEGERS,
    "with a window larger than its input, for which Xtensa overruns its memory",
)
def small_image(use: Use) -> bool:
    window = Window.of(use)
    return window.dilations == (1, 1) and bool(np.less(use.main.shape[1:3], window.taps).any())


@_fault(
    "CONV_2D",
    "int16",
    "with long sums and an odd number of pixels, the last of which can overflow in CMSIS-NN",
)
def long_sums(use: Use) -> bool:
    weights = use.graph.tensors[use.op.inputs[1]]
    codes = np.broadcast_to(np.int8(127), weights.shape) if weights.data is None else weights.data
    is_odd = math.prod(use.output.shape[1:3]) % 2 == 1
    return is_odd and use.type(2) != "int32" and abs(np.int32(codes)).sum((1, 2, 3)).max() >= 2**16


@_fault("TRANSPOSE_CONV", _INTEGERS, "with an activation, which CMSIS-NN and Xtensa ignore")
def transposed_activation(use: Use) -> bool:
    return bool(use.options.fusedActivationFunction)


@_fault(
    "TRANSPOSE_CONV",
    "int8",
    "with strides, padding or an output size that CMSIS-NN gets wrong with no error",
)
def transposed_geometry(use: Use) -> bool:
    (height, width), strides, _, widths = Window.of(use)
    usual = tuple(
        size * stride + max(taps - stride, 0) * use.options.padding
        for size, stride, taps in zip(use.main.shape[1:], strides, (height, width), strict=False)
    )
    # In this case CMSIS-NN runs an ordinary convolution, which does not overrun.
    as_convolution = max(strides) <= 2 and use.main.shape[3] > 16
    overruns = strides[1] > max(width, strides[0]) or widths[0][0] % strides[0] != 0
    return use.output.shape[1:3] != usual or (overruns and not as_convolution)


@_fault(
    "AVERAGE_POOL_2D MAX_POOL_2D", "int8", "with a batch, which Xtensa gets wrong with no error"
)
def pooled_batch(use: Use) -> bool:
    return use.main.shape[0] > 1 and use.main.shape != use.output.shape


@_fault(
    f"{_WINDOWED} FULLY_CONNECTED",
    _INTEGERS,
    "with an axis that is too long for the 16-bit indices of CMSIS-NN or ESP",
)
def long_axis(use: Use) -> bool:
    if use.op.kind == "DEPTHWISE_CONV_2D":
        return max(use.main.shape[1:3]) >= 2**15
    sizes = (*use.main.shape[1:], *use.output.shape[1:])
    if use.op.kind == "FULLY_CONNECTED":
        sizes = use.graph.tensors[use.op.inputs[1]].shape if len(use.inputs) > 1 else ()
    return use.main.type == "int8" and max(sizes, default=0) >= 2**16
