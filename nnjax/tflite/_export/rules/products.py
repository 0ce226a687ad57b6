"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax.tflite._export.builtin import (
    Ints,
    Named,
    Rule,
    Site,
    Unsupported,
    builtin,
    by_row,
    is_constant,
    typed,
    zeros,
)
from nnjax.tflite._format.schema import schema


def dense(x: Any, weights: Any, scales: Any = None, asymmetric_inputs: bool = False) -> Array:
    """W·x along the last axis of x. With scales, W is int8 and the product is the hybrid one."""
    rows, units = x.reshape(-1, x.shape[-1]), len(weights)
    # LiteRT's default delegate, XNNPACK, would round x in its own way whatever the file says.
    # It leaves alone an operator whose bias is not a constant.
    bias = _zero_bias(units) if scales is None else zeros([units])
    sums = builtin(
        "FULLY_CONNECTED",
        typed((rows.shape[0], units)),
        rows,
        Named("weights", weights, None if scales is None else by_row(scales)),
        bias,
        asymmetric_quantize_inputs=asymmetric_inputs,
    )
    return sums.reshape(*x.shape[:-1], units)


def _zero_bias(units: int) -> Named:
    """An ADD that follows is fused into it."""
    return Named("bias", np.zeros(units, np.float32))


def _check_floats(site: Site, *operands: Any) -> None:
    for value in (*operands, site.result):
        if value.dtype != np.float32:
            raise Unsupported(f"on {value.dtype}")


def _dot(site: Site, a: Any, b: Any, *, dimension_numbers: Any) -> Array:
    _check_floats(site, a, b)

    def as_rows(x: Any, summed: Ints, batch: Ints) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed))
        return x.transpose([*batch, *free, *summed]).reshape(*sizes)

    a, b = map(as_rows, (a, b), *dimension_numbers)
    if is_constant(b) and len(b) == 1:
        product = dense(a, b[0])
    elif is_constant(a) and len(a) == 1:
        product = dense(b, a[0]).mT
    else:
        product = builtin("BATCH_MATMUL", typed((*a.shape[:2], b.shape[1])), a, b, adj_y=True)
    return product.reshape(site.result.shape)


def _convolution(
    site: Site,
    x: Any,
    kernel: Any,
    *,
    window_strides: Ints,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
) -> Array:
    """A 1-D convolution is a 2-D one over an image of one row."""
    _check_floats(site, x, kernel)
    if x.ndim > 4 or batch_group_count > 1:
        raise Unsupported("in three dimensions, or with batch groups")
    missing: Ints = (1,) * (4 - x.ndim)
    x_order, kernel_order, y_order = ([n, *space, c] for n, c, *space in dimension_numbers)
    x, kernel = x.transpose(x_order), kernel.transpose(kernel_order)
    y_shape, back = [site.result.shape[i] for i in y_order], np.argsort(y_order).tolist()
    if any(gap > 1 for gap in lhs_dilation):
        ends = [(n - 1) * step + 1 for n, step in zip(y_shape[1:], window_strides, strict=False)]
        kernel = lax.pad(kernel, np.float32(0), _inside([(0, 0, gap - 1) for gap in rhs_dilation]))
        y = _transposed(x, kernel, lhs_dilation, padding, ends, feature_group_count)
        y = lax.slice(y, [0] * y.ndim, [y.shape[0], *ends, y.shape[-1]], [1, *window_strides, 1])
        return y.transpose(back)
    x = lax.pad(x, np.float32(0), _inside([(*widths, 0) for widths in padding]))
    images, kernels, result = ((s[0], *missing, *s[1:]) for s in (x.shape, kernel.shape, y_shape))
    x, kernel = x.reshape(images), kernel.reshape(kernels)

    stride_h, stride_w = *missing, *window_strides
    gap_h, gap_w = *missing, *rhs_dilation
    options = {"stride_h": stride_h, "stride_w": stride_w, "padding": schema().Padding.VALID}
    options |= {"dilation_h_factor": gap_h, "dilation_w_factor": gap_w}
    kind, units = "CONV_2D", len(kernel)
    if feature_group_count == x.shape[-1] > 1:
        kind, kernel = "DEPTHWISE_CONV_2D", kernel.swapaxes(0, 3)
        options["depth_multiplier"] = units // feature_group_count
    weights = Named("weights", kernel)
    y = builtin(kind, typed(result), x, weights, _zero_bias(units), **options)
    return y.reshape(y_shape).transpose(back)


def _inside(config: Sequence[Ints]) -> list[Any]:
    """Pads neither the first axis nor the last."""
    return [(0, 0, 0), *config, (0, 0, 0)]


def _transposed(
    x: Any, kernel: Any, gaps: Ints, padding: Sequence[tuple[int, int]], sizes: Ints, groups: int
) -> Array:
    """Convolves x with `gap - 1` zeros between its elements, to at least these sizes.

    Every gap-th output sees the same taps of the kernel. So each such phase is a plain convolution
    of x, which multiplies by no zero, and all of them together are one with more channels.
    """
    widths = []
    for axis, (gap, (low, _), size) in enumerate(zip(gaps, padding, sizes, strict=True), 1):
        # Output gap * q + r is the sum over m of x[q + m] * kernel[gap * m + low - r].
        first, last = -(low // gap), (kernel.shape[axis] + gap - 2 - low) // gap
        taps = gap * np.arange(first, last + 1)[None] + low - np.arange(gap)[:, None]
        taps = np.where(taps < 0, kernel.shape[axis], taps).astype(np.int32)
        phases = jnp.moveaxis(jnp.take(kernel, taps, axis, mode="fill", fill_value=0), axis, 1)
        kernel = phases.reshape(-1, *phases.shape[2:])
        widths.append((-first, -(-size // gap) + last - x.shape[axis], 0))
    layout = ("NWC", "OWI", "NWC") if x.ndim == 3 else ("NHWC", "OHWI", "NHWC")
    x = lax.pad(x, np.float32(0), _inside(widths))
    y = lax.conv_general_dilated(x, kernel, [1] * len(gaps), "VALID", None, None, layout, groups)
    for axis, gap in reversed(list(enumerate(gaps, 1))):
        phases = jnp.moveaxis(y.reshape(*y.shape[:-1], -1, gap), -1, axis + 1)
        y = phases.reshape(*y.shape[:axis], -1, *phases.shape[axis + 2 :])
    return y


RULES: dict[str, Rule] = {"dot_general": _dot, "conv_general_dilated": _convolution}
