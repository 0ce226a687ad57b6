"""Int8 weights with scales, and TFLite's two ways of rounding floats to int8."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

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
    """Int8 weights, which stand for `values * scale`, in a float matrix's field.

    Attributes:
        values: Int8 codes, of the float weights' shape. From `fake_quantize` they are
            whole numbers in float32, which can carry a gradient.
        scale: Float32, `[N]`, for N equal blocks of rows. A scalar serves all rows.
        asymmetric_inputs: Whether the vectors that these weights multiply are quantized
            with a zero point. Static.
    """

    values: Array
    scale: Array
    asymmetric_inputs: bool = static(default=False)

    def __init__(self, values: Any, scale: Any, *, asymmetric_inputs: bool = False) -> None:
        vars(self).update(values=values, scale=scale, asymmetric_inputs=asymmetric_inputs)


Weights = Array | QuantizedWeights


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedWeights)


def shape_of(weights: Weights) -> tuple[int, ...]:
    return (weights.values if isinstance(weights, QuantizedWeights) else weights).shape


def row_scales(weights: QuantizedWeights) -> Array:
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
    """Rows of floats, as `(values - zero_point) * scale`. The last two are `[..., 1]`."""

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
    reach = _reach(abs(v))
    reach = jnp.where(reach == 0, 127, reach)
    codes = jnp.clip(lax.round(v * exact_quotient(127, reach)), -127, 127)
    return Codes(codes.astype(jnp.int8), _divide(reach, jnp.zeros_like(reach), 127))


def asymmetric(v: Array) -> Codes:
    """Quantizes each row to -128..127, over a range that includes zero."""
    v = v.astype(jnp.float32)
    below, above = _reach(-v), _reach(v)
    above = jnp.where(below + above == 0, 255, above)
    scale = _divide(jnp.maximum(below, above), jnp.minimum(below, above), 255)
    zero_point = lax.round(exact_quotient(255 * below, below + above) - 128)
    zero_point = jnp.where(below == above, _balanced_zero_point(above), zero_point)
    # The inner clip changes no code. It stops XLA fusing the product and the sum into one
    # rounding, which would move values that lie on a half.
    codes = lax.round(zero_point + jnp.clip(v * exact_quotient(1, scale), -256, 256))
    return Codes(jnp.clip(codes, -128, 127).astype(jnp.int8), scale, zero_point.astype(jnp.int32))


def rounded(v: Array, asymmetric_inputs: bool) -> Array:
    """The floats that each row's codes stand for, with the identity's derivative."""
    v, constant = v.astype(jnp.float32), lax.stop_gradient(v).astype(jnp.float32)
    return (asymmetric if asymmetric_inputs else symmetric)(constant).to_float() + (v - constant)


def float_codes(codes: Array, weights: Array, scale: Array) -> Array:
    """`codes` in float32, with the derivative of `weights / scale`."""
    return codes.astype(jnp.float32) + (weights - lax.stop_gradient(weights)) / scale


def _reach(v: Array) -> Array:
    """How far each row reaches above zero."""
    return v.max(-1, keepdims=True, initial=0)


def _divide(large: Array, small: Array, divisor: int) -> Array:
    """(large + small) / divisor with a single rounding, for a divisor of 2**n - 1.

    TFLite gets that from float64, and XLA would multiply by a rounded reciprocal.
    """
    total = large + small
    lost = small - (total - large)
    guess = jnp.maximum(total / divisor, 0)  # as in `asymmetric`, this stops a fused rounding
    remainder = (total - guess * (divisor + 1)) + guess  # exact
    return guess + (remainder + lost) / divisor


def _balanced_zero_point(reach: Array) -> Array:
    """The zero point of a row from -reach to reach, which a clip often makes.

    It is round(-0.5) = -1, unless TFLite's float64 scale was rounded up far enough to
    move that half. The bits that its division by 255 drops tell whether it was.
    """
    mantissa = lax.bitcast_convert_type(reach, jnp.int32) & (2**23 - 1) | 2**23
    carried = (mantissa >= 255 << 16).astype(jnp.int32)
    added = (-mantissa << (5 - carried)) % 255  # in 255ths of the scale's last place
    moved = (added < 128) & ((added * 255 << (9 + carried)) > mantissa)
    return jnp.where(moved, 0.0, -1.0).astype(jnp.float32)
