"""The driver: everything between checked arguments and the loop.

It settles dtypes, layout, padding, resets and checkpoints. Every sequence operator
passes through `run_sequence`, and every single step through `run_step`. Both are jitted,
so that eager calls compile once, and both are where `tflite.export` finds the operators.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base import checks
from nnjax._base.interception import interceptable
from nnjax._base.pytree import pytree, static
from nnjax._cells.base import Affine, Recurrence, State
from nnjax._cells.table import Params, cell_of
from nnjax._numerics.integer_matrix import matrix_of
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import is_quantized, shape_of, to_float
from nnjax._sequence.loop import Steps, loop, single_step
from nnjax._sequence.placement import replicated, zero_rows


@pytree
class Timing:
    """The options that all layers of one call share, in the caller's layout."""

    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    time_major: bool = static(default=False)
    checkpoint: int | None = static(default=None)


@interceptable("step")
@functools.partial(jax.jit, static_argnames="policy")
def run_step(
    params: Params, x: Array, state: State, aux: Array | None, timing: Timing, *, policy: Policy
) -> tuple[Array, State]:
    step = policy.cast(Steps(x, aux, timing.mask, timing.reset))
    step = _blank_excluded(step)
    cell, state = _prepare(params, state, step, policy, time_axes=0)
    y, state = single_step(cell, state, step)
    return y.astype(step.x.dtype), state


@interceptable("sequence")
@functools.partial(jax.jit, static_argnames=("reverse", "policy"))
def run_sequence(
    params: Params,
    x: Array,
    state: State,
    aux: Array | None,
    timing: Timing,
    *,
    reverse: bool,
    policy: Policy,
) -> tuple[Array, State]:
    time_axis = 0 if timing.time_major else x.ndim - 2
    steps = policy.cast(Steps(x, aux, timing.mask, timing.reset))
    steps = jax.tree.map(lambda a: jnp.moveaxis(a, time_axis, 0), steps)
    if timing.lengths is not None:
        steps = steps._replace(mask=_within(timing.lengths, steps.x.shape[0], steps.mask))
    if reverse and steps.reset is not None:
        # reset[t] cuts between t - 1 and t, which in reverse is just before step t - 1.
        later = jnp.concatenate([steps.reset, jnp.zeros_like(steps.reset[:1])])[1:]
        steps = steps._replace(reset=later)
    steps = _blank_excluded(steps)

    cell, state = _prepare(params, state, steps, policy, time_axes=1)
    if timing.checkpoint is None:
        y, state = loop(reverse, cell, state, steps)
    else:
        y, state = _loop_in_chunks(reverse, cell, state, steps, timing.checkpoint)
    return jnp.moveaxis(y.astype(steps.x.dtype), 0, time_axis), state


def _within(lengths: Array, time: int, mask: Array | None) -> Array:
    """The time-major mask that `lengths` and `mask` make together."""
    if lengths.dtype.itemsize < 4:
        lengths = lengths.astype(jnp.int32)
    t = lax.broadcasted_iota(lengths.dtype, (time, *(1,) * lengths.ndim), 0)
    within = t < lengths[None]
    return within if mask is None else within & mask


def _blank_excluded(steps: Steps) -> Steps:
    """Zeroes the inputs of excluded steps, as 0 * NaN would spoil the weights' gradients."""
    if steps.mask is None:
        return steps
    included = steps.mask[..., None]
    x, aux = jax.tree.map(lambda a: jnp.where(included, a, 0), (steps.x, steps.aux))
    return steps._replace(x=x, aux=aux)


def _prepare(
    params: Params, state: State, steps: Steps, policy: Policy, *, time_axes: int
) -> tuple[Recurrence, State]:
    """Gives the cell and the first state the types that the loop needs."""
    params = jax.tree.map(replicated, params)
    dtype = policy.state_dtype(params, state, steps)
    kind = cell_of(params)
    cell, ports = kind.recurrence(policy.cast(params)), kind.ports(params, "params")
    zeros = zero_rows(steps, time_axes, (params, state))

    def widen(a: Any) -> Array:
        a = to_float(a)
        return a.astype(dtype) if checks.is_float(a) else a

    def per_row(a: Array, own_axes: int) -> Array:
        rows = jnp.expand_dims(zeros, range(-own_axes, 0)).astype(a.dtype)
        return rows + lax.broadcast_to_rank(a, rows.ndim)

    if state is None:
        state = jax.tree.map(lambda port: port.zeros((), dtype), ports.state)
    cell = dataclasses.replace(
        cell,
        maps={
            name: Affine(jax.tree.map(widen, bias), *(matrix_of(w, policy, dtype) for w in weights))
            for name, (bias, *weights) in cell.maps.items()
        },
        # With a copy for each row, gradients are summed over the batch once, after the
        # loop. Otherwise a sharded batch would need a collective at every step.
        vectors=jax.tree.map(
            lambda a: per_row(widen(a), len(shape_of(a))), cell.vectors, is_leaf=is_quantized
        ),
        zeros=jax.tree.map(lambda port: port.zero_point, (ports.output, ports.state)),
    )
    return cell, jax.tree.map(lambda a: per_row(widen(a), 1), state)


def _loop_in_chunks(
    reverse: bool, cell: Recurrence, state: State, steps: Steps, size: int
) -> tuple[Array, State]:
    """Like `loop`, but reverse mode keeps a state for each chunk and recomputes the rest."""
    time = steps.x.shape[0]
    if not isinstance(time, int):
        raise ValueError(f"checkpoint needs a known number of steps, but T is the symbol {time}.")
    size = max(1, min(size, time))
    chunks = -(-time // size)
    if padding := chunks * size - time:
        if steps.mask is None:
            steps = steps._replace(mask=jnp.ones((time, *(1,) * (steps.x.ndim - 2)), bool))
        steps = jax.tree.map(lambda a: jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1)), steps)

    # The chunks' gradients are summed in the dtype of what the body closes over.
    wide = jax.tree.map(
        lambda a: a.astype(jnp.float32) if checks.is_float(a) and a.itemsize < 4 else a, cell
    )

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(state: State, chunk: Steps) -> tuple[State, Array]:
        narrow = jax.tree.map(lambda w, a: w.astype(a.dtype), wide, cell)
        y, state = loop(reverse, narrow, state, chunk)
        return state, y

    chunked = jax.tree.map(lambda a: a.reshape(chunks, size, *a.shape[1:]), steps)
    state, y = lax.scan(body, state, chunked, reverse=reverse)
    return y.reshape(chunks * size, *y.shape[2:])[:time], state
