"""The one loop over time, and its derivative rule.

Differentiating a scan in the ordinary way adds up a full-size weight gradient at every
step. The rule here runs the loop once and records what goes into and comes out of each
affine map. All that the weights and inputs add to those maps' tangents is then a few
large products outside any loop, and a second scan carries only the linear recurrence.
JAX transposes this for reverse mode, so one rule serves both modes and every order.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._cells.base import Affine, Apply, Recurrence, State
from nnjax._numerics.tangents import tangent_of
from nnjax._sequence.schedules import Schedule, evaluate, is_one_row, laid_out, with_best_schedule


class Steps(NamedTuple):
    """What the steps read. Time is the first axis, except in `single_step`."""

    x: Array
    aux: Array | None
    mask: Array | None  # False where a step is excluded
    reset: Array | None  # True where a step starts from zeros


class _Record(NamedTuple):
    """What a step leaves for the derivative."""

    state: State  # before the step
    operands: dict[str, Array | None]  # the v of each affine map
    sums: dict[str, Array]  # and its result


def single_step(cell: Recurrence, state: State, step: Steps) -> tuple[Array, State]:
    """Runs one step, with no loop."""

    def apply(name: str, v: Array | None = None) -> Array:
        return evaluate(cell.maps[name], step.x, step.aux, v)

    return _advance(cell, apply, state, step.mask, step.reset)


def loop(reverse: bool, cell: Recurrence, state: State, steps: Steps) -> tuple[Array, State]:
    """Runs every step. Returns the outputs, in time order, and the last state."""
    y, state, _ = _scan(reverse, False, cell, state, steps)
    return y, state


def _advance(
    cell: Recurrence, apply: Apply, state: State, mask: Array | None, reset: Array | None
) -> tuple[Array, State]:
    y_zero, state_zeros = cell.zeros
    if reset is not None:
        state = _select(reset, jax.tree.map(jnp.full_like, state, state_zeros), state)
    y, new_state = cell.step(apply, cell.vectors, state)
    if mask is None:
        return y, new_state
    return _select(mask, (y, new_state), (jnp.full_like(y, y_zero), state))


def _select(rows: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, rows[..., None]), chosen, other)


def _body(
    cell: Recurrence, apply: Apply, state: State, flags: list[Array | None], record: bool
) -> tuple[State, tuple[Array, _Record | None]]:
    """One step in the form that `lax.scan` takes."""
    seen = _Record(state, {}, {})

    def watch(name: str, v: Array | None = None) -> Array:
        seen.operands[name], seen.sums[name] = v, apply(name, v)
        return seen.sums[name]

    y, state = _advance(cell, watch, state, *flags)
    return state, (y, seen if record else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scan(
    reverse: bool, record: bool, cell: Recurrence, state: State, steps: Steps
) -> tuple[Array, State, Any]:
    def run(schedule: Schedule, state: State) -> tuple[Array, State, Any]:
        plans = {name: schedule(affine, steps.x, steps.aux) for name, affine in cell.maps.items()}

        def body(state: State, step: Any) -> tuple[State, Any]:
            inputs, *flags = step

            def apply(name: str, v: Array | None = None) -> Array:
                return plans[name].finish(inputs[name], v)

            return _body(cell, apply, state, flags, record)

        xs = {name: plan.inputs for name, plan in plans.items()}, steps.mask, steps.reset
        state, (y, records) = lax.scan(body, state, xs, reverse=reverse)
        return y, state, records

    return with_best_schedule(run, state)


@functools.partial(_scan.defjvp, symbolic_zeros=True)
def _scan_jvp(reverse: bool, record: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (cell, state, steps), (d_cell, d_state, d_steps) = primals, tangents
    y, last_state, records = _scan(reverse, True, cell, state, steps)

    def sums(maps: dict[str, Affine], steps: Steps) -> dict[str, Array]:
        return {
            name: evaluate(affine, steps.x, steps.aux, records.operands[name])
            for name, affine in maps.items()
        }

    # How the sums move at every step, were the operands v to stay as recorded.
    d_sums = tangent_of(sums, (cell.maps, steps), (d_cell.maps, d_steps))
    d_state = tangent_of(lambda state: state, (state,), (d_state,))

    # Reverse mode multiplies by the transpose, which a single row reads fastest by rows.
    maps = cell.maps
    if is_one_row(steps.x):
        maps = {name: laid_out(affine, "columns") for name, affine in maps.items()}

    # Under checkpoint, reverse mode recomputes the gates from the sums and stores no more.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(d_state: State, step: Any) -> tuple[State, Any]:
        seen, d_sums, *flags = step

        def replay(state: State, sums: dict[str, Array], vectors: Any) -> tuple[State, Any]:
            def apply(name: str, v: Array | None = None) -> Array:
                if v is None:
                    return sums[name]
                return _add_tangent(sums[name], maps[name].recurrent(v))

            return _body(dataclasses.replace(cell, vectors=vectors), apply, state, flags, record)

        primals = seen.state, seen.sums, cell.vectors
        return tangent_of(replay, primals, (d_state, d_sums, d_cell.vectors))

    xs = records, d_sums, steps.mask, steps.reset
    d_state, (dy, d_records) = lax.scan(body, d_state, xs, reverse=reverse)
    return (y, last_state, records if record else None), (dy, d_state, d_records)


@jax.custom_jvp
def _add_tangent(recorded: Array, term: Array) -> Array:
    """Adds the tangent of a term whose value `recorded` holds already."""
    return recorded


@_add_tangent.defjvp
def _add_tangent_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[0], tangents[0] + tangents[1]
