"""Matrix products in float, hybrid (int8 weights, float inputs) and integer form."""

import dataclasses
import functools
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import centred, finish, is_coded, real, rescaled
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.fixed_point import Multiplier
from nnjax._numerics.integer_matrix import IntegerMatrix, matrix_of
from nnjax._numerics.policy import Policy, current_policy
from nnjax._numerics.quantized import QuantizedWeights, Weights, rounded
from nnjax._numerics.ratios import Ratio
from nnjax._numerics.wide_sums import WideSums

# How a product's integer sums are rescaled to the output's scale:
# - "twice": a 32-bit fixed-point multiplication that rounds, then a right shift that rounds again.
# - "once": a single rounding to the nearest code.
# - "short": the multiplier with a 15-bit mantissa that the runtimes use for int64 sums.
Rounding = Literal["twice", "once", "short"]


def with_bias(sums: Array, bias: Tensor | None) -> Array:
    if bias is None or not bias.present:
        return sums
    return sums + lax.broadcast_to_rank(_bias_vector(bias, sums).astype(sums.dtype), sums.ndim)


def _bias_vector(bias: Tensor, sums: Array) -> Array:
    """Returns the bias as a vector, after checking it against the last axis of `sums`."""
    return bias.shaped(*[1] * (len(bias.shape) - 1), sums.shape[-1]).ravel()


def to_output(x: Tensor, weights: Tensor, output: Operand) -> Ratio:
    """Returns the ratio that rescales the integer sums of x times weights to the output's scale.

    There is one ratio for each channel if the weights have a scale for each.
    """
    needed = np.dtype(np.int8) if x.dtype == np.int16 else x.dtype
    if weights.quantization is None or weights.dtype != needed:
        raise ValueError(f"{weights.name} must be quantized {needed}, for {x.dtype} in {x.name}.")
    if x.dtype == np.int16 and (x.zero_point or weights.shared_zero_point):
        raise ValueError(f"{x.name} is int16, so it and {weights.name} need a zero point of 0.")
    return Ratio(weights.quantization.scale, per_tensor(output).scale, x.scale)


def rescale(
    sums: Array | WideSums, bias: Tensor | None, ratios: Ratio, rounding: Rounding
) -> Array:
    """Adds the bias to the sums, and returns them as multiples of the output's scale."""
    if not isinstance(sums, WideSums):
        multiplier = Multiplier.of(ratios)
        return (multiplier.rounding_once if rounding == "once" else multiplier)(
            with_bias(sums, bias)
        )
    if bias is not None and bias.present:
        sums = sums.with_bias(_bias_vector(bias, sums.high))
    if rounding == "twice":
        return Multiplier.of(ratios)(sums.wrapped())
    return sums.times_short(ratios) if rounding == "short" else sums.times(ratios)


def fully_connected(
    outputs: Outputs,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation,
    keep_num_dims: bool = False,
    asymmetric_inputs: bool = False,
    rounding: Rounding = "once",
) -> Array:
    width = weights.sizes("units", "inputs")[1]
    if not width or (x.shape[-1:] != (width,) if keep_num_dims else x.array.size % width):
        raise ValueError(
            f"{x.name} {list(x.shape)} is not rows of {width}, as {weights.name} takes."
        )
    rows = jnp.reshape(x.array, x.shape if keep_num_dims else (x.array.size // width, width))
    if is_coded(x):
        ratios = to_output(x, weights, outputs[0])
        steps = rescale(_integer_product(weights, rows, x.zero_point), bias, ratios, rounding)
        return finish(steps, outputs[0], activation)
    if isinstance(weights.value, QuantizedWeights):
        hybrid = dataclasses.replace(weights.value, asymmetric_inputs=asymmetric_inputs)
        sums = _product(current_policy(), hybrid, rows)
    else:
        sums = _float_product(current_policy(), weights.array, rows)
    return ACTIVATIONS[activation](with_bias(sums, bias))


def _product(policy: Policy, weights: Weights, rows: Array) -> Array:
    return matrix_of(weights, policy, jnp.dtype("float32")) @ rows


def _float_product(policy: Policy, weights: Array, rows: Array) -> Array:
    """Computes the product of float weights, in the form that is fastest on the platform.

    On a CPU, the XLA of JAX 0.12 computes one row at the "highest" precision in a slow loop. The
    float32 preset is as exact, and several times as fast, but not every platform has it.
    """
    as_asked = functools.partial(_product, policy)
    if policy.precision != "highest" or math.prod(rows.shape[:-1]) != 1:
        return as_asked(weights, rows)
    on_cpu = functools.partial(_product, dataclasses.replace(policy, precision="F32_F32_F32"))
    return lax.platform_dependent(weights, rows, cpu=on_cpu, default=as_asked)


def _integer_product(weights: Tensor, rows: Array, zero_point: int) -> Array | WideSums:
    if rows.dtype == np.int16:
        return WideSums.of_product(weights.array, rows)
    matrix = IntegerMatrix.of(
        weights.array, zero_point=weights.shared_zero_point, input_zero_point=zero_point
    )
    return matrix @ rows


def batch_matmul(
    outputs: Outputs, a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, asymmetric_inputs: bool
) -> Array:
    if is_coded(a) and not is_coded(outputs[0]):  # int32 sums of the raw codes, with no zero points
        left, right = (t.array.astype(jnp.int32) for t in (a, b))
    else:
        left, right = (centred(t) if is_coded(a) else real(t) for t in (a, b))
    left = left.mT if adj_x else left
    right = right.mT if adj_y else right
    if b.quantization is not None and a.dtype.kind == "f":
        left = rounded(left, asymmetric_inputs)
    rank = max(left.ndim, right.ndim)
    left, right = (lax.broadcast_to_rank(side, rank) for side in (left, right))
    product = jnp.matmul(left, right, precision=current_policy().precision)
    if not is_coded(outputs[0]):
        return product
    return rescaled(product, to_output(a, b, outputs[0]), outputs[0])
