"""The matrix product."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._numerics.policy import Policy
from nnjax._numerics.tangents import straight_through
from nnjax._pytree import pytree, static


@pytree
class Matrix:
    """Weights, together with the way that a policy multiplies by them."""

    values: Array  # [out, in], or [in, out] if transposed
    policy: Policy = static()
    dtype: jnp.dtype = static()  # of the result
    transposed: bool = static(default=False)

    def __call__(self, v: Array) -> Array:
        """Computes W·v along the last axis of v."""
        if self.policy.operands is None:
            return _product(self, v)
        return _relaxed_product(self, v)

    def for_loop(self) -> Self:
        """The same map, stored `[in, out]`, which is the layout that is fast in a loop.

        The barrier stops XLA from folding the transpose back into the product, which
        would repeat it at every step.
        """
        values = lax.optimization_barrier(self.values.T)
        return dataclasses.replace(self, values=values, transposed=True)


def join(matrices: Sequence[Any]) -> Matrix | None:
    """One matrix for the concatenation of these matrices' operands, if they are alike."""
    if not all(isinstance(matrix, Matrix) for matrix in matrices):
        return None
    if len({matrix.values.dtype for matrix in matrices}) > 1:
        return None
    values = jnp.concatenate([matrix.values for matrix in matrices], axis=1)
    return dataclasses.replace(matrices[0], values=values)


def contract(v: Array, w: Array, transposed: bool, dtype: DTypeLike, precision: Any) -> Array:
    axes = (v.ndim - 1,), (0 if transposed else 1,)
    return lax.dot_general(v, w, (axes, ((), ())), precision, preferred_element_type=dtype)


def _product(matrix: Matrix, v: Array, operands: DTypeLike | None = None) -> Array:
    w = matrix.values.astype(operands or matrix.values.dtype)
    return contract(v.astype(w.dtype), w, matrix.transposed, matrix.dtype, matrix.policy.precision)


# Differentiating the casts would round gradients to float16 too, and small ones would vanish.
_relaxed_product = straight_through(
    lambda matrix, v: _product(matrix, v, matrix.policy.operands), like=_product
)
