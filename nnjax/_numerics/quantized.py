"""Int8 weights with scales, and TFLite's two ways of rounding floats to int8."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base.pytree import public, pytree, static
from nnjax._numerics.quotient import exact_quotient
from nnjax._numerics.tangents import without_tangent

_NO_GRADIENT = (
    "The scale of QuantizedWeights cannot be differentiated. To train the weights, keep them in "
    "float and call nnjax.fake_quantize on them inside the loss. To train other leaves, leave "
    "the scales out of what you differentiate."
)


@public
@pytree
class QuantizedWeights:
    """Int8 weights that stand for `values * scale`. They can replace a float matrix in a layer.

    Attributes:
        values: Int8 codes, with the shape of the float weights. `fake_quantize` stores them as
            whole numbers in float32, so that they can carry a gradient.
        scale: Float32, `[N]`: one scale for each of N equal blocks of rows, such as the gates of
            an LSTM. A scalar applies to all rows.
        asymmetric_inputs: Whether the vectors that these weights multiply are quantized
            with a zero point. Static.
    """

    values: Array
    scale: Array
    asymmetric_inputs: bool = static(default=False)

    def __init__(
        self, values: ArrayLike, scale: ArrayLike, *, asymmetric_inputs: bool = False
    ) -> None:
        vars(self).update(values=values, scale=scale, asymmetric_inputs=asymmetric_inputs)


Weights = Array | QuantizedWeights


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedWeights)


def shape_of(weights: Weights) -> tuple[int, ...]:
    return (weights.values if isinstance(weights, QuantizedWeights) else weights).shape


def row_scales(weights: QuantizedWeights) -> Array:
    """Returns the scale of each row of the weights. Differentiating it raises an error."""
    scale = jnp.ravel(without_tangent(jnp.asarray(weights.scale, jnp.float32), _NO_GRADIENT))
    return jnp.repeat(scale, len(weights.values) // len(scale))


def take_rows(weights: Weights, rows: slice) -> Weights:
    if not isinstance(weights, QuantizedWeights):
        return weights[rows]
    values, scale = weights.values[rows], row_scales(weights)[rows]
    return QuantizedWeights(values, scale, asymmetric_inputs=weights.asymmetric_inputs)


def to_float(weights: Weights) -> Array:
    if not isinstance(weights, QuantizedWeights):
        return weights
    scale = jnp.expand_dims(row_scales(weights), range(1, weights.values.ndim))
    return weights.values.astype(jnp.float32) * scale


class Codes(NamedTuple):
    """Quantized rows, which stand for `(values - zero_point) * scale`.

    `scale` and `zero_point` have one entry for each row, and the shape `[..., 1]`.
    """

    values: Array
    scale: Array
    zero_point: Array | None = None

    def to_float(self) -> Array:
        codes = self.values.astype(jnp.int32)
        if self.zero_point is not None:
            codes -= self.zero_point
        return codes.astype(jnp.float32) * self.scale


def symmetric(v: Array) -> Codes:
    """Quantizes each row to -127..127. Like all rounding here, halves go away from zero."""
    v = v.astype(jnp.float32)
    reach = _max_or_zero(abs(v))
    reach = jnp.where(reach == 0, 127, reach)
    codes = jnp.clip(lax.round(v * exact_quotient(127, reach)), -127, 127)
    return Codes(codes.astype(jnp.int8), _divide(reach, jnp.zeros_like(reach), 127))


def asymmetric(v: Array) -> Codes:
    """Quantizes each row to -128..127, over a range that includes zero."""
    v = v.astype(jnp.float32)
    below, above = _max_or_zero(-v), _max_or_zero(v)
    above = jnp.where(below + above == 0, 255, above)
    scale = _divide(jnp.maximum(below, above), jnp.minimum(below, above), 255)
    zero_point = lax.round(exact_quotient(255 * below, below + above) - 128)
    zero_point = jnp.where(below == above, _balanced_zero_point(above), zero_point)
    # The inner clip changes no code. It stops XLA fusing the product and the sum into one
    # rounding, which would move values that lie on a half.
    codes = lax.round(zero_point + jnp.clip(v * exact_quotient(1, scale), -256, 256))
    return Codes(jnp.clip(codes, -128, 127).astype(jnp.int8), scale, zero_point.astype(jnp.int32))


def rounded(v: Array, asymmetric_inputs: bool) -> Array:
    """Quantizes and dequantizes each row, with the derivative of the identity."""
    v, constant = v.astype(jnp.float32), lax.stop_gradient(v).astype(jnp.float32)
    return (asymmetric if asymmetric_inputs else symmetric)(constant).to_float() + (v - constant)


def float_codes(codes: Array, weights: Array, scale: Array) -> Array:
    """Returns `codes` in float32, with the derivative of `weights / scale`."""
    return codes.astype(jnp.float32) + (weights - lax.stop_gradient(weights)) / scale


def _max_or_zero(v: Array) -> Array:
    """Returns the maximum of each row, or 0 if that is larger."""
    return v.max(-1, keepdims=True, initial=0)


def _divide(large: Array, small: Array, divisor: int) -> Array:
    """Returns (large + small) / divisor with a single rounding, for a divisor of 2**n - 1.

    TFLite gets that result by computing in float64. In float32 the sum would be rounded, and XLA
    would then multiply it by a rounded reciprocal. So this corrects a first guess by its exact
    remainder.
    """
    total = large + small
    lost = small - (total - large)  # the sum's rounding error
    guess = jnp.maximum(total / divisor, 0)  # as in `asymmetric`, this stops a fused rounding
    remainder = (total - guess * (divisor + 1)) + guess  # exact
    return guess + (remainder + lost) / divisor


def _balanced_zero_point(reach: Array) -> Array:
    """Returns TFLite's zero point for a row that spans exactly -reach to reach.

    Clipping often makes such rows. In exact arithmetic the zero point is round(-0.5) = -1. But it
    is 0 if TFLite's float64 scale was rounded up far enough to move the value off that half. The
    bits that the division by 255 drops tell whether it was.
    """
    mantissa = lax.bitcast_convert_type(reach, jnp.int32) & (2**23 - 1) | 2**23
    carried = (mantissa >= 255 << 16).astype(jnp.int32)
    added = (-mantissa << (5 - carried)) % 255  # in 255ths of the scale's last place
    moved = (added < 128) & ((added * 255 << (9 + carried)) > mantissa)
    return jnp.where(moved, 0.0, -1.0).astype(jnp.float32)
