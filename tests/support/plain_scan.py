"""The reference for `nnjax.scan`: `jax.vmap` of a plain `lax.scan`, following docs/padding.md.

It computes an excluded step and discards the result, so its padding must be harmless.
"""

import jax
import jax.numpy as jnp
from jax import lax


def plain_scan(
    cell,
    x,
    state,
    *,
    batch_ndim,
    lengths=None,
    mask=None,
    reset=None,
    reset_state=None,
    until=None,
    reverse=False,
    time_major=False,
):
    def one_row(x, state, length, mask, reset):
        if length is not None:
            within = jnp.arange(len(jax.tree.leaves(x)[0])) < length
            mask = within if mask is None else within & mask
        if reset is not None and reverse:
            # reset[t] cuts between t - 1 and t, which in reverse is just before step t - 1.
            reset = jnp.append(reset[1:], False)
        start = until and until(state), state
        (_, state), y = lax.scan(step, start, (x, mask, reset), reverse=reverse)
        return y, state

    def step(carry, inputs):
        (ended, state), (x, included, reset) = carry, inputs
        if until:
            included = ~ended if included is None else included & ~ended
        if reset is not None:
            state = _where(reset, _fresh(state) if reset_state is None else reset_state, state)
        y, after = cell(x, state)
        if included is not None:
            y, after = _where(included, y, _zeros(y)), _where(included, after, state)
        return (until and ended | (included & until(after)), after), y

    rows, axis = one_row, int(time_major)
    for _ in range(batch_ndim):
        rows = jax.vmap(rows, (axis, 0, 0, axis, axis), (axis, 0))
    return rows(x, state, lengths, mask, reset)


def _where(flag, chosen, other):
    """Selects between two trees.

    A leaf that the cell hands on unchanged is left alone, so that `lax.scan` stores it only once.
    """
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), chosen, other)


def _zeros(tree):
    return jax.tree.map(jnp.zeros_like, tree)


def _fresh(state):
    """Zeros, except for raw PRNG keys. The tests' cells keep nothing else as a pair of uint32."""

    def is_key(a):
        return a.dtype == jnp.uint32 and a.shape[-1:] == (2,)

    return jax.tree.map(lambda a: a if is_key(a) else jnp.zeros_like(a), state)
