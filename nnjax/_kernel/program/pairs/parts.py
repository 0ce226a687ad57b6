"""A complex array as its real and imaginary parts, and an array of keys as its two words."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_KEYS = "threefry2x32"  # the only implementation that has rules


class Pair(NamedTuple):
    """Each part has the shape of the whole, or is a scalar zero that stands for zeros."""

    first: Any
    second: Any


def is_paired(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind == "c"
    return dtype == jax.random.key_dtype(_KEYS)


def part_type(dtype: Any) -> np.dtype:
    return np.finfo(dtype).dtype if isinstance(dtype, np.dtype) else np.dtype(np.uint32)


def is_zero(a: Any) -> bool:
    """Whether it is known to be all zeros before anything runs."""
    return isinstance(a, np.ndarray | np.generic) and not a.any()


def zero_like(a: Any) -> np.ndarray:
    return np.zeros((), a.dtype)


def split(a: Any) -> Any:
    """An array of any other type stays as it is."""
    if not is_paired(a.dtype):
        return a
    if isinstance(a, np.ndarray):
        return Pair(np.array(a.real), np.array(a.imag))
    if isinstance(a.dtype, np.dtype):
        return Pair(lax.real(a), lax.imag(a))
    return from_words(jax.random.key_data(a))


def join(value: Any) -> Array:
    if not isinstance(value, Pair):
        return value
    if value.first.dtype == np.uint32:
        return jax.random.wrap_key_data(to_words(value), impl=_KEYS)
    return lax.complex(*value)


def from_words(data: Array) -> Pair:
    return Pair(*(lax.index_in_dim(data, i, data.ndim - 1, keepdims=False) for i in (0, 1)))


def to_words(keys: Pair) -> Array:
    return jnp.stack(keys, -1)


def filled(value: Any, aval: Any) -> Any:
    """With the shape of this type, and varying over the same axes of a mesh."""

    def fill(a: Any) -> Any:
        if a.shape != aval.shape:
            a = jnp.broadcast_to(a, aval.shape)
        missing = aval.manual_axis_type.varying - jax.typeof(a).manual_axis_type.varying
        return lax.pcast(a, tuple(sorted(missing, key=str)), to="varying") if missing else a

    return jax.tree.map(fill, value)
