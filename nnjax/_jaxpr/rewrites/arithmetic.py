"""Element-wise primitives, matrix products and long sums, in terms of simpler arithmetic."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._jaxpr.equations import JaxEquation
from nnjax._jaxpr.products import axis_groups

_BLOCK = 512  # terms in each partial sum of a long sum


def widened(x: Array) -> Array:
    """Casts a float narrower than float32 to float32, since a long sum would stall in it."""
    return x.astype(np.float32) if is_narrow_float(x.dtype) else x


def is_narrow_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def multiply(a: Array, b: Array, *, out_dtype: DTypeLike) -> Array:
    """`lax.mul` with an `out_dtype`. The operands are cast first: 2.5 times 2.5 in int32 is 4."""
    dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    a, b = (lax.convert_element_type(x if dtype.kind == "c" else x.real, dtype) for x in (a, b))
    return lax.bitwise_and(a, b) if dtype.kind == "b" else lax.mul(a, b)


def dot_as_sum(
    dtype: np.dtype, a: Array, b: Array, *, dimension_numbers: lax.DotDimensionNumbers
) -> Array:
    """Computes a `dot_general` with a result of this `dtype` as a sum of element-wise products."""
    wide = np.dtype(np.float32) if is_narrow_float(dtype) else dtype

    def arranged(x: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, int]:
        *_, free = axis_groups(x.ndim, summed, batch)
        return x.transpose([*batch, *free, *summed]).astype(wide), len(free)

    (a, a_free), (b, b_free) = map(arranged, (a, b), *dimension_numbers)
    summed, batch = (len(axes[0]) for axes in dimension_numbers)
    a = jnp.expand_dims(a, range(batch + a_free, batch + a_free + b_free))
    b = jnp.expand_dims(b, range(batch, batch + a_free))
    return (a * b).sum(range(a.ndim - summed, a.ndim), wide).astype(dtype)


def is_long_sum(reduce_sum: JaxEquation) -> bool:
    """Whether a `reduce_sum` has so many float terms that one accumulator would round too much."""
    aval = reduce_sum.invars[0].aval
    count = math.prod(aval.shape[axis] for axis in reduce_sum.params["axes"])
    return count > 4 * _BLOCK and bool(jnp.issubdtype(aval.dtype, jnp.floating))


def sum_in_blocks(x: Array, *, axes: Sequence[int]) -> Array:
    """Sums each block of terms and then the blocks' totals, to keep the rounding error small."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    terms = jnp.moveaxis(widened(x), axes, range(-len(axes), 0)).reshape(*kept, -1)
    blocks, rest = jnp.split(terms, [terms.shape[-1] // _BLOCK * _BLOCK], -1)
    return blocks.reshape(*kept, -1, _BLOCK).sum(-1).sum(-1) + rest.sum(-1)


def integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return lax.div(jnp.ones_like(x), integer_pow(x, y=-y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = integer_pow(x * x, y=y // 2)
    return x * even if y % 2 else even


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Computes `lax.reduce_precision` on the bits: ties round to even, and subnormals to zero."""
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
