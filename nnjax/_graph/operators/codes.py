"""Conversions between quantized codes and the real numbers that they stand for.

In the operators, "steps" are a code minus its zero point: a real number in units of its scale. An
integer operator takes its inputs' steps from `centred`, computes the output's steps in int32, and
turns them into codes with `finish`.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.types import AnyArray
from nnjax._graph.graph import Operand, Quantization
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import BOUNDS, Activation
from nnjax._numerics.fixed_point import Multiplier
from nnjax._numerics.ratios import Ratio, is_traced
from nnjax._numerics.rounding import nearest_steps
from nnjax._numerics.tangents import without_tangent

_MOST_STEPS = 2**17  # beyond any 16-bit code at any zero point, and safe to convert to int32


def is_coded(holder: Tensor | Operand) -> bool:
    """Returns whether the tensor holds 8-bit or 16-bit codes.

    An int32 tensor may declare a scale too, but arithmetic treats it as plain integers.
    """
    return holder.quantization is not None and holder.dtype.itemsize <= 2


def centred(x: Tensor) -> Array:
    """Returns x's codes minus its zero point, in int32."""
    return x.array.astype(jnp.int32) - x.zero_point


def finish(steps: Array, output: Operand, activation: Activation = "identity") -> Array:
    """Returns the output's codes for `steps`, which are int32 multiples of its scale.

    Codes of 8 or 16 bits are clamped to the range of their type and of the fused activation.
    """
    scale, zero_point, _ = per_tensor(output)
    info = np.iinfo(output.dtype)
    if activation not in BOUNDS:
        raise ValueError(f"the activation {activation} cannot be fused into a quantized operator.")

    def code(bound: float) -> int:
        # Bounds of 0 and infinity must not read the scale, which is traced if it is being learned.
        needs_scale = 0 < abs(bound) < math.inf
        step = np.float32(scale if needs_scale else 1)
        steps = int(nearest_steps(np.asarray(bound, np.float32), step, -_MOST_STEPS, _MOST_STEPS))
        return min(max(zero_point + steps, info.min), info.max)

    if output.dtype.itemsize > 2:
        return steps + zero_point
    low, high = map(code, BOUNDS[activation])
    return jnp.clip(steps, low - zero_point, high - zero_point) + zero_point


def scales(quantization: Quantization, rank: int) -> AnyArray:
    """Returns the scales, in a shape that broadcasts against a tensor of this rank."""
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    scale = quantization.scale
    return (scale if is_traced(scale) else np.asarray(scale, np.float32)).reshape(shape)


def real(x: Tensor) -> Array:
    """Returns the real numbers that x stands for. Codes and float16 become float32."""
    if x.quantization is not None and is_coded(x):
        steps = x.array.astype(jnp.float32) - x.quantization.zero_point
        return steps * scales(x.quantization, len(x.shape))
    return jnp.asarray(x.array, jnp.float32 if x.dtype == np.float16 else None)


def store(values: Array, output: Operand, activation: Activation = "identity") -> Array:
    """Returns `values` as the output's codes, or unchanged if the output does not hold codes."""
    if output.quantization is None or not is_coded(output):
        return values
    scale = scales(output.quantization, values.ndim)
    steps = nearest_steps(jnp.asarray(values), scale, -_MOST_STEPS, _MOST_STEPS)
    if output.quantization.axis is not None:  # only an activation's bounds need a single scale
        output = output._replace(quantization=Quantization(1, output.quantization.zero_point))
    return finish(steps.astype(jnp.int32), output, activation)


def on_reals(f: Callable[..., Array]) -> Callable[..., Array]:
    """Makes an operator that dequantizes its inputs, applies `f`, and quantizes the result."""

    def operator(outputs: Outputs, *tensors: Tensor, **options: object) -> Array:
        return store(f(*map(real, tensors), **options), outputs[0])

    return operator


def rescaled(
    steps: Array, ratio: Ratio | float, output: Operand, activation: Activation = "identity"
) -> Array:
    """Returns the output's codes for `steps * ratio`, multiplied in fixed point."""
    return finish(Multiplier.of(ratio)(steps), output, activation)


def quantize(outputs: Outputs, x: Tensor) -> Array:
    """Turns floats into the output's codes, or requantizes codes to the output's scale."""
    if x.dtype.kind != "f":
        return rescaled(centred(x), Ratio(x.scale, per_tensor(outputs[0]).scale), outputs[0])
    message = (
        f"A gradient cannot pass the QUANTIZE that writes {outputs[0].name}: "
        "what follows it is integer arithmetic."
    )
    if not is_coded(outputs[0]):
        raise ValueError(f"{outputs[0].name} must be quantized, in 8 or 16 bits.")
    return store(without_tangent(real(x), message), outputs[0])


def dequantize(_: Outputs, x: Tensor) -> Array:
    return real(x)
