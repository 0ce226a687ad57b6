"""The driver, which runs a cell that is written for one row over a batch and over time.

Built-in cells and users' cells both come here. The driver adds what they have in common: padding,
resets, early stopping and sharding. It then hands the step to the loop in `_loop`.

Throughout, `leading` is the shape of the batch and time axes, with which each leaf of x starts.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.typing import DTypeLike

from nnjax._base.placement import sharded_as, varying_axes, varying_like
from nnjax._base.pytree import pytree, static
from nnjax._base.types import PyTree
from nnjax._cells.base import State
from nnjax._loop import debugging
from nnjax._loop.checkpoints import with_checkpoints
from nnjax._loop.loop import Loop, Operands
from nnjax._loop.lowering import new_loop
from nnjax._loop.primitive import bind_loop
from nnjax._loop.rows import over_rows, where_rows
from nnjax._loop.tracing import Rows, RowStep, scan_traced, trace_step, with_weights_prepared

# Each of these is a function of one row.
RowCell = Callable[[PyTree, State], tuple[PyTree, State]]  # (x, state) -> (y, state)
Reset = Callable[[State], State]  # state -> the state that a reset replaces it with
Until = Callable[[State], Array]  # state -> whether the row has ended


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

    def batch_shape(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        return leading[1:] if self.time_major else leading[:-1]

    def loop(self, *, reverse: bool) -> Loop:
        masked = self.lengths is not None or self.mask is not None
        return new_loop(masked=masked, reverse=reverse, time_major=self.time_major)

    def included(self, leading: tuple[int, ...]) -> Array | None:
        """Combines `lengths` and `mask` into one mask. Returns None if neither is given."""
        if self.lengths is None:
            return self.mask
        axis, lengths = self.time_axis(leading), self.lengths
        if lengths.dtype.itemsize < 4:
            lengths = lengths.astype(jnp.int32)
        within = _time_indices(leading, axis, lengths.dtype) < jnp.expand_dims(lengths, axis)
        return within if self.mask is None else within & self.mask

    def in_order_of_steps(self, leading: tuple[int, ...], reverse: bool) -> Self:
        """Returns equivalent options for a loop that runs forward, with `lengths` in the mask.

        If `reverse`, they are for an input that has been flipped in time.
        """
        axis = self.time_axis(leading)
        mask, reset = self.included(leading), self.reset
        if reverse and mask is not None:
            mask = jnp.flip(mask, axis)
        if reverse and reset is not None:
            # reset[t] cuts between t - 1 and t. Going backward, that is just before step t - 1.
            reset, _ = _delayed(jnp.flip(reset, axis), axis)
        return dataclasses.replace(self, lengths=None, mask=mask, reset=reset)


def drive_step(
    cell: RowCell,
    fresh: Reset,
    x: PyTree,
    state: State,
    options: SequenceOptions,
    batch: tuple[int, ...],
) -> tuple[PyTree, State]:
    """Takes one step for each row, with no loop. Returns y and the new state.

    A row that the mask excludes is run on zeros, so the cell and its derivative must be finite
    there.
    """

    def step(
        state: State, x: PyTree, mask: Array | None, reset: Array | None
    ) -> tuple[PyTree, State]:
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
    x: PyTree,
    state: State,
    options: SequenceOptions,
    batch: tuple[int, ...],
) -> tuple[PyTree, State]:
    """Takes one step of a user's cell for each row. Returns y and the new state.

    Such a cell may give NaN on zeros, and under `disable_jit` it expects concrete values.
    `drive_step` allows neither, so with a mask or without jit this runs a sequence of one step.
    """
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
    x: PyTree,
    state: State,
    options: SequenceOptions,
    leading: tuple[int, ...],
    loop: Loop,
    *,
    is_own_cell: bool = False,
    until: Until | None = None,
) -> tuple[PyTree, State]:
    """Runs `cell` over the batch and time axes of x. Returns the ys and the last state.

    If `is_own_cell`, then under `disable_jit` the cell is called with concrete values, for
    debugging.
    """
    included = options.included(leading)
    reset, late_reset = _resets(options, leading, loop.reverse)

    def step(_: object, state: State, inputs: tuple[PyTree, Array | None]) -> tuple[State, PyTree]:
        x, reset = inputs
        return cell(x, _after_reset(fresh, reset, state))[::-1]

    def run(step: RowStep, loop: Loop, carry: PyTree) -> tuple[PyTree, PyTree]:
        if is_own_cell and debugging.is_jit_disabled() and all(isinstance(n, int) for n in leading):
            taken = np.ones(leading, bool) if included is None else included
            if found := debugging.step_by_step(step, loop, taken, carry, (x, reset)):
                return found
        mask = jnp.ones(leading, bool) if included is None else included
        return _scan(step, loop, mask, carry, (x, reset), options.checkpoint)

    if until is None:
        state, y = run(step, loop, state)
    else:
        first = _have_ended(until, state, options.batch_shape(leading)), state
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
    """Wraps a step so that its carry is `(has_ended, state)`, as a loop that stops needs.

    Its output becomes `(y, ran)`. If `marks`, `ran` is True, and since the loop zeroes the outputs
    of the steps that it skips, that tells which steps ran. Otherwise `ran` is None.
    """

    def flagged(
        row_consts: PyTree, carry: tuple[Array, State], inputs: PyTree
    ) -> tuple[tuple[Array, State], PyTree]:
        state, y = step(row_consts, carry[1], inputs)
        return (until(state), state), (y, np.True_ if marks else None)

    return flagged


def _scan(
    step: RowStep, loop: Loop, mask: Array, state: State, inputs: PyTree, checkpoint: int | None
) -> tuple[State, PyTree]:
    """Traces the step and binds the loop. Returns the last state and the ys."""
    axis = loop.time_axis(mask)
    mask, state, inputs = _placed(mask, state, inputs, axis)
    traced = trace_step(step, mask, Rows((), state, inputs))
    if not varying_axes(traced.consts) <= varying_axes(mask):  # weights that differ by device
        mask, state, inputs = _placed(varying_like(traced.consts, mask), state, inputs, axis)
        traced = trace_step(step, mask, Rows((), state, inputs))

    def run(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
        debugging.show_to_checkify(body, loop, operands)
        if checkpoint is None or debugging.is_looking_for_nan():
            return bind_loop(body, loop, operands)
        return with_checkpoints(checkpoint, body, loop, operands)

    rows = Rows((), state, inputs)
    return scan_traced(with_weights_prepared(traced, mask, rows), loop, mask, rows, run)


def _after_reset(fresh: Reset, reset: Array | None, state: State) -> State:
    return state if reset is None else where_rows(reset, fresh(state), state)


def _resets(
    options: SequenceOptions, leading: tuple[int, ...], reverse: bool
) -> tuple[Array | None, Array | None]:
    """Returns flags for the steps that start with a reset, and for the rows that end with one.

    The loop skips excluded steps, so a reset on such a step is moved to the next step that is
    taken. If there is none, the row's final state is reset. Either result is None if it cannot be
    needed.
    """
    if options.reset is None:
        return None, None
    axis = options.time_axis(leading)
    ordered = options.in_order_of_steps(leading, reverse)
    reset, late = jnp.asarray(ordered.reset), None

    def latest(flags: Array) -> Array:
        """Returns for each step the time of the latest True so far, or -1."""
        return lax.cummax(jnp.where(flags, _time_indices(flags.shape, axis, jnp.int32), -1), axis)

    if ordered.mask is not None:
        waiting, late = _delayed(latest(reset) > latest(ordered.mask), axis)
        reset |= waiting
    return jnp.flip(reset, axis) if reverse else reset, late


def _delayed(flags: Array, axis: int) -> tuple[Array, Array]:
    """Shifts the flags one step later. Returns them, and the last step's flags, which fall off."""
    padded = jnp.pad(flags, [(int(i == axis), 0) for i in range(flags.ndim)])
    return lax.slice_in_dim(padded, 0, -1, axis=axis), lax.index_in_dim(padded, -1, axis, False)


