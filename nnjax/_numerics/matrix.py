"""The matrix product."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base.pytree import pytree, static
from nnjax._numerics.policy import Policy
from nnjax._numerics.tangents import straight_through

# How a loop holds its weights. "rows" is [out, in] and "columns" is [in, out], both as the
# product's right operand. "left" is [out, in] as its left one.
Layout = Literal["rows", "columns", "left"]


@pytree
class Matrix:
    """Weights, together with the way that a policy multiplies by them."""

    values: Array
    policy: Policy = static()
    dtype: jnp.dtype = static()  # of the result
    layout: Layout = static(default="rows")

    def __call__(self, v: Array) -> Array:
        """Computes W·v along the last axis of v."""
        if self.policy.operands is None:
            return _product(self, v)
        return _relaxed_product(self, v)

    @property
    def nbytes(self) -> int:
        return self.values.size * self.values.itemsize

    def laid_out(self, layout: Layout) -> Self:
        return dataclasses.replace(self, values=stored_as(layout, self.values), layout=layout)


def stored_as(layout: Layout, weights: Array) -> Array:
    """The barrier stops XLA from folding the transpose into the product, at every step."""
    return lax.optimization_barrier(weights.T) if layout == "columns" else weights


def join(matrices: Sequence[Any]) -> Matrix | None:
    """One matrix for the concatenation of these matrices' operands, if they are alike."""
    if not all(isinstance(matrix, Matrix) for matrix in matrices):
        return None
    if len({matrix.values.dtype for matrix in matrices}) > 1:
        return None
    values = jnp.concatenate([matrix.values for matrix in matrices], axis=1)
    return dataclasses.replace(matrices[0], values=values)


def contract(v: Array, w: Array, layout: Layout, dtype: DTypeLike, precision: Any) -> Array:
    def dot(a: Array, b: Array, b_axis: int) -> Array:
        axes = (a.ndim - 1,), (b_axis,)
        return lax.dot_general(a, b, (axes, ((), ())), precision, preferred_element_type=dtype)

    if layout != "left":
        return dot(v, w, 0 if layout == "columns" else 1)
    columns = lax.optimization_barrier(jnp.moveaxis(v, -1, 0))
    return jnp.moveaxis(lax.optimization_barrier(dot(w, columns, 0)), 0, -1)


def _product(matrix: Matrix, v: Array, operands: DTypeLike | None = None) -> Array:
    w = matrix.values.astype(operands or matrix.values.dtype)
    return contract(v.astype(w.dtype), w, matrix.layout, matrix.dtype, matrix.policy.precision)


# Differentiating the casts would round gradients to float16 too, and small ones would vanish.
_relaxed_product = straight_through(
    lambda matrix, v: _product(matrix, v, matrix.policy.operands), like=_product
)
