"""The driver: everything between checked arguments and the loop.

It settles dtypes, placement, padding and resets. Every sequence operator passes through
`run_sequence`, and every single step through `run_step`. Both are jitted, so that eager calls
compile once, and both are where `tflite.export` finds the operators.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base import checks
from nnjax._base.interception import interceptable
from nnjax._base.placement import sharded_as, varying_like
from nnjax._base.pytree import pytree, static
from nnjax._cells.base import Arithmetic, State
from nnjax._cells.table import Params, cell_of
from nnjax._kernel.loop import Loop, where_rows
from nnjax._kernel.lowering import current_implementation
from nnjax._kernel.primitive import scan_traced, trace_step
from nnjax._kernel.step import over_rows
from nnjax._numerics.policy import Policy
from nnjax._sequence import derivative  # noqa: F401 (it registers the loop's derivative rules)
from nnjax._sequence.checkpoints import scan_in_chunks


@pytree
class Timing:
    """The options that all layers of one call share, in the caller's layout."""

    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    time_major: bool = static(default=False)
    checkpoint: int | None = static(default=None)


class Inputs(NamedTuple):
    """What a step reads."""

    x: Array
    aux: Array | None
    mask: Array | None  # False where a step is excluded
    reset: Array | None  # True where a step starts from zeros


@interceptable("step")
@functools.partial(jax.jit, static_argnames="policy")
def run_step(
    params: Params, x: Array, state: State, aux: Array | None, timing: Timing, *, policy: Policy
) -> tuple[Array, State]:
    inputs = policy.cast(Inputs(x, aux, timing.mask, timing.reset))
    step, rows, state, inputs = _prepare(params, state, inputs, policy, time_axis=None)
    state, y = over_rows(step, rows, state, inputs)
    return y, state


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
    axis = 0 if timing.time_major else x.ndim - 2
    mask, reset = timing.mask, timing.reset
    if timing.lengths is not None:
        within = _within(timing.lengths, x.shape[axis], axis)
        mask = within if mask is None else within & mask
    if reverse and reset is not None:
        # reset[t] cuts between t - 1 and t, which in reverse is just before step t - 1.
        reset = lax.pad(reset, False, [(-(i == axis), i == axis, 0) for i in range(reset.ndim)])
    inputs = policy.cast(Inputs(x, aux, mask, reset))
    step, rows, state, inputs = _prepare(params, state, inputs, policy, axis)

    # The loop skips excluded steps, but it must visit those that reset the state.
    if inputs.mask is not None and inputs.reset is not None:
        rows = inputs.mask | inputs.reset
    elif inputs.mask is not None:
        rows, inputs = inputs.mask, inputs._replace(mask=None)
    loop = Loop(
        masked=mask is not None,
        reverse=reverse,
        time_major=timing.time_major,
        implementation=current_implementation(),
    )
    traced = trace_step(step, rows, state, inputs)
    if timing.checkpoint is None:
        state, y = scan_traced(traced, loop, rows, state, inputs)
    else:
        state, y = scan_in_chunks(traced, loop, rows, state, inputs, timing.checkpoint)
    zero_point = cell_of(params).ports(params, "params").output.zero_point
    if loop.masked and zero_point:
        y = where_rows(rows, y, jnp.full_like(y, zero_point))
    return y, state


def _within(lengths: Array, time: int, axis: int) -> Array:
    """The mask of the steps before each row's length."""
    if lengths.dtype.itemsize < 4:
        lengths = lengths.astype(jnp.int32)
    shape = [time if i == axis else 1 for i in range(lengths.ndim + 1)]
    return lax.broadcasted_iota(lengths.dtype, shape, axis) < jnp.expand_dims(lengths, axis)


def _prepare(
    params: Params, state: State, inputs: Inputs, policy: Policy, time_axis: int | None
) -> tuple[Callable[[State, Inputs], tuple[State, Array]], Array, State, Inputs]:
    """Returns one row's step, a mask that excludes nothing, the first state and the inputs."""
    dtype = policy.state_dtype(params, state, inputs)
    cell = cell_of(params)
    ports = cell.ports(params, "params")
    shape = inputs.x.shape[:-1]
    if state is None:
        batch = tuple(size for axis, size in enumerate(shape) if axis != time_axis)
        state = jax.tree.map(lambda port: port.zeros(batch, dtype), ports.state)
    state = jax.tree.map(lambda a: a.astype(dtype) if checks.is_float(a) else a, state)
    params, state, (rows, inputs) = _placed(
        policy.cast(params), state, (jnp.ones(shape, bool), inputs), time_axis
    )

    def step(state: State, inputs: Inputs) -> tuple[State, Array]:
        x, aux, mask, reset = inputs
        y_zero, state_zeros = jax.tree.map(
            lambda port: port.zeros((), dtype), (ports.output, ports.state)
        )
        if reset is not None:
            state = where_rows(reset, state_zeros, state)
        if mask is not None:  # 0 * NaN would spoil the weights' gradients
            x, aux = where_rows(mask, (x, aux))
        y, after = cell.step(params, Arithmetic(policy, dtype), x, aux, state)
        if mask is not None:
            y, after = where_rows(mask, (y, after), (y_zero, state))
        return after, y.astype(x.dtype)

    return step, rows, state, inputs


def _placed(params: Any, state: Any, inputs: Any, time_axis: int | None) -> tuple[Any, Any, Any]:
    """Splits the batch of the state and of the inputs alike, as any one of them is split.

    Weights are gathered, once, since every step needs all of them. The first leaf of
    `inputs` has only the leading axes.
    """
    leading = range(jax.tree.leaves(inputs)[0].ndim)
    batch = [axis for axis in leading if axis != time_axis]
    spec, mesh = dict.fromkeys(leading), None
    for tree, axes in (state, batch), (inputs, leading):
        for sharding in (jax.typeof(a).sharding for a in jax.tree.leaves(tree)):
            split = {a: name for a, name in zip(axes, sharding.spec, strict=False) if a in batch}
            if any(split.values()):
                spec, mesh = dict.fromkeys(leading) | split, sharding.mesh

    def place(tree: Any, axes: Any) -> Any:
        split = [spec[axis] for axis in axes]
        everything = params, state, inputs
        return jax.tree.map(lambda a: varying_like(everything, sharded_as(a, split, mesh)), tree)

    return place(params, ()), place(state, batch), place(inputs, leading)
