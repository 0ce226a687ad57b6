"""The float matrix product under a dtype policy."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base.pytree import pytree, static
from nnjax._numerics.policy import Policy, rounded_to
from nnjax._numerics.tangents import straight_through


@pytree
class Matrix:
    """Float weights for which `matrix @ v` follows a dtype policy."""

    values: Array
    policy: Policy = static()
    dtype: jnp.dtype = static()  # of the result

    def __matmul__(self, v: Array) -> Array:
        """Computes W·v along the last axis of v."""
        if self.policy.operands is None:
            return _product(self, v)
        return _relaxed_product(self, v)


def contract(v: Array, w: Array, dtype: DTypeLike, precision: str | None) -> Array:
    """Computes W·v along the last axis of v: `[..., in]` and `[out, in]` give `[..., out]`."""
    axes = (v.ndim - 1,), (1,)
    return lax.dot_general(v, w, (axes, ((), ())), precision, preferred_element_type=dtype)


def _product(matrix: Matrix, v: Array, operands: DTypeLike | None = None) -> Array:
    w = matrix.values if operands is None else rounded_to(matrix.values, operands)
    return contract(rounded_to(v, w.dtype), w, matrix.dtype, matrix.policy.precision)


# Differentiating the casts would round gradients to float16 too, and small ones would vanish.
_relaxed_product = straight_through(
    lambda matrix, v: _product(matrix, v, matrix.policy.operands), like=_product
)
