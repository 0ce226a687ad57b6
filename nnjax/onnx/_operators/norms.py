"""Normalizations. Channels are on axis 1, and statistics are computed in at least float32."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._operators.values import Tensor, Value, along, root, wide


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Array, Array, Array]:
    """Returns `x` standardized along `axes`, its mean, and 1 / its standard deviation."""
    mean = wide(x).mean(tuple(axes), keepdims=True)
    centred = x - mean
    factor = lax.rsqrt(jnp.square(centred).mean(tuple(axes), keepdims=True) + epsilon)
    return (centred * factor).astype(x.dtype), mean, factor


def _by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Array:
    axis = min(1, x.ndim - 1)
    y = jnp.multiply(x, along(axis, x.ndim, scale)) + along(axis, x.ndim, bias)
    return y.astype(x.dtype)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Array:
    factor = scale * lax.rsqrt(wide(variance) + epsilon)
    return _by_channel(x, factor, bias - mean * factor)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Array:
    return _by_channel(_standardized(x, range(2, x.ndim), epsilon)[0], scale, bias)


def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """Before opset 21, the scale and the bias have a value for each group, not for each channel."""
    groups, _, _ = _standardized(x.reshape(len(x), num_groups, -1), [2], epsilon)
    return _by_channel(groups.reshape(len(x), len(scale), -1), scale, bias).reshape(x.shape)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    y, mean, factor = _standardized(x, range(axis_among(axis, x.ndim), x.ndim), epsilon)
    return y * scale if bias is None else y * scale + bias, mean, factor


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    power = jnp.square(wide(x)).mean(tuple(range(axis_among(axis, x.ndim), x.ndim)), keepdims=True)
    return (x * lax.rsqrt(power + epsilon)).astype(x.dtype) * scale


def _lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    """Divides by the L1 or L2 norm along `axis`. An all-zero vector stays zero."""
    total = (jnp.abs(wide(x)) ** p).sum(axis, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return (x / (jnp.sqrt(total) if p == 2 else total)).astype(x.dtype)


def _mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    centred = x - wide(x).mean(tuple(axes), keepdims=True)
    deviation = root(jnp.square(centred).mean(tuple(axes), keepdims=True))
    return (centred / (deviation + epsilon)).astype(x.dtype)


def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    window = [size if axis == 1 else 1 for axis in range(x.ndim)]
    sums = lax.reduce_window(jnp.square(wide(x)), 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)


OPERATORS: dict[str, Callable[..., Value]] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
}
