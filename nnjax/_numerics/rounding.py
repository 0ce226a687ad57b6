"""Rounding real numbers to the steps of a quantized tensor, as TFLite's QUANTIZE does."""

from typing import overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base.types import AnyArray
from nnjax._numerics.quotient import exact_quotient


@overload
def nearest_steps(values: Array, scale: ArrayLike, low: ArrayLike, high: ArrayLike) -> Array: ...
@overload
def nearest_steps(
    values: np.ndarray, scale: ArrayLike, low: ArrayLike, high: ArrayLike
) -> np.ndarray: ...
def nearest_steps(values: AnyArray, scale: ArrayLike, low: ArrayLike, high: ArrayLike) -> AnyArray:
    """Returns `values / scale`, rounded with halves away from zero, and clamped to [low, high].

    The result holds whole numbers in a float type, and adding the zero point gives the codes. A
    JAX array is divided in float32, as on a device. A NumPy array keeps its precision, since only
    float64 can tell all the codes of an int32 bias apart.
    """
    if isinstance(values, Array) or isinstance(scale, Array):
        return jnp.clip(lax.round(exact_quotient(values, scale)), low, high)
    fraction, whole = np.modf(np.clip(values / scale, low, high))
    return whole + np.trunc(2 * fraction)  # NumPy's own `round` takes halves to even
