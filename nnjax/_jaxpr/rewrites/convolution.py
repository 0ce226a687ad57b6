"""A convolution as the product of its input's sliding windows with its kernel."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base.placement import varying_like
from nnjax._jaxpr.equations import Shaped
from nnjax._jaxpr.native import writing_c
from nnjax._jaxpr.rewrites.arithmetic import is_narrow_float
from nnjax._jaxpr.rewrites.windows import Ints, Padding, padded, windows

# A matrix product vectorizes along the output channels of one group, so it needs this many.
_FEWEST_COLUMNS = 4
# A large image is convolved in bands: slices along its first spatial axis.
_BAND_BYTES = 2**17  # the windows of one band should fit in the L2 cache
_FEWEST_POSITIONS = 48  # a band needs this many output positions to repay reading the weights


def convolution(
    result: Shaped,
    x: Array,
    kernel: Array,
    *,
    window_strides: Ints,
    padding: Padding,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
) -> Array:
    """Computes `lax.conv_general_dilated`. `result` gives the result's shape and dtype."""
    if not x.size or not kernel.size:
        return jnp.zeros(result.shape, result.dtype)
    x_axes, (out_axis, in_axis, *tap_axes), y_axes = dimension_numbers
    groups, rank = feature_group_count * batch_group_count, len(tap_axes)
    sizes = [kernel.shape[axis] for axis in tap_axes]
    is_plain = batch_group_count == 1 and {*window_strides, *rhs_dilation} == {1}
    if writing_c.value and is_plain and max(lhs_dilation) > 1:
        x = x.transpose([x_axes[0], *x_axes[2:], x_axes[1]])
        kernel = kernel.transpose([*tap_axes, in_axis, out_axis])
        y = _by_phases(x, kernel, padding, lhs_dilation, groups, result.dtype)
        return y.transpose(np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]))
    taps = patches(x, x_axes, sizes, window_strides, padding, lhs_dilation, rhs_dilation)
    # Both become [groups, ...]: the taps [batch, *positions, *sizes, inputs], and the kernel
    # [*sizes, inputs, outputs].
    taps = _split(taps, 0 if batch_group_count > 1 else taps.ndim - 1, groups)
    kernel = _split(kernel.transpose([*tap_axes, in_axis, out_axis]), rank + 1, groups)
    long_axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    channels_last = long_axes[-1:] == [x_axes[1]]
    has_product = writing_c.value or jnp.issubdtype(x.dtype, jnp.floating)
    if kernel.shape[-1] < _FEWEST_COLUMNS or not has_product:
        y = _as_sums(taps, kernel, result.dtype, channels_last)
    else:
        y = _in_bands(taps, kernel, result.dtype, channels_last or writing_c.value)
    y = jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], -1)
    return y.transpose(np.argsort([y_axes[0], *y_axes[2:], y_axes[1]]))


def patches(
    x: Array, axes: Ints, sizes: Ints, strides: Ints, padding: Padding, dilation: Ints, gaps: Ints
) -> Array:
    """Returns the windows that a convolution reads, as `[batch, *positions, *sizes, channels]`.

    `axes` lists x's batch axis, its channel axis and its spatial axes. x is padded in its own
    layout, before any transpose.
    """
    batch, channels, *space = axes

    def placed(values: Any, default: Any = 1) -> list[Any]:
        return [values[space.index(axis)] if axis in space else default for axis in range(x.ndim)]

    x = padded(x, 0, placed(padding, (0, 0)), placed(dilation))
    taps = windows(x, placed(sizes), placed(strides), placed(gaps))
    kept = [batch, *space, *(x.ndim + axis for axis in space), channels]
    return taps.transpose([x.ndim + batch, x.ndim + channels, *kept])[0, 0]


