"""Splits a complex array into real and imaginary parts, and an array of keys into two words."""

from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from nnjax._base.types import AnyArray

_KEYS = "threefry2x32"  # the only PRNG implementation that has rules

# A NumPy dtype, or one of JAX's extended dtypes, such as a key's, which have no public class.
AnyDType: TypeAlias = Any
# An array or a `Pair`. Which one it is follows from its dtype in the jaxpr, and the checker cannot
# see that.
ArrayOrPair: TypeAlias = Any


class Pair(NamedTuple):
    """The real and imaginary parts of a complex array, or the two words of an array of keys.

    Each part has the shape of the whole array, or is a NumPy scalar zero that stands for all zeros.
    """

    first: Array
    second: Array


def is_paired(dtype: AnyDType) -> bool:
    """Whether arrays of this dtype become pairs, as complex numbers and Threefry keys do."""
    if isinstance(dtype, np.dtype):
        return dtype.kind == "c"
    return dtype == jax.random.key_dtype(_KEYS)


def part_type(dtype: AnyDType) -> np.dtype:
    return np.finfo(dtype).dtype if isinstance(dtype, np.dtype) else np.dtype(np.uint32)


def is_zero(a: object) -> bool:
    """Whether `a` is known at trace time to be all zeros."""
    return isinstance(a, np.ndarray | np.generic) and not a.any()


def constant_part(value: ArrayLike, dtype: np.dtype | None = None) -> Array:
    """Returns a NumPy array to use as a part. Unlike a tracer, `is_zero` can inspect it."""
    return cast(Array, np.array(value, dtype))


def zero_like(a: AnyArray) -> Array:
    """Returns a scalar zero of the same dtype."""
    return constant_part(0, a.dtype)


def split(a: ArrayOrPair) -> ArrayOrPair:
    """Returns a complex array or an array of keys as a `Pair`, and any other array as it is."""
    if not is_paired(a.dtype):
        return a
    if isinstance(a, np.ndarray):
        return Pair(constant_part(a.real), constant_part(a.imag))
    if isinstance(a.dtype, np.dtype):
        return Pair(lax.real(a), lax.imag(a))
    return from_words(jax.random.key_data(a))


def join(value: Array | Pair) -> Array:
    """The inverse of `split`."""
    if not isinstance(value, Pair):
        return value
    if value.first.dtype == np.uint32:
        return jax.random.wrap_key_data(to_words(value), impl=_KEYS)
    return lax.complex(*value)


def from_words(data: Array) -> Pair:
    """Splits the last axis, which has size 2, into a pair."""
    return Pair(*(lax.index_in_dim(data, i, data.ndim - 1, keepdims=False) for i in (0, 1)))


def to_words(keys: Pair) -> Array:
    return jnp.stack(keys, -1)


def filled(value: ArrayOrPair, aval: ShapedArray) -> ArrayOrPair:
    """Broadcasts an array, or both parts of a pair, to the shape of `aval`.

    Under `shard_map`, the result also varies over the same mesh axes as `aval`.
    """

    def fill(a: Array) -> Array:
        if a.shape != aval.shape:
            a = jnp.broadcast_to(a, aval.shape)
        missing = aval.manual_axis_type.varying - jax.typeof(a).manual_axis_type.varying
        return lax.pcast(a, tuple(sorted(missing, key=str)), to="varying") if missing else a

    return jax.tree.map(fill, value)
