"""The Threefry-2x32 hash behind JAX's random numbers, as an element-wise primitive.

JAX's own primitive has two results, but a program's operation has only one. So this primitive has a
parameter `words`, and returns the exclusive or of those words of the hash: (0,), (1,) or (0, 1).
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.random import threefry2x32_p
from jax.interpreters import batching, mlir

# The constants of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)

# Shifts the two-word integer (high, low) left, and returns its high word. If the words are equal,
# that is a rotation.
_funnel_shift_p = Primitive("funnel_shift")
_funnel_shift_p.def_abstract_eval(lambda high, low, count: high)


def threefry(
    key: Sequence[Array], counter: Sequence[Array | np.uint32], words: tuple[int, ...]
) -> Array:
    """Hashes a counter with a key. Each is two uint32 words, and all four broadcast together."""
    shape = np.broadcast_shapes(*(a.shape for a in (*key, *counter)))
    operands = (jnp.broadcast_to(a, shape) if a.ndim else a for a in (*key, *counter))
    return _threefry_p.bind(*operands, words=words)


def rounds(key_0: Array, key_1: Array, a: Array, b: Array, *, words: tuple[int, ...]) -> Array:
    """The hash as a kernel computes it: 20 rounds, with the key added after every fourth."""
    keys = key_0, key_1, key_0 ^ key_1 ^ _PARITY
    a, b = a + key_0, b + key_1
    for i in range(1, 6):
        for count in _ROTATIONS[(i - 1) % 2]:
            a += b
            b = _funnel_shift_p.bind(b, b, np.uint32(count)) ^ a
        a, b = a + keys[i % 3], b + (keys[(i + 1) % 3] + np.uint32(i))
    return _picked((a, b), words)


def _by_xla(*operands: Array, words: tuple[int, ...]) -> Array:
    return _picked(threefry2x32_p.bind(*jnp.broadcast_arrays(*operands)), words)


def _picked(both: Sequence[Array], words: tuple[int, ...]) -> Array:
    return functools.reduce(lax.bitwise_xor, (both[word] for word in words))


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, words: tuple[int, ...]
) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_by_xla, words=words), tuple(axes))(*operands), 0


_threefry_p = Primitive("threefry")
_threefry_p.def_abstract_eval(lambda *avals, words: max(avals, key=lambda aval: aval.ndim))
batching.primitive_batchers[_threefry_p] = _batch
mlir.register_lowering(_threefry_p, mlir.lower_fun(_by_xla, multiple_results=False))
