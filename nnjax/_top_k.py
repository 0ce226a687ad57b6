"""The k largest values along an axis."""

import functools
import numbers
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._base.interception import interceptable
from nnjax._jaxpr.native import writing_c
from nnjax._numerics.policy import Policy, current_policy

# A long row is searched in blocks of this many values. XLA would split the reduction over a longer
# block, and then not fuse it.
_BLOCK = 32


def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, ties: Literal["first", "last"] = "first"
) -> tuple[Array, Array]:
    """Finds the k largest values along an axis, in descending order.

    0.0 and -0.0 count as equal. NaN, of either sign, ranks below every number, even -inf, as in
    LiteRT. Gradients flow to the chosen elements.

    Args:
        x: Floats or integers.
        k: How many to keep, from 1 to the length of the axis. Static.
        axis: The axis to search. Static.
        ties: Which of several equal values is preferred: `"first"` for the one with the
            lowest index, as in TFLite and JAX, or `"last"` for the highest, as in NNAPI.

    Returns:
        The values and their int32 indices, each with the shape of x but k along `axis`.
    """
    x = checks.array("x", x)
    if not (checks.is_float(x) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"x must hold floats or integers, got {x.dtype}.")
    if x.ndim == 0:
        raise ValueError("x has shape (), but must have an axis to search.")
    k = checks.count("k", k)
    if isinstance(axis, numbers.Integral) and not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"axis is {axis}, but must be from {-x.ndim} to {x.ndim - 1}: x has shape {x.shape}."
        )
    axis = checks.count("axis", axis, minimum=-x.ndim)
    if k > x.shape[axis]:
        raise ValueError(f"k is {k}, but must be at most {x.shape[axis]}: x has shape {x.shape}.")
    checks.choice("ties", ties, ("first", "last"))
    search = functools.partial(_top_k, k=k, last=ties == "last", policy=current_policy())
    if axis in (-1, x.ndim - 1):
        return search(x)
    values, indices = search(x.swapaxes(axis, -1))
    return values.swapaxes(axis, -1), indices.swapaxes(axis, -1)


@interceptable("top_k")
@functools.partial(jax.jit, static_argnames=("k", "last", "policy"))
def _top_k(x: Array, *, k: int, last: bool, policy: Policy) -> tuple[Array, Array]:
    x = policy.cast(x)
    row = lax.stop_gradient(jnp.flip(x, -1) if last else x)
    indices = lax.platform_dependent(
        row,
        cpu=lambda row: _search_blocks(row, k),
        # nnjax's kernel already searches by blocks, so it does not need `_search_blocks`.
        nnjax_kernel=lambda row: _search_on_cpu(_ranks(row), k),
        default=lambda row: lax.top_k(_ranks(row), k)[1],
    )
    if last:
        indices = x.shape[-1] - 1 - indices
    return jnp.take_along_axis(x, indices, axis=-1), indices


def _ranks(x: Array) -> Array:
    """Maps x to signed integers of at least 32 bits, ordered as `top_k` orders the values."""
    width = 8 * x.dtype.itemsize
    signed, wide = jnp.dtype(f"int{width}"), jnp.dtype(f"int{max(width, 32)}")
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        return x.astype(wide)
    bits = lax.bitcast_convert_type(x, signed)
    if not checks.is_float(x):
        return (bits ^ jnp.iinfo(signed).min).astype(wide)
    magnitude = (bits & jnp.iinfo(signed).max).astype(wide)
    ranks = jnp.where(bits < 0, -magnitude, magnitude)
    return jnp.where(jnp.isnan(x), jnp.iinfo(wide).min, ranks)


def _search_blocks(x: Array, k: int) -> Array:
    """Returns the indices of the k largest values, in two rounds if the row is long.

    The first round picks the k blocks with the largest maxima, and the second searches those and
    the row's leftover tail. No value is missed: each of the k picked blocks holds a value that
    ranks above everything in a block that was not picked.
    """
    *batch, size = x.shape
    if not isinstance(size, int) or size < 4 * k * _BLOCK:
        return _search_on_cpu(_ranks(x), k)
    count = size // _BLOCK
    blocks = x[..., : count * _BLOCK].reshape(*batch, count, _BLOCK)
    if checks.is_float(x):
        peaks = _ranks(blocks).max(-1)
    else:  # XLA vectorizes a bare reduction along the last axis only if it is short
        peaks = _ranks(blocks.reshape(*batch, count, 4, _BLOCK // 4).max(-2).max(-1))
    # In index order, so that the second round breaks ties as one round would.
    best = jnp.sort(_search_on_cpu(peaks, k), axis=-1)
    chosen = jnp.take_along_axis(blocks, best[..., None], axis=-2).reshape(*batch, k * _BLOCK)
    found = _search_on_cpu(_ranks(jnp.concatenate([chosen, x[..., count * _BLOCK :]], -1)), k)
    searched = jnp.concatenate([best, jnp.full_like(best[..., :1], count)], -1)
    return jnp.take_along_axis(searched, found // _BLOCK, axis=-1) * _BLOCK + found % _BLOCK


def _search_on_cpu(ranks: Array, k: int) -> Array:
    """Returns the indices of the k largest ranks, by the fast path of `lax.top_k` on a CPU.

    Only float32 has that path; any other dtype sorts the whole row. It compares floats in IEEE
    754's total order, in which all bit patterns are distinct. So each int32 rank is bitcast to the
    float that has the same place in that order.
    """
    if ranks.dtype == jnp.int32 and not writing_c.value:  # C compares integers directly
        bits = jnp.where(ranks < 0, ranks ^ jnp.iinfo(jnp.int32).max, ranks)
        ranks = lax.bitcast_convert_type(bits, jnp.float32)
    return lax.top_k(ranks, k)[1]
