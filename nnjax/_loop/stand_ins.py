"""Safe inputs for excluded steps, when JAX differentiates the plain `lax.scan`.

The scan computes the steps that the mask excludes, and then drops their results. Their cotangents
are zero, but if such a step's derivative is not finite, 0 * NaN spoils the weights' gradients.
Padding may hold anything, and no fixed value is safe for every cell. So an excluded step reads a
stand-in: the inputs of a step that is really taken. That is its row's first step, or another row's
if it has none. A first step's inputs are known before the loop, since it reads the initial carry.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from nnjax._base.placement import varying_axes
from nnjax._base.types import PyTree
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.rows import over_rows, where_rows

StandIn = list[Array]  # a carry and xs for each row


def with_stand_ins(loop: Loop, operands: Operands) -> tuple[Operands, StandIn]:
    """Returns operands that are safe to differentiate, and each row's stand-in.

    In the new operands, a row that takes no step has another row's row consts. The loop must be
    time-major, and have at least one step.
    """
    mask, consts, row_consts, carry, xs = operands
    runs = mask.any(0)
    times = lax.broadcasted_iota(jnp.int32, mask.shape, 0)
    if loop.reverse:
        first = jnp.where(mask, times, 0).max(0)
    else:
        first = jnp.where(mask, times, mask.shape[0] - 1).min(0)
    own = lax.stop_gradient(carry) + [_at_step(x, first) for x in lax.stop_gradient(xs)]
    any_runs, example = _example(runs, [*lax.stop_gradient(row_consts), *own])
    filled = where_rows(runs, row_consts + own, over_rows(lambda: example, runs))

    def guarded(weight: Array) -> Array:
        """Stops a weight's gradient if no row takes any step, since there is then no stand-in."""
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
    """Returns `x[steps[row], row]` for each row."""
    pick: Callable[..., Array] = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
    for _ in range(steps.ndim):
        pick = jax.vmap(pick, (1, 0))
    return pick(x, steps)


@custom_vmap
def _example(runs: Array, rows: list[Array]) -> tuple[Array, list[Array]]:
    """Returns whether any row runs, and the values of the first row that runs and has no NaN.

    If there is no such row, floats are one and other values are zero. Rows with NaN are passed over
    because under `vmap` the row may belong to another example, whose NaN must not spread.
    """
    usable, is_float = runs, [jnp.issubdtype(a.dtype, jnp.inexact) for a in rows]
    for a in itertools.compress(rows, is_float):
        usable &= ~jnp.isnan(a).any(tuple(range(runs.ndim, a.ndim)))
    first = _first(usable)
    found = zip((_picked(first, a) for a in rows), is_float, strict=True)
    return runs.any(), [jnp.where(usable.any(), a, 1) if floats else a for a, floats in found]


@_example.def_vmap
def _(size: int, batched: Sequence[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
    """Treats the mapped axis as more rows. A mapped result would make JAX copy the weights."""
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    results = _example(*jax.vmap(lambda *a: a, axes)(*arguments))
    return results, jax.tree.map(lambda _: False, results)


def _first(flags: Array) -> Array:
    """Returns `flags` with only the first True left, in row-major order."""
    order, highest = jnp.zeros_like(flags, jnp.int32), jnp.iinfo(jnp.int32).max
    for axis, size in enumerate(flags.shape):
        order = order * size + lax.broadcasted_iota(jnp.int32, flags.shape, axis)
    return order == jnp.where(flags, order, highest).min(initial=highest)


def _picked(chosen: Array, a: Array) -> Array:
    """Returns the `chosen` row of `a`, or zeros. It sums, since JAX cannot index a sharded axis."""
    if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        data = _picked(chosen, jax.random.key_data(a))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(a))
    a, axes = where_rows(chosen, a), tuple(range(chosen.ndim))
    return a.any(axes) if a.dtype == bool else a.sum(axes, a.dtype)
