"""What an excluded step reads in place of its own inputs, when JAX differentiates the scan.

The scan computes excluded steps too, and then drops their results. If such a step's derivative is
not finite, 0 * NaN spoils the weights' gradients. Padding may hold anything, and no fixed value
is safe for every step. So an excluded step repeats one that is really taken: its row's first, or
another row's if it has none. A row's first step is known ahead, since it reads the first carry.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from nnjax._base.placement import varying_axes
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.rows import over_rows, where_rows

StandIn = list[Array]  # a carry and xs for each row


def with_stand_ins(loop: Loop, operands: Operands) -> tuple[Operands, StandIn]:
    """For a time-major loop of at least one step."""
    mask, consts, row_consts, carry, xs = operands
    runs, times = mask.any(0), lax.broadcasted_iota(jnp.int32, mask.shape, 0)
    if loop.reverse:
        first = jnp.where(mask, times, 0).max(0)
    else:
        first = jnp.where(mask, times, mask.shape[0] - 1).min(0)
    own = lax.stop_gradient(carry) + [_at_step(x, first) for x in lax.stop_gradient(xs)]
    any_runs, example = _example(runs, [*lax.stop_gradient(row_consts), *own])
    filled = where_rows(runs, row_consts + own, over_rows(lambda: example, runs))

    def guarded(weight: Any) -> Any:
        """If no step at all is taken, there is none to repeat, but no gradient either."""
        aval = jax.typeof(weight)
        if not isinstance(aval, jax.core.ShapedArray) or not jnp.issubdtype(
            aval.dtype, jnp.inexact
        ):
            return weight
        keeps_its_type = varying_axes(any_runs) <= varying_axes(weight)
        return jnp.where(any_runs, weight, lax.stop_gradient(weight)) if keeps_its_type else weight

    count = len(row_consts)
    return Operands(mask, [*map(guarded, consts)], filled[:count], carry, xs), filled[count:]


def _at_step(x: Array, steps: Array) -> Array:
    """Each row's x at its own step."""
    pick: Any = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
    for _ in range(steps.ndim):
        pick = jax.vmap(pick, (1, 0))
    return pick(x, steps)


@custom_vmap
def _example(runs: Array, rows: list[Array]) -> tuple[Array, list[Array]]:
    """Whether any row runs, and the values of the first that does and holds no NaN, or else ones.

    Under `vmap` the row may be another example's, whose NaN must stay its own.
    """
    usable, is_float = runs, [jnp.issubdtype(a.dtype, jnp.inexact) for a in rows]
    for a in itertools.compress(rows, is_float):
        usable &= ~jnp.isnan(a).any(tuple(range(runs.ndim, a.ndim)))
    first = _first(usable)
    found = zip((_picked(first, a) for a in rows), is_float, strict=True)
    return runs.any(), [jnp.where(usable.any(), a, 1) if floats else a for a, floats in found]


@_example.def_vmap
def _(size: int, batched: Any, *arguments: Any) -> Any:
    """The mapped axis holds more rows. With a result for each, the weights would be copied."""
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    results = _example(*jax.vmap(lambda *a: a, axes)(*arguments))
    return results, jax.tree.map(lambda _: False, results)


def _first(flags: Array) -> Array:
    """Keeps only the first True."""
    order, highest = jnp.zeros_like(flags, jnp.int32), jnp.iinfo(jnp.int32).max
    for axis, size in enumerate(flags.shape):
        order = order * size + lax.broadcasted_iota(jnp.int32, flags.shape, axis)
    return order == jnp.where(flags, order, highest).min(initial=highest)


def _picked(chosen: Array, a: Array) -> Array:
    """The one row that is chosen, or zeros. It sums, since JAX cannot index a sharded axis."""
    if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        data = _picked(chosen, jax.random.key_data(a))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(a))
    a, axes = where_rows(chosen, a), tuple(range(chosen.ndim))
    return a.any(axes) if a.dtype == bool else a.sum(axes, a.dtype)
