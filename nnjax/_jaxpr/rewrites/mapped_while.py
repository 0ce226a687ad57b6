"""Rewriting the `while` that `vmap` makes, which has a condition for each batch element."""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nnjax._jaxpr.equations import JaxEquation


def is_mapped(original: JaxEquation) -> bool:
    """Whether the condition of one of JAX's `while` equations is an array, and not a scalar."""
    return bool(original.params["cond_jaxpr"].out_avals[0].ndim)


def with_one_condition(
    *operands: Array,
    body_jaxpr: ClosedJaxpr,
    body_nconsts: int,
    cond_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
) -> list[Array]:
    """Runs the loop while any element's condition holds. Finished elements keep their carry."""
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
