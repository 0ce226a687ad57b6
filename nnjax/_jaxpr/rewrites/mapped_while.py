"""The `while` that `vmap` makes, which has a condition for each element."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun


def is_mapped(original: Any) -> bool:
    """Whether one of JAX's `while` equations is of this kind."""
    return bool(original.params["cond_jaxpr"].out_avals[0].ndim)


def with_one_condition(
    *operands: Array, body_jaxpr: Any, body_nconsts: int, cond_jaxpr: Any, cond_nconsts: int
) -> list[Array]:
    """Runs while any element goes on. Those that have ended keep their values."""
    start = cond_nconsts + body_nconsts

    def with_flags(carry: list[Array]) -> tuple[Array, list[Array]]:
        return jaxpr_as_fun(cond_jaxpr)(*operands[:cond_nconsts], *carry)[0], carry

    def turn(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        flags, carry = state

        def kept(new: Array, old: Array) -> Array:
            return jnp.where(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)

        after = jaxpr_as_fun(body_jaxpr)(*operands[cond_nconsts:start], *carry)
        return with_flags([*map(kept, after, carry)])

    return lax.while_loop(lambda state: state[0].any(), turn, with_flags([*operands[start:]]))[1]
