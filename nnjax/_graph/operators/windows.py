"""Convolution and pooling over `[batch, height, width, channels]`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import centred, finish, is_coded, real
from nnjax._graph.operators.dense import Rounding, rescale, to_output, with_bias
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._jaxpr.native import writing_c
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.integer_matrix import matrix_of
from nnjax._numerics.policy import current_policy
from nnjax._numerics.quantized import QuantizedWeights, rounded
from nnjax._numerics.wide_sums import MOST_TERMS, WideSums

Pair = tuple[int, int]


def convolution(
    outputs: Outputs,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    depthwise: bool,
    padding: str,
    strides: Pair,
    dilations: Pair,
    activation: Activation,
    rounding: Rounding = "twice",
) -> Array:
    """Computes CONV_2D or DEPTHWISE_CONV_2D.

    Weights are `[out, height, width, in]`, or if depthwise `[1, height, width, out]`.
    """
    batch, _, _, channels = x.sizes("batch", "height", "width", "channels")
    weights.sizes(1 if depthwise else "out", "height", "width", "channels")
    depth = 1 if depthwise else weights.shape[3]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        rhs_dilation=dilations,
        dimension_numbers=("NHWC", "IHWO" if depthwise else "OHWI", "NHWC"),
        feature_group_count=channels // max(depth, 1),
        precision="highest",
    )
    if is_coded(x):
        terms = math.prod(weights.shape[1:3]) * depth
        return _in_integers(convolve, terms, outputs[0], x, weights, bias, activation, rounding)
    images = real(x)
    if weights.quantization is not None:
        # With hybrid weights, TFLite quantizes each image as a whole. It uses a zero point, except
        # in an ungrouped convolution whose weights have a single scale.
        asymmetric = depthwise or depth != channels or np.ptp(weights.quantization.scale) > 0
        rows = images.reshape(batch, math.prod(x.shape[1:]))
        if (
            isinstance(weights.value, QuantizedWeights)
            and x.shape[1:] == weights.shape[1:] == (1, 1, depth)
            and not depthwise
        ):
            # A 1x1 image, such as one frame of a stream, needs only a hybrid matrix product.
            hybrid = dataclasses.replace(
                weights.value,
                values=weights.value.values[:, 0, 0],
                asymmetric_inputs=bool(asymmetric),
            )
            product = matrix_of(hybrid, current_policy(), jnp.dtype("float32")) @ rows
            return ACTIVATIONS[activation](with_bias(product[:, None, None], bias))
        images = rounded(rows, asymmetric).reshape(x.shape)
    return ACTIVATIONS[activation](with_bias(convolve(images, real(weights)), bias))


def transposed_convolution(
    outputs: Outputs,
    weights: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    shape: Sequence[int],
    padding: str,
    strides: Pair,
    activation: Activation,
    rounding: Rounding = "twice",
) -> Array:
    """Applies the transpose of the convolution that maps an image of `shape` to one of x's shape.

    Weights are `[out, height, width, in]`.
    """
    batch, *sizes, channels = x.sizes("batch", "height", "width", "channels")
    units, *window, _ = weights.sizes("out", "height", "width", channels)
    if len(shape) != 4 or (shape[0], shape[3]) != (batch, units) or min(*strides, *shape) < 1:
        raise ValueError(
            f"its output has the shape {list(shape)} and the strides {list(strides)}, but needs "
            f"the shape [{batch}, height, width, {units}] and positive strides."
        )
    widths = []
    forward = lax.padtype_to_pads(shape[1:3], window, strides, padding)
    for size, wanted, taps, stride, (low, high) in zip(
        sizes, shape[1:3], window, strides, forward, strict=True
    ):
        if (wanted + low + high - taps) // stride + 1 != size:
            raise ValueError(f"{x.name} {list(x.shape)} cannot give the shape {list(shape)}.")
        widths.append((taps - 1 - low, wanted + low - (size - 1) * stride - 1))

    def convolve(images: Array, kernel: Array) -> Array:
        layout, flipped = ("NHWC", "OHWI", "NHWC"), jnp.flip(kernel, (1, 2))
        return lax.conv_general_dilated(
            images, flipped, (1, 1), widths, strides, None, layout, precision="highest"
        )

    if is_coded(x):
        taps_used = (-(-taps // stride) for taps, stride in zip(window, strides, strict=True))
        terms = math.prod(taps_used) * channels
        return _in_integers(convolve, terms, outputs[0], x, weights, bias, activation, rounding)
    images = real(x)
    if weights.quantization is not None:  # TFLite quantizes each whole image, with a zero point
        images = rounded(images.reshape(batch, -1), True).reshape(x.shape)
    return ACTIVATIONS[activation](with_bias(convolve(images, real(weights)), bias))


def _in_integers(
    convolve: Callable[..., Array],
    terms: int,
    output: Operand,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    activation: Activation,
    rounding: Rounding,
) -> Array:
    """Returns the codes of a quantized convolution. Each output sums at most `terms` products."""
    ratios = to_output(x, weights, output)
    codes = centred(x)
    kernel = weights.array.astype(jnp.int32) - weights.shared_zero_point
    exact = functools.partial(_exactly, convolve, kernel=kernel, terms=terms)
    sums: Array | WideSums
    if x.dtype != np.int16:
        sums = exact(codes)
    elif writing_c.value and terms <= MOST_TERMS:
        sums = WideSums.of_parts([exact(codes)])
    else:
        sums = WideSums(exact(codes >> 8), exact(codes & 255))
    return finish(rescale(sums, bias, ratios, rounding), output, activation)


def _exactly(convolve: Callable[..., Array], codes: Array, kernel: Array, terms: int) -> Array:
    """Returns the exact int32 convolution of 9-bit integers.

    XLA convolves float32 faster than integers. So the codes are split into digits of a few bits,
    small enough that no float32 sum is rounded, and each digit is convolved separately. Code for C
    convolves the integers directly.
    """
    if writing_c.value:
        return convolve(codes, kernel)
    bits = 16 - (terms - 1).bit_length()
    if bits < 1:
        raise ValueError(f"each output sums {terms} products, but the most in 8 bits is {2**15}.")
    *lower, top = range(0, 8, bits)
    kernel = kernel.astype(jnp.float32)
    digits = {shift: (codes >> shift) % 2**bits for shift in lower} | {top: codes >> top}
    parts = (
        jnp.round(convolve(digit.astype(jnp.float32), kernel)).astype(jnp.int32) << shift
        for shift, digit in digits.items()
    )
    return functools.reduce(jnp.add, parts)


def pool(
    outputs: Outputs,
    x: Tensor,
    *,
    average: bool,
    padding: str,
    strides: Pair,
    window: Pair,
    activation: Activation,
) -> Array:
    x.sizes("batch", "height", "width", "channels")
    values = x.array.astype(jnp.int32) if is_coded(x) else real(x)

    def reduce(values: Array, start: float, combine: Callable[[Array, Array], Array]) -> Array:
        start = values.dtype.type(start)
        return lax.reduce_window(values, start, combine, (1, *window, 1), (1, *strides, 1), padding)

    if average:
        total, count = (reduce(a, 0, lax.add) for a in (values, jnp.ones_like(values[:1, ..., :1])))
        result = lax.div(total + jnp.sign(total) * (count // 2) if is_coded(x) else total, count)
    else:
        result = reduce(values, np.iinfo(np.int32).min if is_coded(x) else -np.inf, lax.max)
    if is_coded(x):
        return finish(result - per_tensor(outputs[0]).zero_point, outputs[0], activation)
    return ACTIVATIONS[activation](result)
