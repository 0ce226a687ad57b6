"""The ratio of a product's scale to its result's, and the integers that a device makes of it.

A device works them out in float64, once, before it runs. NumPy does the same here while tracing.
Scales that are being trained are not known by then, so they go through the same code in a callback.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

T = TypeVar("T")


class Ratio(NamedTuple):
    """`factor * scale / over`. Each is a number, or an array with one for each channel."""

    scale: Any
    over: Any
    factor: Any = 1.0

    def converted(self, f: Callable[[np.ndarray], T]) -> T:
        """Applies a NumPy function to the ratio's float64 value."""

        def of_parts(scale: Any, over: Any, factor: Any) -> T:
            scale, over, factor = (np.asarray(part, np.float64) for part in (scale, over, factor))
            return f(factor * scale / over)

        return on_host(of_parts, *self)


def is_traced(*scales: Any) -> bool:
    """Whether any of them is a JAX array, which the scales in a file are not."""
    return any(isinstance(scale, jax.Array) for scale in scales)


def on_host(f: Callable[..., T], *operands: Any) -> T:
    """Calls a NumPy function whose results have shapes that do not depend on the values."""
    traced = {i: lax.stop_gradient(a) for i, a in enumerate(operands) if is_traced(a)}
    if not traced:
        return f(*operands)
    known = [None if i in traced else a for i, a in enumerate(operands)]

    def call(values: dict[int, Any]) -> T:
        return f(*(np.asarray(values[i]) if i in values else a for i, a in enumerate(known)))

    example = call({i: np.ones(a.shape, a.dtype) for i, a in traced.items()})
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), example)
    results: T = jax.pure_callback(call, types, traced, vmap_method="sequential")
    return results
