"""Substitutes for convolutions and pooling."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.schema import field_name, schema
from nnjax.tflite._targets.substitutes.axes import in_shape
from nnjax.tflite._targets.use import Use
from nnjax.tflite._targets.windows import Pair, Window


def _padded(draft: Draft, x: int, widths: Sequence[Pair]) -> int:
    """Returns x with its height and width padded by zeros. A constant stays a constant."""
    if not np.any(widths):
        return x
    tensor, all_widths = draft.tensors[x], [(0, 0), *widths, (0, 0)]
    shape = tuple(size + sum(pair) for size, pair in zip(tensor.shape, all_widths, strict=True))
    if tensor.data is not None:
        zero = tensor.quantization.zero_point if tensor.quantization else 0
        data = np.pad(tensor.data, all_widths, constant_values=zero)
        return draft.add(tensor._replace(shape=shape, data=data))
    return draft.emit("PAD", [x, draft.constant(all_widths)], draft.like(x, "padded", shape=shape))


def _cropped(draft: Draft, x: int, corner: Sequence[int], strides: Pair, output: int) -> int:
    """Appends a STRIDED_SLICE of x from the pixel `corner`, as large as `output` is declared."""
    begin, steps = np.array([0, *corner, 0]), np.array([1, *strides, 1])
    end = begin + (np.array(draft.tensors[output].shape) - 1) * steps + 1
    return draft.emit("STRIDED_SLICE", [x, *map(draft.constant, (begin, end, steps))], output)


def _split(draft: Draft, index: int, axis: int, count: int) -> list[int]:
    """Returns `count` equal parts of a tensor. A constant's per-channel scales are split too."""
    tensor = draft.tensors[index]
    size = tensor.shape[axis] // count
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    if tensor.data is None:
        parts = [draft.like(index, "part", shape=shape) for _ in range(count)]
        draft.split(index, axis, parts)
        return parts
    found = []
    for i, data in enumerate(np.split(tensor.data, count, axis)):
        if (codes := tensor.quantization) and codes.axis == axis:
            codes = codes._replace(scale=codes.scale[i * size : (i + 1) * size])
            codes = codes._replace(scale=codes.scale[0], axis=None) if size == 1 else codes
        found.append(draft.add(tensor._replace(shape=shape, data=data, quantization=codes)))
    return found


def _as_other_convolution(draft: Draft, use: Use, kind: str, **fields: Any) -> None:
    """Rewrites a DEPTHWISE_CONV_2D as a grouped CONV_2D, or the reverse. `kind` is the new one.

    The output channels are the last axis of depthwise weights, and the first axis of grouped ones.
    """
    x, weights, *bias = use.op.inputs
    tensor = draft.tensors[weights]
    if (codes := tensor.quantization) and codes.axis is not None:
        codes = codes._replace(axis=3 - codes.axis)
    shape = tensor.shape[3], *tensor.shape[1:3], tensor.shape[0]
    if tensor.data is None:
        swapped = draft.like(weights, "swapped", shape=shape, quantization=codes)
        draft.emit("TRANSPOSE", [weights, draft.constant([3, 1, 2, 0])], swapped)
    else:
        data = tensor.data.swapaxes(0, 3)
        swapped = draft.add(tensor._replace(shape=shape, data=data, quantization=codes))
    for name in "padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor":
        fields[name] = getattr(use.options, field_name(name))
    fields["fused_activation_function"] = use.options.fusedActivationFunction
    draft.emit(kind, [x, swapped, *bias], *use.op.outputs, **fields)


def depthwise_as_groups(draft: Draft, use: Use) -> None:
    _as_other_convolution(draft, use, "CONV_2D")


