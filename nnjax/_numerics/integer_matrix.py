"""Exact matrix products of 8-bit integers, and TFLite's hybrid product on top of them.

A hybrid product has int8 weights, but takes and returns floats.
"""

import functools
import math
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

_EXACT_TERMS = 2**10  # float32 holds a sum of this many products of int8 values exactly


def _product(v: Array, matrix: Array, *, implementation: str = "scan") -> Array:
    """Computes W·v for int8 operands exactly, in the way that suits the platform.

    `implementation` is unused here. It is a parameter of `integer_product_p`, whose lowering reads
    it to choose between this function and a compiled kernel.
    """
    on_gpu = functools.partial(in_floats, dimension_numbers=(((v.ndim - 1,), (1,)), ((), ())))
    return lax.platform_dependent(v, matrix, cuda=on_gpu, default=in_integers)


def in_integers(v: Array, matrix: Array) -> Array:
    return contract(v, matrix, jnp.int32, "default")


def in_floats(a: Array, b: Array, *, dimension_numbers: lax.DotDimensionNumbers) -> Array:
    """Computes the `dot_general` of int8 arrays exactly with floats, for NVIDIA GPUs.

    There, XLA's integer product comes out doubled whenever it takes the terms 16 at a time. A sum
    with too many terms to be exact in float32 is split in halves.
    """
    summed = list(zip(*dimension_numbers[0], strict=True))
    if math.prod(a.shape[axis] for axis, _ in summed) <= _EXACT_TERMS:
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return lax.dot_general(a, b, dimension_numbers, "default", jnp.float32).astype(jnp.int32)
    i, j = max(summed, key=lambda axes: a.shape[axes[0]])
    halves = zip(jnp.array_split(a, 2, i), jnp.array_split(b, 2, j), strict=True)
    first, second = (in_floats(*half, dimension_numbers=dimension_numbers) for half in halves)
    return first + second


def _batch(
    operands: tuple[Array, Array], axes: tuple[int | None, int | None], **params: str
) -> tuple[Array, int]:
    """The `vmap` rule. It keeps the primitive if only v is mapped, since that just adds rows."""
    if axes[0] is None or axes[1] is not None:
        return jax.vmap(_product, tuple(axes))(*operands), 0
    return integer_product_p.bind(jnp.moveaxis(operands[0], axes[0], 0), operands[1], **params), 0


integer_product_p = defined_by("integer_product", _product)
batching.primitive_batchers[integer_product_p] = _batch


@pytree
class IntegerMatrix:
    """8-bit weights for which `matrix @ v` is (W - zero_point)·(v - input_zero_point), in int32."""

    values: Array  # int8
    row_sums: Array  # of W - zero_point
    zero_point: int = static()
    input_zero_point: int = static()
    implementation: str = static()  # recorded, since a derivative may be traced outside its block

    @classmethod
    def of(cls, values: Array, *, zero_point: int = 0, input_zero_point: int = 0) -> Self:
        """Wraps int8 or uint8 weights. The inputs must then have the same dtype."""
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
        """Computes the product with a zero point for each row of v, `[..., 1]`, or one for all."""
        v = _signed(v)
        product = _product if self.implementation == "scan" else integer_product_p.bind
        sums = product(v, self.values, implementation=self.implementation)
        if self.zero_point:
            sums -= self.zero_point * v.sum(-1, jnp.int32, keepdims=True)
        row_sums = lax.broadcast_to_rank(self.row_sums, v.ndim)
        return sums - row_sums * zero_points


def _signed(codes: Array) -> Array:
    """Converts uint8 codes to int8 by subtracting 128. Int8 codes are returned as they are."""
    if codes.dtype == jnp.uint8:
        return lax.bitcast_convert_type(codes ^ 128, jnp.int8)
    return codes


@pytree
class HybridMatrix:
    """Int8 weights for which `matrix @ v` takes and returns floats.

    The product quantizes each row of v, multiplies exactly in integers, and scales the sums back to
    float. Its derivatives are those of the float product of the two rounded operands.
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
    """Wraps float or quantized weights so that `matrix @ v` computes W·v, in `dtype`."""
    if isinstance(weights, QuantizedWeights):
        return HybridMatrix.of(weights, policy, dtype)
    return Matrix(values=weights, policy=policy, dtype=dtype)
