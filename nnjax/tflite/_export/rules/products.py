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
        typed((len(rows), units)),
        rows,
        Named("weights", weights, scales),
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


def _dot(site: Site, a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Array:
    _check_floats(site, a, b)

    def as_rows(x: Any, summed: Ints, batch: Ints) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed))
        return x.transpose([*batch, *free, *summed]).reshape(*sizes)

    a, b = map(as_rows, (a, b), *dimension_numbers)
    if len(b) == 1 and is_constant(b):
        product = dense(a, b[0])
    elif len(a) == 1 and is_constant(a):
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
    **_: Any,
) -> Array:
    """A 1-D convolution is a 2-D one over an image of one row."""
    _check_floats(site, x, kernel)
    if x.ndim > 4 or batch_group_count > 1 or any(gap > 1 for gap in lhs_dilation):
        raise Unsupported("in three dimensions, transposed or with batch groups")
    missing: Ints = (1,) * (4 - x.ndim)
    x_order, kernel_order, y_order = ([n, *space, c] for n, c, *space in dimension_numbers)
    x = lax.pad(x.transpose(x_order), np.float32(0), [(*p, 0) for p in [(0, 0), *padding, (0, 0)]])
    kernel, y_shape = kernel.transpose(kernel_order), [site.result.shape[i] for i in y_order]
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
    return jnp.transpose(y.reshape(y_shape), np.argsort(y_order).tolist())


RULES: dict[str, Rule] = {"dot_general": _dot, "conv_general_dilated": _convolution}