def group_by_group(draft: Draft, use: Use) -> None:
    """Writes a grouped CONV_2D as a depthwise one if possible, or else as one for each group."""
    x, weights, bias = use.op.inputs
    units, _, _, depth = draft.tensors[weights].shape
    count = use.main.shape[3] // depth
    if use.data(1) is None or use.data(2) is None:
        return
    # With an int16 input, CONV_2D takes an int32 bias but DEPTHWISE_CONV_2D does not.
    if depth == 1 and (use.main.type, use.type(2)) != ("int16", "int32"):
        _as_other_convolution(draft, use, "DEPTHWISE_CONV_2D", depth_multiplier=units // count)
        return
    split = (
        _split(draft, x, 3, count),
        _split(draft, weights, 0, count),
        _split(draft, bias, 0, count),
    )
    shape = *use.output.shape[:3], units // count
    parts = [in_shape(draft, use, inputs, shape) for inputs in zip(*split, strict=True)]
    draft.emit("CONCATENATION", parts, *use.op.outputs, axis=3)


def image_by_image(draft: Draft, use: Use) -> None:
    """Runs a pooling on each image of the batch separately."""
    images = _split(draft, use.op.inputs[0], 0, use.main.shape[0])
    parts = [in_shape(draft, use, [image], (1, *use.output.shape[1:])) for image in images]
    draft.emit("CONCATENATION", parts, *use.op.outputs, axis=0)


def as_pointwise(draft: Draft, use: Use) -> None:
    """Writes a CONV_2D as a 1x1 one, whose input has the pixels under all taps as its channels."""
    (x, weights, bias), window = use.op.inputs, Window.of(use)
    x = _padded(draft, x, window.widths)
    pixels, depth = use.output.shape[:3], use.main.shape[3]
    parts = [
        _cropped(
            draft,
            x,
            np.multiply(tap, window.dilations).tolist(),
            window.strides,
            draft.like(x, "tap", shape=(*pixels, depth)),
        )
        for tap in itertools.product(*map(range, window.taps))
    ]
    x, depth = parts[0], len(parts) * depth
    if len(parts) > 1:
        x = draft.emit("CONCATENATION", parts, draft.like(x, "all", shape=(*pixels, depth)), axis=3)
    inputs = x, draft.reshaped(weights, (use.output.shape[3], 1, 1, depth)), bias
    activation = use.options.fusedActivationFunction
    draft.pointwise_convolution(inputs, *use.op.outputs, fused_activation_function=activation)


def padded_first(draft: Draft, use: Use) -> None:
    """Pads and crops the input to exactly the pixels that the windows cover, and uses VALID."""
    (x, *others), window = use.op.inputs, Window.of(use)
    x = _padded(draft, x, window.widths)
    batch, *pixels, _ = use.output.shape
    covered = (np.array(pixels) - 1) * window.strides + window.spans
    if (shape := (batch, *covered.tolist(), use.main.shape[3])) != draft.tensors[x].shape:
        x = _cropped(draft, x, (0, 0), (1, 1), draft.like(x, "covered", shape=shape))
    if x != use.op.inputs[0]:
        draft.again(use.op, (x, *others), *use.op.outputs, padding=schema().Padding.VALID)


def with_even_width(draft: Draft, use: Use) -> None:
    """Makes the number of output pixels even, by computing one more column and dropping it."""
    (x, *others), (y,), window = use.op.inputs, use.op.outputs, Window.of(use)
    rows, (left, right) = window.widths
    inputs = _padded(draft, x, [rows, (left, right + window.strides[1])]), *others
    batch, height, width, units = use.output.shape
    wider = draft.like(y, "wider", shape=(batch, height, width + 1, units))
    draft.again(use.op, inputs, wider, padding=schema().Padding.VALID)
    _cropped(draft, wider, (0, 0), (1, 1), y)


def clamped_afterwards(draft: Draft, use: Use) -> None:
    """Moves the activation to an ADD of zero at the same scale, which changes nothing else."""
    (y,), codes = use.op.outputs, use.output.quantization
    sums = draft.again(use.op, use.op.inputs, draft.like(y, "sums"), fused_activation_function=0)
    zero = np.array(codes.zero_point if codes else 0, use.output.dtype)
    inputs = sums, draft.like(y, "zero", shape=(), data=zero)
    activation = use.options.fusedActivationFunction
    draft.emit("ADD", inputs, y, fused_activation_function=activation, pot_scale_int16=False)


def whole_then_cropped(draft: Draft, use: Use) -> None:
    """Computes a TRANSPOSE_CONV's whole output, with no padding, and then crops it.

    The kernel is extended with zeros until it is as large as the stride, and the output covers the
    crop.
    """
    (_, weights, x, *bias), (y,), window = use.op.inputs, use.op.outputs, Window.of(use)
    corner, strides = np.array(window.widths)[:, 0], np.array(window.strides)
    last = (np.array(use.main.shape[1:3]) - 1) * strides  # where the last pixel's window starts
    taps = np.maximum(np.maximum(window.taps, strides), corner + use.output.shape[1:3] - last)
    weights = _padded(draft, weights, [(0, more) for more in (taps - window.taps).tolist()])
    shape = use.output.shape[0], *(last + taps).tolist(), use.output.shape[3]
    inputs = draft.constant(shape), weights, x, *bias
    whole = draft.like(y, "whole", shape=shape)
    draft.again(use.op, inputs, whole, padding=schema().Padding.VALID)
    _cropped(draft, whole, corner.tolist(), (1, 1), y)
