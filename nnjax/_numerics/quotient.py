"""A float32 division that is exactly rounded on a GPU too.

XLA's own may be two units off there, which can move an int8 code that lies near a half.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from nnjax._jaxpr.primitives import defined_by


def exact_quotient(a: Array | float, b: Array) -> Array:
    return _quotient_p.bind(a if isinstance(a, Array) else jnp.full_like(b, a), b)


def _in_float64(a: Array, b: Array) -> Array:
    """No quotient of two float32s lies so near a half that rounding it twice could matter.

    The factors keep LLVM from seeing a plain quotient, which it would narrow to float32 again.
    """
    with jax.enable_x64(True):
        wide_a, wide_b = a.astype(jnp.float64), b.astype(jnp.float64)
        return ((3 * wide_a) / (3 * wide_b)).astype(a.dtype)


def _batch(operands: Any, axes: Any) -> tuple[Array, int]:
    return _quotient_p.bind(*jax.vmap(lambda a, b: (a, b), tuple(axes))(*operands)), 0


_quotient_p = defined_by("exact_quotient", lax.div)
batching.primitive_batchers[_quotient_p] = _batch
ad.defjvp(_quotient_p, lambda t, _, b: t / b, lambda t, a, b: -t * (a / b) / b)
mlir.register_lowering(_quotient_p, mlir.lower_fun(_in_float64, False), platform="cuda")
