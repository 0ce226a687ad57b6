"""The integer forms of dense layers and convolutions, with per-channel scales."""

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import FileOperator, FileTensor
from nnjax.tflite._load.weights import CHANNEL_SCALES
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.calibration import reach_of
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.plan import HEADROOM
from nnjax.tflite._quantize.rounding import (
    CHANNEL_FACTOR,
    LARGEST_BIAS,
    Encoding,
    for_bias,
    for_weights,
    shared_steps,
)
from nnjax.tflite._targets.operators import PRODUCTS, bias_of, bias_position

# In `_dense_then_scaled`, all channels' sums share one scale, which a large bias would coarsen. So
# a channel whose bias is over this many times the largest sum gets a coarser weight scale instead.
_LARGEST_SHARE = 4


def product(draft: EncodedDraft, op: FileOperator, x: Encoding) -> tuple[FileOperator, Encoding]:
    """Quantizes a product whose input has the encoding `x`.

    Returns the operator that writes the output y, which the caller adds, and y's encoding.
    """
    weights, axis = op.inputs[1], PRODUCTS[op.kind]
    values = np.asarray(draft.old.tensors[weights].data)
    added = np.asarray(draft.old.tensors[bias_of(op)].data if bias_of(op) >= 0 else 0)
    bias = np.resize(abs(added), values.shape[axis])
    least = bias / (x.scale * LARGEST_BIAS)  # the finest weight scales at which the bias fits
    y = draft.plan.for_group((draft.index, op.outputs[0]), x.type)
    if (op.kind, draft.plan.target) != ("FULLY_CONNECTED", "micro"):
        w = for_weights(values, "int8", axis, least)
    elif forms.has_channel_scales(op, draft.old):
        return _dense_then_scaled(draft, op, x, y, bias, least), y
    else:
        w = for_weights(values, "int8", None, least.max())
    b = draft.bias(bias_of(op), values.shape[axis], _for_sums(x, w))
    inputs = op.inputs[0], draft.read(weights, w), *op.inputs[2 : bias_position(op)], b
    return op._replace(inputs=inputs), y


def _for_sums(x: Encoding, w: Encoding) -> Encoding:
    return for_bias(x.scale, w, "int32" if x.type == "int8" else "int64")


def _dense_then_scaled(
    draft: EncodedDraft,
    op: FileOperator,
    x: Encoding,
    y: Encoding,
    bias: np.ndarray,
    least: np.ndarray,
) -> FileOperator:
    """Writes a dense layer with per-channel scales as a per-tensor one, followed by a MUL.

    Some vendors' kernels for Micro get per-channel scales wrong in a dense layer. So each row keeps
    the codes that its own scale gives it, but the tensor declares only the largest of those scales.
    A MUL by a vector then restores each channel's size. This adds the dense layer, and returns the
    MUL.

    `bias` has the absolute value of each channel's bias, and `least` its finest allowed scale.
    """
    (output,) = op.outputs
    weights = op.inputs[1]
    values = np.asarray(draft.old.tensors[weights].data)
    measured = draft.plan.ranges.get(((draft.index, output), "rows"), (0, 0))
    # `reach` is the largest sum of real inputs times the weights' codes, without the bias.
    largest_input = x.scale * 32767 / HEADROOM
    possible = largest_input * (abs(values).sum(1) / np.maximum(abs(values).max(1), 1e-20)).max()
    reach = 127 * max(min(reach_of(measured), HEADROOM * possible), largest_input)
    steps = abs(values).max(1) / 127
    # `room` is the largest bias allowed, in the units of `reach`. It may always be as large as y's
    # range, since y holds the bias too, and the sums lose nothing by being as coarse as y.
    room = max(_LARGEST_SHARE * reach, y.bounds[1] / steps.max())
    own = np.max([steps, least, bias / room], 0)
    w = Encoding("int8", Quantization(float(np.float32(own.max()))))
    factors = shared_steps(own)

    b = _for_sums(x, w)
    inputs = [op.inputs[0]]
    for index, encoding, shape in (weights, w, (-1, 1)), (bias_of(op), b, (-1,)):
        inputs.append(draft.divided(index, factors.reshape(shape), encoding))
    top = HEADROOM * reach * w.scale + (bias / factors).max()
    sums = Encoding.of_range(0, top, "int16").applied(draft.old.tensors[output])
    sums_index = draft.add(sums._replace(name=f"{sums.name}/unscaled"))
    table = options.table_of(op)
    plain = options.table(op.kind, keep_num_dims=table.keepNumDims)
    draft.operators.append(op._replace(inputs=tuple(inputs), outputs=(sums_index,), options=plain))

    vector = FileTensor(
        draft.tensors[weights].name + CHANNEL_SCALES, "float32", own.shape, data=factors
    )
    scaling = options.table("MUL", fused_activation_function=table.fusedActivationFunction)
    return FileOperator(
        "MUL", (sums_index, draft.add(CHANNEL_FACTOR.applied(vector))), op.outputs, scaling
    )