def _by_phases(
    x: Array, kernel: Array, padding: Padding, dilation: Ints, groups: int, dtype: np.dtype
) -> Array:
    """Computes a transposed convolution without multiplying by the zeros between its inputs.

    With a dilation of n, each output uses every n-th tap, starting at one of n offsets, its phase.
    So the phases become extra output channels of a plain convolution, and are then interleaved. x
    is `[batch, *space, channels]`, and the kernel is `[*taps, inputs, outputs]`.
    """
    *sizes, inputs, outputs = kernel.shape
    rank = len(sizes)
    counts = [-(-size // n) for size, n in zip(sizes, dilation, strict=True)]  # taps in a phase
    kernel = jnp.pad(
        kernel, [*((-size % n, 0) for size, n in zip(sizes, dilation, strict=True)), (0, 0), (0, 0)]
    )
    pairs = (n for pair in zip(counts, dilation, strict=True) for n in pair)
    taps, phases, last = range(0, 2 * rank, 2), range(1, 2 * rank, 2), 2 * rank
    kernel = jnp.flip(kernel.reshape(*pairs, inputs, groups, -1), phases)
    kernel = kernel.transpose([*taps, last, last + 1, *phases, last + 2]).reshape(
        *counts, inputs, -1
    )

    image_axes = 0, rank + 1, *range(1, rank + 1)
    numbers = lax.ConvDimensionNumbers(image_axes, (rank + 1, rank, *range(rank)), image_axes)
    y = lax.conv_general_dilated(
        x,
        kernel,
        [1] * rank,
        [(count - 1, count - 1) for count in counts],
        dimension_numbers=numbers,
        feature_group_count=groups,
        preferred_element_type=dtype,
    )
    batch, *space, _ = y.shape
    order = (axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i))
    y = y.reshape(batch, *space, groups, *dilation, -1).transpose([0, *order, rank + 1, last + 2])
    y = y.reshape(batch, *np.multiply(space, dilation), outputs)
    # y has every output to which an input contributes, and some zeros after them. Pad or crop it
    # to the extent that `padding` asks for.
    config = [
        (low - (size - 1), (given - 1) * n + 1 + high - found, 0)
        for (low, high), size, n, given, found in zip(
            padding, sizes, dilation, x.shape[1:], y.shape[1:], strict=False
        )
    ]
    return lax.pad(y, np.zeros((), dtype), [(0, 0, 0), *config, (0, 0, 0)])


def _split(x: Array, axis: int, groups: int) -> Array:
    """Cuts an axis into groups, which become the first axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)


def _in_bands(taps: Array, kernel: Array, dtype: np.dtype, channels_last: bool) -> Array:
    """Applies `_as_product` to one band of a large image at a time, or to all of a small one."""
    shape = *taps.shape[: taps.ndim - kernel.ndim + 2], kernel.shape[-1]
    height, positions = shape[2], math.prod(shape[1:-1])
    count = min(taps.size * taps.dtype.itemsize // _BAND_BYTES, positions // _FEWEST_POSITIONS)
    if writing_c.value:  # a device has little RAM, so it copies the windows of one row at a time
        count = height if math.prod(shape[3:-1]) > 1 and math.prod(kernel.shape[1:-2]) > 1 else 1
    band = -(-height // max(count, 1))
    if band == height:
        return _as_product(taps, kernel, dtype, channels_last)

    def write(y: Array, start: ArrayLike) -> tuple[Array, None]:
        part = lax.dynamic_slice_in_dim(taps, start, band, 2, allow_negative_indices=False)
        found = _as_product(part, kernel, dtype, channels_last)
        return lax.dynamic_update_slice_in_dim(
            y, found, start, 2, allow_negative_indices=False
        ), None

    # The last band is clamped to the image, and so may overlap the one before it.
    empty = varying_like((taps, kernel), jnp.zeros(shape, dtype))
    return lax.scan(write, empty, np.arange(0, height, band, dtype=np.int32))[0]


def _as_product(taps: Array, kernel: Array, dtype: np.dtype, channels_last: bool) -> Array:
    """Convolves by copying the windows into a matrix (im2col), and multiplying by the kernel.

    The matrix is laid out in whichever order copies the longer contiguous runs of the input.
    """
    groups, *summed, columns = kernel.shape
    rank, depth = taps.ndim - len(summed), math.prod(summed)
    if channels_last:
        matrix, axis = taps.reshape(groups, -1, depth), 2
    else:
        order = [0, *range(rank, taps.ndim), *range(1, rank)]
        matrix, axis = taps.transpose(order).reshape(groups, depth, -1), 1
    numbers = ([axis], [1]), ([0], [0])
    y = lax.dot_general(matrix, kernel.reshape(groups, depth, columns), numbers, None, dtype)
    return y.reshape(*taps.shape[:rank], columns)


def _as_sums(taps: Array, kernel: Array, dtype: np.dtype, channels_last: bool) -> Array:
    """Convolves by an element-wise product and one reduction.

    The innermost axis that the reduction keeps follows the input's layout: it is the groups if
    `channels_last`, and otherwise the positions.
    """
    wide = np.dtype(np.float32) if is_narrow_float(dtype) else dtype
    summed = kernel.ndim - 2
    rank = taps.ndim - summed
    # Both become [outputs, groups, batch, *positions, *sizes, inputs].
    taps = taps.astype(wide)[None]
    kernel = jnp.expand_dims(jnp.moveaxis(kernel, -1, 0), range(2, rank + 1)).astype(wide)
    place = rank if channels_last else 1
    taps, kernel = (jnp.moveaxis(a, 1, place) for a in (taps, kernel))
    y = (taps * kernel).sum(range(rank + 1, taps.ndim), wide).astype(dtype)
    return jnp.moveaxis(y, (place, 0), (0, -1))
