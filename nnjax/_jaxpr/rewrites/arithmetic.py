"""Element-wise arithmetic, and products as sums."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._jaxpr.products import axis_groups


def widened(x: Array) -> Array:
    """In float32 if it is a narrower float, in which a long sum would stop growing."""
    return x.astype(np.float32) if is_narrow_float(x.dtype) else x


def is_narrow_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def multiply(a: Array, b: Array, *, out_dtype: DTypeLike) -> Array:
    """`lax.mul` with an `out_dtype`. The operands are cast first: 2.5 times 2.5 in int32 is 4."""
    dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    a, b = (lax.convert_element_type(x if dtype.kind == "c" else x.real, dtype) for x in (a, b))
    return lax.bitwise_and(a, b) if dtype.kind == "b" else lax.mul(a, b)


def dot_as_sum(dtype: np.dtype, a: Array, b: Array, *, dimension_numbers: Any) -> Array:
    """A `dot_general` with a result of this type, as a sum of element-wise products."""
    wide = np.dtype(np.float32) if is_narrow_float(dtype) else dtype

    def arranged(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
        *_, free = axis_groups(x.ndim, summed, batch)
        return x.transpose([*batch, *free, *summed]).astype(wide), len(free)

    (a, a_free), (b, b_free) = map(arranged, (a, b), *dimension_numbers)
    summed, batch = (len(axes[0]) for axes in dimension_numbers)
    a = jnp.expand_dims(a, range(batch + a_free, batch + a_free + b_free))
    b = jnp.expand_dims(b, range(batch, batch + a_free))
    return (a * b).sum(range(a.ndim - summed, a.ndim), wide).astype(dtype)


def integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return lax.div(jnp.ones_like(x), integer_pow(x, y=-y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = integer_pow(x * x, y=y // 2)
    return x * even if y % 2 else even


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to the nearest, and ties to even. What would be subnormal becomes zero."""
    info, unsigned = jnp.finfo(x.dtype), np.dtype(f"uint{8 * x.dtype.itemsize}")
    word, sign = unsigned.type, unsigned.type(1 << (info.bits - 1))
    bits = lax.bitcast_convert_type(x, unsigned)
    size = bits & ~sign
    if (dropped := info.nmant - mantissa_bits) > 0:
        is_odd = (size >> word(dropped)) & word(1)
        size = (size + word((1 << (dropped - 1)) - 1) + is_odd) & ~word((1 << dropped) - 1)
    if exponent_bits < info.nexp:
        bias, reach = (2 ** (count - 1) - 1 for count in (info.nexp, exponent_bits))
        exponent, infinity = size >> word(info.nmant), word((2 * bias + 1) << info.nmant)
        size = jnp.where(exponent > word(bias + reach), infinity, size)
        size = jnp.where(exponent <= word(bias - reach), word(0), size)
    return jnp.where(x != x, x, lax.bitcast_convert_type(size | (bits & sign), x.dtype))
