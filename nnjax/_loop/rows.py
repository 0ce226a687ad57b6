"""Applying a function of one row to arrays that start with the batch axes."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base.placement import sharded_as, varying_like
from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import Shaped


def over_rows(f: Callable[..., PyTree], mask: Array, *arguments: PyTree) -> PyTree:
    """Maps a function of one row over the leading axes, which are those of `mask`."""
    return over_steps(lambda _, row: f(*row), mask, None, (), arguments)


def over_steps(
    f: Callable[[PyTree, PyTree], PyTree],
    mask: Array,
    time_axis: int | None,
    row_consts: PyTree,
    xs: PyTree,
) -> PyTree:
    """Maps `f(row_consts, xs)` over all axes of `mask`. The row consts lack the time axis."""

    def mapped(_: Array, row_consts: PyTree, xs: PyTree) -> PyTree:
        return f(row_consts, xs)

    for axis in reversed(range(mask.ndim)):
        mapped = jax.vmap(mapped, (0, None if axis == time_axis else 0, 0))
    # vmap does not shard a result that is the same for all rows and has no mesh yet, so do it here.
    sharding = jax.typeof(mask).sharding
    return jax.tree.map(
        lambda a: sharded_as(a, sharding.spec, sharding.mesh), mapped(mask, row_consts, xs)
    )


def zeros_for_rows(types: Sequence[Shaped], mask: Array) -> list[Array]:
    """Returns zeros of each type, with the axes of `mask` in front and sharded as the mask is."""
    zeros = over_rows(lambda: [jnp.zeros(t.shape, t.dtype) for t in types], mask)
    return [varying_like(mask, a) for a in zeros]


def where_rows(mask: Array, chosen: PyTree, other: PyTree = None) -> PyTree:
    """Selects `chosen` where `mask` is True and `other` elsewhere. None stands for zeros.

    The mask has the leading axes of every leaf.
    """

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    other = jax.tree.map(jnp.zeros_like, chosen) if other is None else other
    return jax.tree.map(select, chosen, other)
