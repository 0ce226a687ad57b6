"""The primitives of Threefry keys, on pairs of words. They give the same bits as JAX's own.

A function's keyword-only arguments are the primitive's parameters that it honours.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl

from nnjax._kernel.program.functions.threefry import threefry
from nnjax._kernel.program.pairs.parts import Pair, from_words, to_words

_ZERO = np.uint32(0)


def _hashed(key: Sequence[Array], counter: Sequence[Array | np.uint32]) -> Pair:
    return Pair(*(threefry(key, counter, (word,)) for word in (0, 1)))


def _with_counters(
    key: Pair, shape: tuple[int, ...]
) -> tuple[list[Array], tuple[np.uint32, Array]]:
    """Returns the key and the counter to hash for an array of this `shape` from each key.

    The key's words gain trailing axes of size one, and the counter numbers the elements of `shape`.
    """
    rank = key.first.ndim
    spread = [lax.expand_dims(word, range(rank, rank + len(shape))) for word in key]
    return spread, (_ZERO, lax.iota(np.uint32, math.prod(shape)).reshape(shape))


def _split(key: Pair, *, shape: tuple[int, ...]) -> Pair:
    return _hashed(*_with_counters(key, shape))


def _bits(key: Pair, *, bit_width: int, shape: tuple[int, ...]) -> Array:
    operands = _with_counters(key, shape)
    if bit_width < 64:
        return threefry(*operands, (0, 1)).astype(f"uint{bit_width}")
    high, low = (word.astype(np.uint64) for word in _hashed(*operands))
    return high << 32 | low


def _seed(seed: Array, *, impl: object) -> Pair:
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return Pair(high.astype(np.uint32), seed.astype(np.uint32))


RULES: dict[str, Callable[..., Array | Pair | list[Array]]] = {
    "random_bits": _bits,
    "random_clone": lambda key: key,
    "random_fold_in": lambda key, data: _hashed(key, (_ZERO, data)),
    "random_seed": _seed,
    "random_split": _split,
    "random_unwrap": to_words,
    "random_wrap": lambda data, *, impl: from_words(data),
    "threefry2x32": lambda *words: [*_hashed(words[:2], words[2:])],
}


def _for_each_key(f: Callable[[Array], Array], keys: Array) -> Array:
    for _ in range(keys.ndim):
        f = jax.vmap(f)
    return f(jax.random.key_data(keys))


def _split_unpartitioned(keys: Array, *, shape: tuple[int, ...]) -> Array:
    data = _for_each_key(lambda key: threefry_prng_impl.split(key, shape), keys)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))


def _bits_unpartitioned(keys: Array, *, bit_width: int, shape: tuple[int, ...]) -> Array:
    return _for_each_key(lambda key: threefry_prng_impl.random_bits(key, bit_width, shape), keys)


# With `jax_threefry_partitionable` off, the counters are laid out differently, so these rules trace
# JAX's own implementation.
UNPARTITIONED: dict[str, Callable[..., Array]] = {
    "random_bits": _bits_unpartitioned,
    "random_split": _split_unpartitioned,
}
