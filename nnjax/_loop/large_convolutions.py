"""The convolution of all steps' inputs with a kernel's tangent, and its transpose.

The transpose is the kernel's gradient. XLA computes it as a convolution with a window as large as
the image. On a CPU that is several times slower than one matrix product for each tap, which is one
spatial position of the kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.rewrites.axes import over_leading_axes
from nnjax._jaxpr.rewrites.windows import padded

Options = tuple[tuple[str, Any], ...]  # the keyword arguments of `lax.conv_general_dilated`

_OPTIONS = (
    *("dimension_numbers", "feature_group_count", "lhs_dilation", "padding", "precision"),
    *("rhs_dilation", "window_strides"),
)


def is_plain(equation: Equation) -> bool:
    """Whether the equation is a non-empty, unsharded float32 convolution with no batch groups."""
    original = equation.original
    if equation.name != "conv_general_dilated" or original.params["batch_group_count"] > 1:
        return False
    avals = [v.aval for v in (*original.invars, *original.outvars)]
    if any(a.dtype != jnp.float32 or any(a.sharding.spec) or 0 in a.shape for a in avals):
        return False
    return not unhandled(original, {"batch_group_count", *_OPTIONS})


def options_of(equation: Equation) -> Options:
    return tuple((name, equation.original.params[name]) for name in _OPTIONS)


def convolve(images: Array, kernel: Array, options: Options) -> Array:
    """Convolves `images`, which may have extra leading axes, with one kernel."""
    one = functools.partial(lax.conv_general_dilated, rhs=kernel, **dict(options))
    return over_leading_axes(one, kernel.ndim, images)


def kernel_gradient(
    images: Array,
    cotangent: Array,
    kernel: ShapedArray,
    options: Options,
    outer_sum: Callable[..., Array],
) -> Array:
    """Returns the cotangent of a kernel of this aval, given the cotangent of the convolution.

    `outer_sum(a, b)` sums the outer products of the last axes of a and b over their other axes.
    """

    def by_xla(images: Array, cotangent: Array) -> Array:
        return jax.linear_transpose(lambda k: convolve(images, k, options), kernel)(cotangent)[0]

    by_taps = functools.partial(_by_taps, kernel.shape, dict(options), outer_sum)
    return lax.platform_dependent(images, cotangent, cpu=by_taps, default=by_xla)


def _by_taps(
    shape: Sequence[int],
    options: dict[str, Any],
    outer_sum: Callable[..., Array],
    images: Array,
    cotangent: Array,
) -> Array:
    """Computes the gradient one tap at a time, so it holds only one shifted copy of the images."""
    x_axes, (out_axis, in_axis, *tap_axes), y_axes = options["dimension_numbers"]
    sizes = [shape[axis] for axis in tap_axes]
    groups = options["feature_group_count"]
    front = images.ndim - len(shape) + 1

    def channels_last(a: Array, axes: Sequence[int]) -> Array:
        batch, channels, *space = (front - 1 + axis for axis in axes)
        return a.transpose([*range(front - 1), batch, *space, channels])

    def spatial(values: Any, default: Any) -> list[Any]:
        return [*[default] * front, *values, default]

    x, y = channels_last(images, x_axes), channels_last(cotangent, y_axes)
    x = padded(x, 0, spatial(options["padding"], (0, 0)), spatial(options["lhs_dilation"], 1))
    strides = spatial(options["window_strides"], 1)
    spans = [(n - 1) * stride + 1 for n, stride in zip(y.shape[:-1], strides, strict=False)]
    spans.append(x.shape[-1])

    def of_tap(starts: Array) -> Array:
        corner = spatial(starts, np.int32(0))
        shifted = lax.dynamic_slice(x, corner, spans, allow_negative_indices=False)
        shifted = lax.slice(shifted, [0] * x.ndim, spans, strides)
        a, b = (v.reshape(*v.shape[:-1], groups, v.shape[-1] // groups) for v in (shifted, y))
        if 1 in (a.shape[-1], b.shape[-1]):
            products = (a[..., None] * b[..., None, :]).sum(range(x.ndim - 1))
        elif groups > 1:
            positions, batch = range(x.ndim - 1), [x.ndim - 1]
            numbers = (positions, positions), (batch, batch)
            products = lax.dot_general(a, b, numbers, options["precision"])
        else:
            products = outer_sum(shifted, y, precision=options["precision"])[None]
        return products.swapaxes(0, 1)

    taps = np.indices(sizes).reshape(len(sizes), np.prod(sizes, dtype=int)).T
    found = lax.map(of_tap, (taps * np.array([options["rhs_dilation"]])).astype(np.int32))
    found = found.reshape(*sizes, shape[in_axis], shape[out_axis])
    return found.transpose(np.argsort([*tap_axes, in_axis, out_axis]))
