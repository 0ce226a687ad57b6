"""Native 64-bit arithmetic for functions that are traced to be written as C.

JAX has no 64-bit integers by default, but has memory to spare for large tables. A microcontroller
has native 64-bit products and little memory. So integer code checks `writing_c` and chooses the
form that suits its target. Both forms give the same integers.
"""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._jaxpr.primitives import element_wise

# True while a function is traced for C. It is part of jit's cache key, so setting it retraces a
# function that was called before.
writing_c = jax.make_user_context(default_value=False)


def natively(f: Callable[..., Array], *operands: ArrayLike, **options: Hashable) -> Array:
    """Applies an element-wise function that may use int64 inside, as a single equation.

    Its operands and its result are int32. The `options` are static keyword arguments.
    """
    arrays = [jnp.asarray(a, jnp.int32) for a in operands]
    rank = max(a.ndim for a in arrays)
    arrays = [lax.broadcast_to_rank(a, rank) for a in arrays]
    return _native_p.bind(*arrays, f=f, options=tuple(options.items()))


def with_int64(
    *operands: Array, f: Callable[..., Array], options: Iterable[tuple[str, Hashable]]
) -> Array:
    with jax.enable_x64(True):
        return f(*operands, **dict(options)).astype(jnp.int32)


_native_p = element_wise("native", with_int64)
