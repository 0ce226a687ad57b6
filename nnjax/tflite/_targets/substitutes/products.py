"""Substitutes for dense layers, products of matrices and SVDF."""

import math
from typing import Any

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._format.schema import schema
from nnjax.tflite._targets.operators import PRODUCTS, bias_of, bias_position
from nnjax.tflite._targets.substitutes.axes import broadcast, in_shape
from nnjax.tflite._targets.use import Use


def bias_or_zeros(draft: Draft, use: Use) -> int:
    """Returns an integer operator's bias, or new zeros of its accumulator's type and scale."""
    if (index := bias_of(use.op)) >= 0:
        return index
    x: Any = use.main.quantization
    weights: Any = use.inputs[1]
    is_narrow = getattr(use.options, "quantizedBiasType", 0) == schema().TensorType.INT32
    dtype = np.dtype("int32" if is_narrow or use.main.type == "int8" else "int64")
    zeros = np.zeros(weights.shape[PRODUCTS[use.op.kind]], dtype)
    scales = (x.scale * np.array(weights.quantization.scale)).tolist()
    sums = Quantization(tuple(scales), axis=0) if isinstance(scales, list) else Quantization(scales)
    return draft.add(FileTensor("bias", dtype.name, zeros.shape, sums, zeros))


def with_bias(draft: Draft, use: Use) -> None:
    inputs = *use.op.inputs[: bias_position(use.op)], bias_or_zeros(draft, use)
    draft.again(use.op, inputs, *use.op.outputs)


def dense_as_convolution(draft: Draft, use: Use) -> None:
    """Writes a FULLY_CONNECTED as a 1x1 CONV_2D.

    Every vendor's convolution takes per-channel scales, and both int32 and int64 biases.
    """
    (x, weights, *_), (y,) = use.op.inputs, use.op.outputs
    units, width = draft.tensors[weights].shape
    rows = math.prod(use.main.shape) // width
    activation = use.options.fusedActivationFunction
    inputs = (
        draft.reshaped(x, (1, 1, rows, width)),
        draft.reshaped(weights, (units, 1, 1, width)),
        draft.reshaped(bias_or_zeros(draft, use), (units,)),
    )
    image = draft.like(y, "image", shape=(1, 1, rows, units))
    draft.pointwise_convolution(inputs, image, fused_activation_function=activation)
    draft.reshape(image, y)


def dense_on_rows(draft: Draft, use: Use) -> None:
    """Runs a FULLY_CONNECTED on its input reshaped to a matrix."""
    (x, weights, *bias), (y,) = use.op.inputs, use.op.outputs
    units, width = draft.tensors[weights].shape
    rows = math.prod(use.main.shape) // width
    inputs = draft.reshaped(x, (rows, width)), weights, *bias
    matrix = draft.like(y, "rows", shape=(rows, units))
    draft.reshape(draft.again(use.op, inputs, matrix, keep_num_dims=False), y)


def one_batch_axis(draft: Draft, use: Use) -> None:
    """Runs a BATCH_MATMUL with all its batch axes merged into one."""
    batch = use.output.shape[:-2]

    def merged(index: int) -> int:
        *own, rows, columns = draft.tensors[index].shape
        if math.prod(own) != 1:
            index, own = broadcast(draft, index, (*batch, rows, columns)), [*batch]
        return draft.reshaped(index, (math.prod(own), rows, columns))

    shape = math.prod(batch), *use.output.shape[-2:]
    draft.reshape(in_shape(draft, use, [*map(merged, use.op.inputs)], shape), *use.op.outputs)


def with_wide_state(draft: Draft, use: Use) -> None:
    """Widens an SVDF's state and time weights from int8 to int16.

    The results are the same codes, except where the int8 state would have overflowed.
    """
    x, features, time, bias, state = use.op.inputs
    old = draft.tensors[state]
    if (codes := use.data(2)) is None or old.quantization is None or not old.variable:
        return
    if any(op.kind != "SVDF" for op, _ in draft.old.readers[state]):
        return
    draft.tensors[state] = old._replace(
        type="int16", quantization=Quantization(old.quantization.scale)
    )
    time = draft.add(draft.tensors[time]._replace(type="int16", data=codes.astype(np.int16)))
    draft.again(use.op, (x, features, time, bias, state), *use.op.outputs)
