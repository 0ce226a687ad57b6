"""A float32 division that is correctly rounded.

XLA's division can be two units in the last place off on a GPU, and on a CPU it may multiply by the
divisor's reciprocal. Either can change a quantized code whose value lies near a half.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike

from nnjax._jaxpr.primitives import element_wise


def exact_quotient(a: ArrayLike, b: ArrayLike) -> Array:
    return _quotient_p.bind(*(x.astype(jnp.float32) for x in jnp.broadcast_arrays(a, b)))


def _in_float64(a: Array, b: Array) -> Array:
    """Divides in float64, and rounds the quotient to float32.

    Rounding twice is harmless, since no quotient of two float32s lies near enough to a half. The
    factors of 3 keep LLVM from seeing a plain quotient, which it would narrow to float32 again.
    """
    with jax.enable_x64(True):
        wide_a, wide_b = a.astype(jnp.float64), b.astype(jnp.float64)
        return ((3 * wide_a) / (3 * wide_b)).astype(a.dtype)


def _by_hidden_divisor(a: Array, b: Array) -> Array:
    """Divides with the divisor behind an optimization barrier.

    XLA would multiply by the reciprocal of a divisor that it knows to be constant or broadcast.
    """
    return lax.div(a, lax.optimization_barrier(b))


_quotient_p = element_wise("exact_quotient", lax.div)
ad.defjvp(_quotient_p, lambda t, _, b: t / b, lambda t, a, b: -t * (a / b) / b)
mlir.register_lowering(_quotient_p, mlir.lower_fun(_by_hidden_divisor, False), platform="cpu")
mlir.register_lowering(_quotient_p, mlir.lower_fun(_in_float64, False), platform="cuda")
