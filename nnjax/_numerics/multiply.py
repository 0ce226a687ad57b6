"""`lax.mul` with an `out_dtype`, from casts and a product in one type."""

import jax
from jax import Array, lax
from jax.typing import DTypeLike


def multiply(a: Array, b: Array, *, out_dtype: DTypeLike) -> Array:
    """As in JAX, the operands are cast first: 2.5 times 2.5 in int32 is 4."""
    dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    a, b = (lax.convert_element_type(x if dtype.kind == "c" else x.real, dtype) for x in (a, b))
    return lax.bitwise_and(a, b) if dtype.kind == "b" else lax.mul(a, b)
