"""The exact product of 8-bit integers, and TFLite's hybrid product on top of it."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from nnjax._base.interception import interceptable
from nnjax._base.pytree import pytree, static
from nnjax._numerics import quantized
from nnjax._numerics.matrix import Layout, Matrix, contract, stored_as
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import QuantizedWeights
from nnjax._numerics.tangents import straight_through


@pytree
class IntegerMatrix:
    """Computes (W - zero_point)·(v - input_zero_point) in int32."""

    values: Array  # int8
    row_sums: Array  # of W - zero_point
    zero_point: int = static()
    input_zero_point: int = static()
    layout: Layout = static(default="rows")

    @classmethod
    def of(cls, values: Array, *, zero_point: int = 0, input_zero_point: int = 0) -> Self:
        """Takes int8 or uint8 weights, for inputs of the same type."""
        offset = 128 if values.dtype == jnp.uint8 else 0
        return cls(
            values=_signed(values),
            row_sums=(values.astype(jnp.int32) - zero_point).sum(1, dtype=jnp.int32),
            zero_point=zero_point - offset,
            input_zero_point=input_zero_point - offset,
        )

    def __call__(self, v: Array, zero_points: Array | None = None) -> Array:
        """`zero_points`, `[..., 1]`, gives each row of v one of its own."""
        v = _signed(v)
        sums = contract(v, self.values, self.layout, jnp.int32, "default")
        if self.zero_point:
            sums -= self.zero_point * v.sum(-1, jnp.int32, keepdims=True)
        row_sums = lax.broadcast_to_rank(self.row_sums, v.ndim)
        return sums - row_sums * (self.input_zero_point if zero_points is None else zero_points)

    def laid_out(self, layout: Layout) -> Self:
        return dataclasses.replace(self, values=stored_as(layout, self.values), layout=layout)


def _signed(codes: Array) -> Array:
    """Moves uint8 codes down by 128."""
    if codes.dtype == jnp.uint8:
        return lax.bitcast_convert_type(codes ^ 128, jnp.int8)
    return codes


@pytree
class HybridMatrix:
    """Quantizes each row of v, multiplies exactly, and scales back to float.

    Its derivatives are those of the float product of the two rounded operands.
    """

    codes: IntegerMatrix
    scale: Array  # [out]
    dequantized: Matrix  # only derivatives read it
    asymmetric_inputs: bool = static()

    @classmethod
    def of(cls, weights: QuantizedWeights, policy: Policy, dtype: jnp.dtype) -> Self:
        policy = Policy(precision=policy.precision)
        return cls(
            codes=IntegerMatrix.of(weights.values.astype(jnp.int8)),
            scale=quantized.row_scales(weights),
            dequantized=Matrix(values=quantized.to_float(weights), policy=policy, dtype=dtype),
            asymmetric_inputs=bool(weights.asymmetric_inputs),
        )

    def __call__(self, v: Array) -> Array:
        return _hybrid_product(self, v)

    def laid_out(self, layout: Layout) -> Self:
        return dataclasses.replace(self, codes=self.codes.laid_out(layout))


def _integer_product(matrix: HybridMatrix, v: Array) -> Array:
    codes = quantized.asymmetric(v) if matrix.asymmetric_inputs else quantized.symmetric(v)
    sums = matrix.codes(codes.values, codes.zero_point).astype(jnp.float32)
    scale = codes.scale * lax.broadcast_to_rank(matrix.scale, v.ndim)
    return (sums * scale).astype(matrix.dequantized.dtype)


def _float_product(matrix: HybridMatrix, v: Array) -> Array:
    return matrix.dequantized(quantized.rounded(v, matrix.asymmetric_inputs))


_hybrid_product = interceptable("hybrid product")(
    straight_through(_integer_product, like=_float_product)
)


def matrix_of(weights: Any, policy: Policy, dtype: jnp.dtype) -> Any:
    """The product that goes with float or quantized weights, with results in `dtype`."""
    if isinstance(weights, QuantizedWeights):
        return HybridMatrix.of(weights, policy, dtype)
    if weights is None or isinstance(weights, IntegerMatrix):
        return weights
    return Matrix(values=weights, policy=policy, dtype=dtype)
