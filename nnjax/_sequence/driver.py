"""The driver: it takes any cell of one row to the loop, with padding, resets and placement."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.placement import sharded_as, varying_axes, varying_like
from nnjax._base.pytree import pytree, static
from nnjax._cells.base import State
from nnjax._loop import debugging
from nnjax._loop.checkpoints import with_checkpoints
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.lowering import new_loop
from nnjax._loop.primitive import bind_loop
from nnjax._loop.rows import over_rows, where_rows
from nnjax._loop.tracing import Rows, RowStep, scan_traced, trace_step, with_weights_prepared

RowCell = Callable[[Any, State], tuple[Any, State]]  # (x, state) -> (y, state)
Reset = Callable[[State], State]  # one row's state, to what a reset makes of it
Until = Callable[[State], Array]  # one row's state, to whether the row has ended


@pytree
class SequenceOptions:
    """The options that all layers of one call share, in the caller's layout."""

    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    time_major: bool = static(default=False)
    checkpoint: int | None = static(default=None)

    def time_axis(self, leading: tuple[int, ...]) -> int:
        return 0 if self.time_major else len(leading) - 1

    def loop(self, *, reverse: bool) -> Loop:
        masked = self.lengths is not None or self.mask is not None
        return new_loop(masked=masked, reverse=reverse, time_major=self.time_major)

    def included(self, leading: tuple[int, ...]) -> Array | None:
        """The steps that pass both `lengths` and `mask`. None stands for all."""
        if self.lengths is None:
            return self.mask
        axis, lengths = self.time_axis(leading), self.lengths
        if lengths.dtype.itemsize < 4:
            lengths = lengths.astype(jnp.int32)
        within = _times(leading, axis, lengths.dtype) < jnp.expand_dims(lengths, axis)
        return within if self.mask is None else within & self.mask

    def in_order_of_steps(self, leading: tuple[int, ...], reverse: bool) -> Self:
        """The same for a forward loop over the steps in the order in which they are taken."""
        axis, mask, reset = self.time_axis(leading), self.included(leading), self.reset
        if reverse and mask is not None:
            mask = jnp.flip(mask, axis)
        if reverse and reset is not None:
            # reset[t] cuts between t - 1 and t, which is just before step t - 1.
            reset, _ = _delayed(jnp.flip(reset, axis), axis)
        return dataclasses.replace(self, lengths=None, mask=mask, reset=reset)


def drive_step(
    cell: RowCell,
    fresh: Reset,
    x: Any,
    state: State,
    options: SequenceOptions,
    batch: tuple[int, ...],
) -> tuple[Any, State]:
    """One step for each row, with no loop. With a mask, the cell must be smooth at zero."""

    def step(state: State, x: Any, mask: Array | None, reset: Array | None) -> tuple[Any, State]:
        state = _after_reset(fresh, reset, state)
        if mask is None:
            return cell(x, state)
        y, after = cell(*where_rows(mask, (x, state)))  # 0 * NaN would spoil the weights' gradients
        return where_rows(mask, y), where_rows(mask, after, state)

    rows, state, inputs = _placed(jnp.ones(batch, bool), state, (x, options.mask, options.reset))
    return over_rows(step, rows, state, *inputs)


def drive_own_step(
    cell: RowCell,
    fresh: Reset,
    x: Any,
    state: State,
    options: SequenceOptions,
    batch: tuple[int, ...],
) -> tuple[Any, State]:
    """`drive_step` for a user's cell, which may be singular anywhere, or want to see values."""
    if options.mask is None and not debugging.is_jit_disabled():
        return drive_step(cell, fresh, x, state, options, batch)
    x, options = jax.tree.map(lambda a: a[None], (x, options))
    options = dataclasses.replace(options, time_major=True)
    loop = dataclasses.replace(options.loop(reverse=False), implementation="scan")
    y, state = drive_sequence(cell, fresh, x, state, options, (1, *batch), loop, is_own_cell=True)
    return jax.tree.map(lambda a: a[0], y), state


def drive_sequence(
    cell: RowCell,
    fresh: Reset,
    x: Any,
    state: State,
    options: SequenceOptions,
    leading: tuple[int, ...],
    loop: Loop,
    *,
    is_own_cell: bool = False,
    until: Until | None = None,
) -> tuple[Any, State]:
    """`leading` is the shape of the batch and time axes, with which each leaf of x starts.

    A user's own cell is called with values under `disable_jit`.
    """
    included = options.included(leading)
    reset, late_reset = _resets(options, leading, loop.reverse)

    def step(_: Any, state: State, inputs: tuple[Any, Array | None]) -> tuple[State, Any]:
        x, reset = inputs
        return cell(x, _after_reset(fresh, reset, state))[::-1]

    def run(step: RowStep, loop: Loop, carry: Any) -> tuple[Any, Any]:
        if is_own_cell and debugging.is_jit_disabled() and all(isinstance(n, int) for n in leading):
            taken = np.ones(leading, bool) if included is None else included
            if found := debugging.step_by_step(step, loop, taken, carry, (x, reset)):
                return found
        mask = jnp.ones(leading, bool) if included is None else included
        return _scan(step, loop, mask, carry, (x, reset), options.checkpoint)

    if until is None:
        state, y = run(step, loop, state)
    else:
        axis = options.time_axis(leading)
        first = _have_ended(until, state, leading[:axis] + leading[axis + 1 :]), state
        flagged = _stopping(step, until, marks=reset is not None)
        (_, state), (y, ran) = run(flagged, dataclasses.replace(loop, stops=True), first)
        _, late_reset = _resets(dataclasses.replace(options, mask=ran), leading, loop.reverse)
    if late_reset is not None:
        rows, state, _ = _placed(late_reset, state, ())
        state = over_rows(lambda *row: _after_reset(fresh, *row), rows, rows, state)
    return y, state


