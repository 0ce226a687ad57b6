"""The operators in which TFLite Micro rounds differently from LiteRT."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph.operators.arithmetic import inverse_root_of_codes
from nnjax._graph.operators.reductions import REDUCTIONS
from nnjax._graph.tensor import Outputs, Tensor
from nnjax._numerics import fixed_activations
from nnjax._numerics.fixed_point import Multiplier, multiply, saturate, shift_right


def _squashed(f: Callable[..., np.ndarray], low: int, _: Outputs, x: Tensor) -> Array:
    """Computes Micro's int8 sigmoid or tanh, as a table of its results for all 256 codes.

    `f` is the fixed-point function, which gets 32-bit numbers with 4 integer bits (Q4). Its range,
    from `low` to 1, is spread over all the output's codes.
    """
    steps = np.arange(-128, 128, dtype=np.int64) - x.zero_point
    mantissa, exponent = map(int, Multiplier.of(x.scale * 2**27))
    near = abs(steps) < math.floor(15 * 2.0 ** (27 - exponent))
    scaled = multiply(np.where(near, steps, 0) << max(exponent, 0), mantissa, 32)
    y = shift_right(f(shift_right(scaled, max(-exponent, 0)), 4, 32), 23 - low) - 128 * (low + 1)
    table = np.where(near, saturate(y, 8), np.where(steps > 0, 127, -128))
    return fixed_activations.look_up(table.astype(np.int8), x.array.astype(jnp.int32))


# By the kind of operator, and the type of its first input.
OPERATORS: dict[tuple[str, str], Callable[..., Array]] = {
    ("LOGISTIC", "int8"): functools.partial(_squashed, fixed_activations.sigmoid, 0),
    ("TANH", "int8"): functools.partial(_squashed, fixed_activations.tanh, -1),
    ("SOFTMAX", "int16"): functools.partial(REDUCTIONS["SOFTMAX"], tables=np.float32),
    ("RSQRT", "int16"): inverse_root_of_codes,
}
