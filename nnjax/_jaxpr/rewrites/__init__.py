"""Primitives as JAX functions of simpler ones, for the kernel and for export.

A function takes the primitive's operands. Its keyword-only arguments are the parameters that it
honours, as `nnjax._jaxpr.parameters` explains.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from nnjax._jaxpr.rewrites import arithmetic, axes
from nnjax._jaxpr.rewrites.arithmetic import dot_as_sum as dot_as_sum
from nnjax._jaxpr.rewrites.arithmetic import is_narrow_float as is_narrow_float
from nnjax._jaxpr.rewrites.arithmetic import multiply as multiply
from nnjax._jaxpr.rewrites.arithmetic import widened as widened
from nnjax._jaxpr.rewrites.axes import cumulative as cumulative

# Element-wise rewrites, which are valid for floats and for integers.
ELEMENT_WISE: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "integer_pow": arithmetic.integer_pow,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
}
# These rearrange arrays, or work along an axis.
ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(axes.position, jnp.max),
    "argmin": functools.partial(axes.position, jnp.min),
    "cummax": functools.partial(cumulative, lax.max),
    "cummin": functools.partial(cumulative, lax.min),
    "cumprod": functools.partial(cumulative, lax.mul),
    "cumsum": functools.partial(cumulative, lax.add),
    "optimization_barrier": lambda *operands: operands,
    "stack": axes.stack,
    "tile": axes.tile,
    "unstack": axes.unstack,
}
