"""Rules for matrix products and convolutions."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.types import AnyArray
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


def dense(
    x: AnyArray, weights: AnyArray, scales: AnyArray | None = None, asymmetric_inputs: bool = False
) -> Array:
    """Binds a FULLY_CONNECTED that computes `x @ weights.T`.

    With `scales`, the weights are int8 and the operator is hybrid: it quantizes x at run time.
    """
    rows, units = x.reshape(-1, x.shape[-1]), len(weights)
    # LiteRT's default delegate, XNNPACK, would quantize a hybrid operator's x in its own way,
    # whatever the file says. It skips an operator whose bias is not a constant, hence `zeros`.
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
    """Returns a bias of zeros, which `fusion` replaces if a constant is added to the result."""
    return Named("bias", np.zeros(units, np.float32))


def _check_floats(site: Site, *operands: AnyArray) -> None:
    for dtype in (*(operand.dtype for operand in operands), site.result.dtype):
        if dtype != np.float32:
            raise Unsupported(f"on {dtype}")


def _dot(
    site: Site, a: AnyArray, b: AnyArray, *, dimension_numbers: lax.DotDimensionNumbers
) -> Array:
    _check_floats(site, a, b)

    def as_rows(x: AnyArray, summed: Ints, batch: Ints) -> AnyArray:
        """Returns x with the three axes `[batch, free, summed]`."""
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
    x: AnyArray,
    kernel: Array,
    *,
    window_strides: Ints,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
) -> Array:
    """Binds a CONV_2D or a DEPTHWISE_CONV_2D. A 1-D input becomes an image of one row."""
    _check_floats(site, x, kernel)
    if x.ndim > 4 or batch_group_count > 1:
        raise Unsupported("in three dimensions, or with batch groups")
    missing: Ints = (1,) * (4 - x.ndim)
    x_order, kernel_order, y_order = ([n, *space, c] for n, c, *space in dimension_numbers)
    x, kernel = x.transpose(x_order), kernel.transpose(kernel_order)
    y_shape = [site.result.shape[i] for i in y_order]
    back = np.argsort(y_order).tolist()
    if any(gap > 1 for gap in lhs_dilation):
        ends = [(n - 1) * step + 1 for n, step in zip(y_shape[1:], window_strides, strict=False)]
        kernel = lax.pad(
            kernel, np.float32(0), _spatial_padding([(0, 0, gap - 1) for gap in rhs_dilation])
        )
        y = _transposed(x, kernel, lhs_dilation, padding, ends, feature_group_count)
        y = lax.slice(y, [0] * y.ndim, [y.shape[0], *ends, y.shape[-1]], [1, *window_strides, 1])
        return y.transpose(back)
    x = lax.pad(x, np.float32(0), _spatial_padding([(*widths, 0) for widths in padding]))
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


def _spatial_padding(config: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Extends a `lax.pad` config for the spatial axes with no padding of the first and last."""
    return [(0, 0, 0), *config, (0, 0, 0)]


def _transposed(
    x: AnyArray,
    kernel: Array,
    gaps: Ints,
    padding: Sequence[tuple[int, int]],
    sizes: Ints,
    groups: int,
) -> Array:
    """Convolves x as if it had `gap - 1` zeros between its elements: a transposed convolution.

    The stride is 1, and the result's spatial axes have at least the given `sizes`.

    This is the polyphase method. Outputs that are `gap` apart use the same taps of the kernel. So
    each such phase is a plain convolution of x itself, which skips the inserted zeros. One
    convolution computes all phases as extra channels, and they are then interleaved.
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
    x = lax.pad(x, np.float32(0), _spatial_padding(widths))
    y = lax.conv_general_dilated(x, kernel, [1] * len(gaps), "VALID", None, None, layout, groups)
    for axis, gap in reversed(list(enumerate(gaps, 1))):
        phases = jnp.moveaxis(y.reshape(*y.shape[:-1], -1, gap), -1, axis + 1)
        y = phases.reshape(*y.shape[:axis], -1, *phases.shape[axis + 2 :])
    return y


RULES: dict[str, Rule] = {"dot_general": _dot, "conv_general_dilated": _convolution}
