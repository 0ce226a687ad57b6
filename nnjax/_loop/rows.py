"""Applying a function of one row to arrays that start with the batch axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base.placement import sharded_as, varying_like


def over_rows(f: Callable[..., Any], mask: Array, *arguments: Any) -> Any:
    """Maps a function of one row over the leading axes, which are those of `mask`."""
    return over_steps(lambda _, row: f(*row), mask, None, (), arguments)


def over_steps(
    f: Callable[[Any, Any], Any], mask: Array, time_axis: int | None, row_consts: Any, xs: Any
) -> Any:
    """Maps `f(row_consts, xs)` over the axes of `mask`. The row's consts lack the time axis."""

    def mapped(_: Array, row_consts: Any, xs: Any) -> Any:
        return f(row_consts, xs)

    for axis in reversed(range(mask.ndim)):
        mapped = jax.vmap(mapped, (0, None if axis == time_axis else 0, 0))
    # vmap leaves unsplit a result that is the same for all rows, if it has no mesh yet.
    sharding = jax.typeof(mask).sharding
    return jax.tree.map(
        lambda a: sharded_as(a, sharding.spec, sharding.mesh), mapped(mask, row_consts, xs)
    )


def zeros_for_rows(types: Sequence[Any], mask: Array) -> list[Array]:
    """Arrays that start with the axes of `mask`, placed as those are."""
    zeros = over_rows(lambda: [jnp.zeros(t.shape, t.dtype) for t in types], mask)
    return [varying_like(mask, a) for a in zeros]


def where_rows(mask: Array, chosen: Any, other: Any = None) -> Any:
    """Selects between pytrees along their leading axes. None stands for zeros."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, a.ndim)), a, b)

    other = jax.tree.map(jnp.zeros_like, chosen) if other is None else other
    return jax.tree.map(select, chosen, other)
