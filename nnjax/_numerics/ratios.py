"""Ratios of quantization scales, and their conversion to the integers that a device uses.

An integer operator rescales its sums by a ratio such as
`input_scale * weight_scale / output_scale`. A device turns that ratio into an integer multiplier
once, in float64, before it runs. NumPy does the same here while tracing. Scales that are being
trained have no values by then, so for them the same NumPy code runs in a callback.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

T = TypeVar("T")


class Ratio(NamedTuple):
    """The ratio `factor * scale / over`. Each part is a number, or an array of one per channel."""

    scale: ArrayLike
    over: ArrayLike
    factor: ArrayLike = 1.0

    def converted(self, f: Callable[[np.ndarray], T]) -> T:
        """Applies a NumPy function to the ratio's float64 value."""

        def of_parts(scale: ArrayLike, over: ArrayLike, factor: ArrayLike) -> T:
            scale, over, factor = (np.asarray(part, np.float64) for part in (scale, over, factor))
            return f(factor * scale / over)

        return on_host(of_parts, *self)


def is_traced(*scales: object) -> bool:
    """Returns whether any of the scales is a JAX array. Those read from a file never are."""
    return any(isinstance(scale, jax.Array) for scale in scales)


def on_host(f: Callable[..., T], *operands: Any) -> T:
    """Calls the NumPy function f at once, or in a callback if any operand is a JAX array.

    The shapes of its results must not depend on the operands' values. No gradient flows through it.
    """
    traced = {i: lax.stop_gradient(a) for i, a in enumerate(operands) if is_traced(a)}
    if not traced:
        return f(*operands)
    known = [None if i in traced else a for i, a in enumerate(operands)]

    def call(values: dict[int, ArrayLike]) -> T:
        return f(*(np.asarray(values[i]) if i in values else a for i, a in enumerate(known)))

    example = call({i: np.ones(a.shape, a.dtype) for i, a in traced.items()})
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), example)
    results: T = jax.pure_callback(call, types, traced, vmap_method="sequential")
    return results
