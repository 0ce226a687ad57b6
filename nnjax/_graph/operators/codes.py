"""Between quantized codes and the numbers that they stand for."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operand, Quantization
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import BOUNDS, Activation
from nnjax._numerics.fixed_point import Multiplier
from nnjax._numerics.quotient import exact_quotient
from nnjax._numerics.ratios import Ratio, is_traced
from nnjax._numerics.tangents import without_tangent


def is_coded(holder: Tensor | Operand) -> bool:
    """An int32 tensor may declare a scale, but arithmetic takes it as plain integers."""
    return holder.quantization is not None and holder.dtype.itemsize <= 2


def centred(x: Tensor) -> Array:
    return x.array.astype(jnp.int32) - x.zero_point


def finish(steps: Array, output: Operand, activation: Activation = "identity") -> Array:
    """Turns int32 multiples of the output's scale into its codes, and clamps them."""
    scale, zero_point, _ = per_tensor(output)
    info = np.iinfo(output.dtype)
    if activation not in BOUNDS:
        raise ValueError(f"the activation {activation} cannot be fused into a quantized operator.")

    def code(bound: float) -> int:
        needs_scale = 0 < abs(bound) < math.inf  # a scale that is being learned is not known
        ratio = np.float32(bound) / np.float32(scale) if needs_scale else bound
        ratio = np.clip(ratio, -(2**17), 2**17)
        steps = int(math.copysign(math.floor(abs(ratio) + 0.5), ratio))
        return min(max(zero_point + steps, info.min), info.max)

    if output.dtype.itemsize > 2:
        return steps + zero_point
    low, high = map(code, BOUNDS[activation])
    return jnp.clip(steps, low - zero_point, high - zero_point) + zero_point


def scales(quantization: Quantization, rank: int) -> Any:
    """In a shape that broadcasts against a tensor of this rank."""
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    scale = quantization.scale
    return (scale if is_traced(scale) else np.float32(scale)).reshape(shape)


def real(x: Tensor) -> Array:
    """The numbers in a tensor. Codes and float16 become float32."""
    if x.quantization is not None and is_coded(x):
        steps = x.array.astype(jnp.float32) - x.quantization.zero_point
        return steps * scales(x.quantization, len(x.shape))
    return jnp.asarray(x.array, jnp.float32 if x.dtype == np.float16 else None)


def store(values: Array, output: Operand, activation: Activation = "identity") -> Array:
    """The opposite of `real`."""
    if output.quantization is None or not is_coded(output):
        return values
    steps = exact_quotient(values, scales(output.quantization, values.ndim))
    steps = jnp.clip(lax.round(steps), -(2**17), 2**17)
    if output.quantization.axis is not None:  # only an activation's bounds need a single scale
        output = output._replace(quantization=Quantization(1, output.quantization.zero_point))
    return finish(steps.astype(jnp.int32), output, activation)


def on_reals(f: Callable[..., Array]) -> Callable[..., Array]:
    """An operator from a function of arrays, which sees quantized tensors as floats."""

    def operator(outputs: Outputs, *tensors: Tensor, **options: Any) -> Array:
        return store(f(*map(real, tensors), **options), outputs[0])

    return operator


def rescaled(
    steps: Array, ratio: Any, output: Operand, activation: Activation = "identity"
) -> Array:
    return finish(Multiplier.of(ratio)(steps), output, activation)


def quantize(outputs: Outputs, x: Tensor) -> Array:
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
