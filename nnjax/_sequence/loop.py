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
from nnjax._sequence.schedules import Schedule, evaluate, with_best_schedule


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def loop(reverse: bool, cell: Recurrence, state: State, steps: Steps) -> tuple[Array, State]:
    """Runs every step. Returns the outputs, in time order, and the last state."""
    y, state, _ = _scan(reverse, cell, state, steps, record=False)
    return y, state


def _advance(
    cell: Recurrence, apply: Apply, state: State, mask: Array | None, reset: Array | None
) -> tuple[Array, State]:
    if reset is not None:
        state = _select(reset, jax.tree.map(jnp.zeros_like, state), state)
    y, new_state = cell.step(apply, cell.vectors, state)
    if mask is None:
        return y, new_state
    return _select(mask, (y, new_state), (jnp.zeros_like(y), state))


def _select(rows: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, rows[..., None]), chosen, other)


def _scan(
    reverse: bool, cell: Recurrence, state: State, steps: Steps, *, record: bool
) -> tuple[Array, State, Any]:
    def run(schedule: Schedule, state: State) -> tuple[Array, State, Any]:
        plans = {name: schedule(affine, steps.x, steps.aux) for name, affine in cell.maps.items()}

        def body(state: State, step: Any) -> tuple[State, Any]:
            inputs, mask, reset = step
            seen = _Record(state, {}, {})

            def apply(name: str, v: Array | None = None) -> Array:
                seen.operands[name] = v
                seen.sums[name] = plans[name].finish(inputs[name], v)
                return seen.sums[name]

            y, state = _advance(cell, apply, state, mask, reset)
            return state, (y, seen if record else None)

        xs = {name: plan.inputs for name, plan in plans.items()}, steps.mask, steps.reset
        state, (y, records) = lax.scan(body, state, xs, reverse=reverse)
        return y, state, records

    return with_best_schedule(run, cell, state, steps.x)


@functools.partial(loop.defjvp, symbolic_zeros=True)
def _loop_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (cell, state, steps), (d_cell, d_state, d_steps) = primals, tangents
    y, last_state, records = _scan(reverse, cell, state, steps, record=True)

    def sums(maps: dict[str, Affine], steps: Steps) -> dict[str, Array]:
        return {
            name: evaluate(affine, steps.x, steps.aux, records.operands[name])
            for name, affine in maps.items()
        }

    # How the sums move at every step, were the operands v to stay as recorded.
    d_sums = tangent_of(sums, (cell.maps, steps), (d_cell.maps, d_steps))
    d_state = tangent_of(lambda state: state, (state,), (d_state,))

    # Under checkpoint, reverse mode recomputes the gates from the sums and stores no more.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def body(d_state: State, step: Any) -> tuple[State, Array]:
        seen, d_sums, mask, reset = step

        def replay(state: State, sums: dict[str, Array], vectors: Any) -> tuple[Array, State]:
            def apply(name: str, v: Array | None = None) -> Array:
                if v is None:
                    return sums[name]
                return _add_tangent(sums[name], cell.maps[name].recurrent(v))

            return _advance(dataclasses.replace(cell, vectors=vectors), apply, state, mask, reset)

        primals = seen.state, seen.sums, cell.vectors
        dy, d_state = tangent_of(replay, primals, (d_state, d_sums, d_cell.vectors))
        return d_state, dy

    xs = records, d_sums, steps.mask, steps.reset
    d_state, dy = lax.scan(body, d_state, xs, reverse=reverse)
    return (y, last_state), (dy, d_state)


@jax.custom_jvp
def _add_tangent(recorded: Array, term: Array) -> Array:
    """Adds the tangent of a term whose value `recorded` holds already."""
    return recorded


@_add_tangent.defjvp
def _add_tangent_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[0], tangents[0] + tangents[1]
