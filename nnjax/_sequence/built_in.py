"""Runs the built-in cells on the driver, once their arguments have been checked.

`run_step` and `run_sequence` are jitted, so that eager calls compile only once. They are also the
calls that `tflite.export` intercepts, to see each operator whole.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnjax._base.interception import interceptable
from nnjax._base.placement import sharded_as
from nnjax._cells.base import Arithmetic, Parameters, State
from nnjax._cells.table import cell_of
from nnjax._loop.rows import where_rows
from nnjax._numerics.policy import Policy, floats_as
from nnjax._sequence.driver import (
    Reset,
    RowCell,
    SequenceOptions,
    Until,
    drive_sequence,
    drive_step,
)


class Inputs(NamedTuple):
    """The inputs of a built-in cell. All have the batch and time axes of x."""

    x: Array
    aux: Array | None = None
    dropout: Array | None = None  # the factors for the h that enters the recurrent product


@interceptable("step")
@functools.partial(jax.jit, static_argnames="policy")
def run_step(
    params: Parameters,
    reset_state: State,
    inputs: Inputs,
    state: State,
    options: SequenceOptions,
    *,
    policy: Policy,
) -> tuple[Array, State]:
    batch = inputs.x.shape[:-1]
    y, state = drive_step(
        *_prepare(params, reset_state, inputs, state, batch, policy), options, batch
    )
    return _with_zero_point(params, y, options.mask), state


@interceptable("sequence")
@functools.partial(jax.jit, static_argnames=("reverse", "policy"))
def run_sequence(
    params: Parameters,
    reset_state: State,
    inputs: Inputs,
    state: State,
    options: SequenceOptions,
    *,
    reverse: bool,
    policy: Policy,
) -> tuple[Array, State]:
    leading = inputs.x.shape[:-1]
    batch = options.batch_shape(leading)
    prepared = _prepare(params, reset_state, inputs, state, batch, policy)
    y, state = drive_sequence(*prepared, options, leading, options.loop(reverse=reverse))
    return _with_zero_point(params, y, options.included(leading)), state


def run_until(
    params: Parameters,
    reset_state: State,
    inputs: Inputs,
    state: State,
    options: SequenceOptions,
    *,
    reverse: bool,
    policy: Policy,
    until: Until,
) -> tuple[Array, State]:
    """Works like `run_sequence`, but is not jitted, since `until` may close over traced values."""
    leading = inputs.x.shape[:-1]
    batch = options.batch_shape(leading)
    params, reset_state, inputs = jax.tree.map(jnp.asarray, (params, reset_state, inputs))
    cell, fresh, inputs, state = _prepare(params, reset_state, inputs, state, batch, policy)

    def marking(inputs: Inputs, state: State) -> tuple[tuple[Array, Array], State]:
        """Adds an output of True. The loop zeroes it at skipped steps, so it tells which ran."""
        y, state = cell(inputs, state)
        return (y, jnp.asarray(True)), state

    loop = options.loop(reverse=reverse)
    (y, ran), state = drive_sequence(
        marking, fresh, inputs, state, options, leading, loop, until=until
    )
    return _with_zero_point(params, y, ran), state


def _prepare(
    params: Parameters,
    reset_state: State,
    inputs: Inputs,
    state: State,
    batch: tuple[int, ...],
    policy: Policy,
) -> tuple[RowCell, Reset, Inputs, State]:
    """Returns the driver's first four arguments, cast to the dtypes that the policy asks for.

    A state of None becomes zeros. Sharded weights are gathered here, once, since every step needs
    all of them.
    """
    dtype = policy.state_dtype(params, reset_state, state, inputs.x, inputs.aux)
    kind = cell_of(params)
    specs = kind.specs(params, "params").state
    params, reset_state = jax.tree.map(lambda a: sharded_as(a, ()), (params, reset_state))
    params = policy.cast(params)
    inputs = policy.cast(inputs)._replace(dropout=inputs.dropout)

    def filled(given: State, batch: tuple[int, ...]) -> State:
        if given is None:
            return jax.tree.map(lambda spec: spec.zeros(batch, dtype), specs)
        given = floats_as(dtype, given)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (*batch, a.shape[-1])), given)

    def cell(inputs: Inputs, state: State) -> tuple[Array, State]:
        x, aux, dropout = inputs
        y, state = kind.step(params, Arithmetic(policy, dtype, dropout), x, aux, state)
        return y.astype(x.dtype), state

    return cell, lambda _: filled(reset_state, ()), inputs, filled(state, batch)


def _with_zero_point(params: Parameters, y: Array, included: Array | None) -> Array:
    """Sets an integer cell's y to its zero point at excluded steps, where the loop left 0."""
    zero_point = cell_of(params).specs(params, "params").output.zero_point
    if included is None or not zero_point:
        return y
    return where_rows(included, y, jnp.full_like(y, zero_point))
