"""Matrix products, in float, hybrid and 8-bit form."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import centred, finish, is_coded, real
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.fixed_point import Multiplier
from nnjax._numerics.integer_matrix import IntegerMatrix, matrix_of
from nnjax._numerics.policy import current_policy
from nnjax._numerics.quantized import QuantizedWeights, rounded


def with_bias(sums: Array, bias: Tensor | None) -> Array:
    if bias is None or not bias.present:
        return sums
    vector = bias.shaped(*[1] * (len(bias.shape) - 1), sums.shape[-1]).ravel()
    return sums + lax.broadcast_to_rank(vector.astype(sums.dtype), sums.ndim)


def to_output(x: Tensor, weights: Tensor, output: Operand) -> Multiplier:
    """From the unit of the sums to the output's, perhaps for each channel."""
    if weights.quantization is None or weights.dtype != x.dtype:
        raise ValueError(f"{weights.name} must be quantized {x.dtype}, as {x.name} is.")
    return Multiplier.of(x.scale * np.array(weights.quantization.scale) / per_tensor(output).scale)


def fully_connected(
    outputs: Outputs,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation,
    keep_num_dims: bool = False,
    asymmetric_inputs: bool = False,
) -> Array:
    width = weights.sizes("units", "inputs")[1]
    if not width or (x.shape[-1:] != (width,) if keep_num_dims else x.array.size % width):
        raise ValueError(
            f"{x.name} {list(x.shape)} is not rows of {width}, as {weights.name} takes."
        )
    rows = jnp.reshape(x.array, x.shape if keep_num_dims else (x.array.size // width, width))
    if is_coded(x):
        multiplier, zero_point = to_output(x, weights, outputs[0]), weights.shared_zero_point
        matrix = IntegerMatrix.of(
            weights.array, zero_point=zero_point, input_zero_point=x.zero_point
        )
        return finish(
            multiplier.rounding_once(with_bias(matrix @ rows, bias)), outputs[0], activation
        )
    w = weights.value
    if isinstance(w, QuantizedWeights):
        w = dataclasses.replace(w, asymmetric_inputs=asymmetric_inputs)
    sums = matrix_of(w, current_policy(), jnp.dtype("float32")) @ rows
    return ACTIVATIONS[activation](with_bias(sums, bias))


def batch_matmul(
    outputs: Outputs, a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, asymmetric_inputs: bool
) -> Array:
    if is_coded(a) and not is_coded(outputs[0]):  # int32 sums, of the codes as they are
        left, right = (t.array.astype(jnp.int32) for t in (a, b))
    else:
        left, right = (centred(t) if is_coded(a) else real(t) for t in (a, b))
    left, right = left.mT if adj_x else left, right.mT if adj_y else right
    if b.quantization is not None and a.dtype.kind == "f":
        left = rounded(left, asymmetric_inputs)
    rank = max(left.ndim, right.ndim)
    left, right = (lax.broadcast_to_rank(side, rank) for side in (left, right))
    product = jnp.matmul(left, right, precision=current_policy().precision)
    return (
        finish(to_output(a, b, outputs[0])(product), outputs[0])
        if is_coded(outputs[0])
        else product
    )