def _time_indices(leading: tuple[int, ...], axis: int, dtype: DTypeLike) -> Array:
    """Returns 0, 1, 2, ... along `axis`, in a shape that broadcasts against `leading`."""
    shape = [size if i == axis else 1 for i, size in enumerate(leading)]
    return lax.broadcasted_iota(dtype, shape, axis)


def _placed(
    mask: Array, state: State, inputs: PyTree, time_axis: int | None = None
) -> tuple[Array, State, PyTree]:
    """Returns the mask, state and inputs with their batch axes all sharded in the same way.

    If the batch of any leaf is split between devices, that of every leaf is split like it. A carry
    must enter a loop with the type that it leaves with, and under explicit sharding and `shard_map`
    the placement is part of the type.
    """
    leading = range(mask.ndim)
    batch = [axis for axis in leading if axis != time_axis]
    spec, mesh = dict.fromkeys(leading), None
    for tree, axes in (state, batch), ((mask, inputs), leading):
        for sharding in (jax.typeof(a).sharding for a in jax.tree.leaves(tree)):
            split = {a: name for a, name in zip(axes, sharding.spec, strict=False) if a in batch}
            if any(split.values()):
                spec, mesh = dict.fromkeys(leading) | split, sharding.mesh

    def place(tree: PyTree, axes: Sequence[int]) -> PyTree:
        split = [spec[axis] for axis in axes]
        everything = mask, state, inputs
        return jax.tree.map(lambda a: varying_like(everything, sharded_as(a, split, mesh)), tree)

    return place(mask, leading), place(state, batch), place(inputs, leading)
