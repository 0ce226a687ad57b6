"""Between quantized codes and the numbers that they stand for."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph.graph import Operand
from nnjax._graph.tensor import Tensor, per_tensor
from nnjax._numerics.activations import BOUNDS, Activation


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
        ratio = np.clip(np.float32(bound) / np.float32(scale), -(2**17), 2**17)
        steps = int(math.copysign(math.floor(abs(ratio) + 0.5), ratio))
        return min(max(zero_point + steps, info.min), info.max)

    low, high = map(code, BOUNDS[activation])
    return jnp.clip(steps, low - zero_point, high - zero_point) + zero_point
