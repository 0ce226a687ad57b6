"""The exact product of 8-bit integers, and TFLite's hybrid product on top of it."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching

from nnjax._base.implementation import current_implementation
from nnjax._base.interception import interceptable
from nnjax._base.pytree import pytree, static
from nnjax._jaxpr.primitives import defined_by
from nnjax._numerics import quantized
from nnjax._numerics.matrix import Matrix, contract
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import QuantizedWeights, Weights
from nnjax._numerics.tangents import straight_through

# XLA's int8 product for NVIDIA GPUs is wrong for sums of so few terms. Floats hold those exactly,
# even where an accelerator rounds the operands to bfloat16.
_SHALLOW = 16


def _product(v: Array, matrix: Array, *, implementation: str = "scan") -> Array:
    """Only the primitive's lowering reads `implementation`."""
    if v.shape[-1] <= _SHALLOW:
        v, matrix = v.astype(jnp.float32), matrix.astype(jnp.float32)
        return contract(v, matrix, jnp.float32, "default").astype(jnp.int32)
    return in_integers(v, matrix)


def in_integers(v: Array, matrix: Array) -> Array:
    """The quickest form for a CPU's kernel, however few the terms."""
    return contract(v, matrix, jnp.int32, "default")


def _batch(
    operands: tuple[Array, Array], axes: tuple[int | None, int | None], **params: str
) -> tuple[Array, int]:
    if axes[0] is None or axes[1] is not None:
        return jax.vmap(_product, tuple(axes))(*operands), 0
    return integer_product_p.bind(jnp.moveaxis(operands[0], axes[0], 0), operands[1], **params), 0


integer_product_p = defined_by("integer_product", _product)
batching.primitive_batchers[integer_product_p] = _batch


@pytree
class IntegerMatrix:
    """Computes (W - zero_point)·(v - input_zero_point) in int32."""

    values: Array  # int8
    row_sums: Array  # of W - zero_point
    zero_point: int = static()
    input_zero_point: int = static()
    implementation: str = static()  # pinned, since a derivative rule may be traced later

    @classmethod
    def of(cls, values: Array, *, zero_point: int = 0, input_zero_point: int = 0) -> Self:
        """Takes int8 or uint8 weights, for inputs of the same type."""
        offset = 128 if values.dtype == jnp.uint8 else 0
        return cls(
            values=_signed(values),
            row_sums=(values.astype(jnp.int32) - zero_point).sum(1, dtype=jnp.int32),
            zero_point=zero_point - offset,
            input_zero_point=input_zero_point - offset,
            implementation=current_implementation(),
        )

    def __matmul__(self, v: Array) -> Array:
        return self.times(v, self.input_zero_point)

    def times(self, v: Array, zero_points: Array | int) -> Array:
        """The product with rows that may each have a zero point of their own, `[..., 1]`."""
        v = _signed(v)
        product = _product if self.implementation == "scan" else integer_product_p.bind
        sums = product(v, self.values, implementation=self.implementation)
        if self.zero_point:
            sums -= self.zero_point * v.sum(-1, jnp.int32, keepdims=True)
        row_sums = lax.broadcast_to_rank(self.row_sums, v.ndim)
        return sums - row_sums * zero_points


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

    def __matmul__(self, v: Array) -> Array:
        return _hybrid_product(self, v)


def _integer_product(matrix: HybridMatrix, v: Array) -> Array:
    codes = quantized.asymmetric(v) if matrix.asymmetric_inputs else quantized.symmetric(v)
    zero_points = 0 if codes.zero_point is None else codes.zero_point
    sums = matrix.codes.times(codes.values, zero_points).astype(jnp.float32)
    scale = codes.scale * lax.broadcast_to_rank(matrix.scale, v.ndim)
    return (sums * scale).astype(matrix.dequantized.dtype)


def _float_product(matrix: HybridMatrix, v: Array) -> Array:
    return matrix.dequantized @ quantized.rounded(v, matrix.asymmetric_inputs)


_hybrid_product = interceptable("hybrid product")(
    straight_through(_integer_product, like=_float_product)
)


def matrix_of(weights: Weights, policy: Policy, dtype: jnp.dtype) -> Matrix | HybridMatrix:
    """The product that goes with float or quantized weights, with results in `dtype`."""
    if isinstance(weights, QuantizedWeights):
        return HybridMatrix.of(weights, policy, dtype)
    return Matrix(values=weights, policy=policy, dtype=dtype)