def _have_ended(until: Until, state: State, batch: tuple[int, ...]) -> Array:
    rows, state, _ = _placed(jnp.ones(batch, bool), state, ())
    return over_rows(until, rows, state)


def _stopping(step: RowStep, until: Until, *, marks: bool) -> RowStep:
    """The step with a flag in front of its carry. If it `marks`, a second y is always True."""

    def flagged(row_consts: Any, carry: tuple[Array, State], inputs: Any) -> tuple[Any, Any]:
        state, y = step(row_consts, carry[1], inputs)
        return (until(state), state), (y, np.True_ if marks else None)

    return flagged


def _scan(
    step: RowStep, loop: Loop, mask: Array, state: State, inputs: Any, checkpoint: int | None
) -> tuple[State, Any]:
    axis = loop.time_axis(mask)
    mask, state, inputs = _placed(mask, state, inputs, axis)
    traced = trace_step(step, mask, Rows((), state, inputs))
    if not varying_axes(traced.consts) <= varying_axes(mask):  # weights that differ by device
        mask, state, inputs = _placed(varying_like(traced.consts, mask), state, inputs, axis)
        traced = trace_step(step, mask, Rows((), state, inputs))

    def run(body: Any, loop: Loop, operands: Operands) -> list[Array]:
        debugging.show_to_checkify(body, loop, operands)
        if checkpoint is None:
            return bind_loop(body, loop, operands)
        return with_checkpoints(checkpoint, body, loop, operands)

    rows = Rows((), state, inputs)
    return scan_traced(with_weights_prepared(traced, mask, rows), loop, mask, rows, run)


def _after_reset(fresh: Reset, reset: Array | None, state: State) -> State:
    return state if reset is None else where_rows(reset, fresh(state), state)


def _resets(
    options: SequenceOptions, leading: tuple[int, ...], reverse: bool
) -> tuple[Array | None, Array | None]:
    """The steps that start from a reset state, and the rows whose last state is reset.

    The loop skips excluded steps, so a reset on one waits for the next step that is taken.
    """
    if options.reset is None:
        return None, None
    axis, ordered = options.time_axis(leading), options.in_order_of_steps(leading, reverse)
    reset, late = jnp.asarray(ordered.reset), None

    def latest(flags: Array) -> Array:
        return lax.cummax(jnp.where(flags, _times(flags.shape, axis, jnp.int32), -1), axis)

    if ordered.mask is not None:
        waiting, late = _delayed(latest(reset) > latest(ordered.mask), axis)
        reset |= waiting
    return jnp.flip(reset, axis) if reverse else reset, late


def _delayed(flags: Array, axis: int) -> tuple[Array, Array]:
    """The flags one step later, and the last of them."""
    padded = jnp.pad(flags, [(int(i == axis), 0) for i in range(flags.ndim)])
    return lax.slice_in_dim(padded, 0, -1, axis=axis), lax.index_in_dim(padded, -1, axis, False)


def _times(leading: tuple[int, ...], axis: int, dtype: Any) -> Array:
    shape = [size if i == axis else 1 for i, size in enumerate(leading)]
    return lax.broadcasted_iota(dtype, shape, axis)


def _placed(
    mask: Array, state: State, inputs: Any, time_axis: int | None = None
) -> tuple[Array, State, Any]:
    """Splits the batch of all three between devices as that of any one of them is split.

    A carry must come into a loop with the type that it goes out with, and under explicit
    sharding and `shard_map` the placement is part of the type.
    """
    leading = range(mask.ndim)
    batch = [axis for axis in leading if axis != time_axis]
    spec, mesh = dict.fromkeys(leading), None
    for tree, axes in (state, batch), ((mask, inputs), leading):
        for sharding in (jax.typeof(a).sharding for a in jax.tree.leaves(tree)):
            split = {a: name for a, name in zip(axes, sharding.spec, strict=False) if a in batch}
            if any(split.values()):
                spec, mesh = dict.fromkeys(leading) | split, sharding.mesh

    def place(tree: Any, axes: Any) -> Any:
        split, everything = [spec[axis] for axis in axes], (mask, state, inputs)
        return jax.tree.map(lambda a: varying_like(everything, sharded_as(a, split, mesh)), tree)

    return place(mask, leading), place(state, batch), place(inputs, leading)
