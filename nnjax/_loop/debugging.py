"""Letting `disable_jit`, `jax_debug_nans` and `checkify` see into a loop."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.placement import runs_on_cpu
from nnjax._base.source import user_line
from nnjax._jaxpr.equations import Equation, holds
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._loop.definition import differentiable_definition
from nnjax._loop.loop import Loop, Operands

Row = tuple[int, ...]  # an index along the batch axes


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def step_by_step(
    step: Callable[[Row, Any, Any], tuple[Any, Any]], loop: Loop, mask: Any, carry: Any, xs: Any
) -> tuple[Any, Any] | None:
    """A Python loop that calls `step(row, carry, x)` for each step that is taken.

    It returns None if no step is taken, or if traced values decide which ones are.
    """
    if isinstance(mask, jax.core.Tracer):
        return None
    axis = loop.time_axis(mask)
    taken = np.moveaxis(np.asarray(mask) | (not loop.masked), axis, 0)
    steps, *batch = taken.shape
    rows = list(np.ndindex(*batch))
    states, found = {row: _at(carry, row) for row in rows}, {}
    for t in range(steps)[:: -1 if loop.reverse else 1]:
        for row in filter(taken[t].__getitem__, rows):
            has_stopped = loop.stops and jax.tree.leaves(states[row])[0]
            if isinstance(has_stopped, jax.core.Tracer):
                return None
            if has_stopped:
                continue
            index = *row[:axis], t, *row[axis:]
            try:
                states[row], found[index] = step(row, states[row], _at(xs, index))
            except FloatingPointError as error:
                error.add_note(f"nnjax was at step {t}" + (f" of row {list(row)}." if row else "."))
                raise
    if not found:
        return None
    zeros = jax.tree.map(jnp.zeros_like, next(iter(found.values())))
    ys = [found.get(index, zeros) for index in np.ndindex(*mask.shape)]
    return _stacked([*states.values()], tuple(batch)), _stacked(ys, mask.shape)


def find_nan(body: Any, loop: Loop, operands: Operands) -> list[Array]:
    """Runs a loop so that `jax_debug_nans` stops at the primitive that makes the first NaN."""
    step, (mask, consts, row_consts, carry, xs) = loop.read(body), operands

    def apply(equation: Equation, *operands: Array) -> Any:
        try:
            return bind(equation, *operands)
        except FloatingPointError as error:
            if line := user_line(equation.source):
                error.add_note(f"It comes from {line}, or from the derivative of that line.")
            raise

    @jax.jit  # JAX runs it again, one primitive at a time, only for the step that fails
    def run(*inputs: Array) -> list[Array]:
        return interpret(step.equations, step.results, assign(step.inputs, inputs), apply)

    def one_step(row: Row, carry: list[Array], xs: list[Array]) -> tuple[Any, Any]:
        fixed = []
        for i, a in enumerate(consts + row_consts):
            member = tuple(at for at, flags in zip(row, loop.members, strict=False) if flags[i])
            fixed.append(_at(a, member + (row[len(loop.members) :] if i >= loop.consts else ())))
        results = run(*fixed, *carry, *xs)
        return results[: loop.carry], results[loop.carry :]

    # Slices of NumPy's arrays are quick, and are not checked for NaN.
    consts, row_consts, carry, xs = jax.tree.map(_on_host, (consts, row_consts, carry, xs))
    found = step_by_step(one_step, loop, mask, carry, xs)
    return jax.tree.leaves(found) if found else differentiable_definition(body, loop, operands)


def show_to_checkify(body: Any, loop: Loop, operands: Operands) -> None:
    """Adds the loop to the jaxpr once more, as a `lax.scan` whose results nothing reads.

    JAX has no public way to give a primitive a rule for `checkify`. But that checks dead code
    too, and so finds the errors here. Otherwise JAX drops the copy before it compiles.
    """
    # With side effects the loop is a scan already, and `checkify` refuses a `while` over rows.
    is_staging = runs_on_cpu() is None
    if is_staging and not body.effects and not holds(body.eqns, {"while"}):

        @jax.jit
        def for_checkify(operands: Operands) -> None:
            differentiable_definition(body, loop, operands)

        # The kernel may run a step that JAX cannot map over rows. If not, lowering raises again.
        with contextlib.suppress(Exception):
            for_checkify(lax.stop_gradient(operands))


def _on_host(a: Array) -> Any:
    return np.asarray(a) if isinstance(a.dtype, np.dtype) else a


def _at(tree: Any, index: Row) -> Any:
    return jax.tree.map(lambda a: a[index], tree) if index else tree


def _stacked(trees: list[Any], shape: Row) -> Any:
    return jax.tree.map(lambda *a: jnp.stack(a).reshape(*shape, *a[0].shape), *trees)
