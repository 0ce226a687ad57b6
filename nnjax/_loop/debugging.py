"""Letting `disable_jit`, `jax_debug_nans` and `checkify` see into a loop."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr

from nnjax._base.placement import runs_on_cpu
from nnjax._base.source import user_line
from nnjax._base.types import AnyArray, PyTree
from nnjax._jaxpr.equations import Equation, holds
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._loop.definition import differentiable_definition
from nnjax._loop.loop import CarryAndYs, Loop, Operands

Row = tuple[int, ...]  # an index along the batch axes


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def is_looking_for_nan() -> bool:
    """Whether `jax_debug_nans` checks each primitive as it runs, which it cannot do in a scan."""
    return jax.config.jax_debug_nans and runs_on_cpu() is not None  # type: ignore[attr-defined]


def step_by_step(
    step: Callable[[Row, PyTree, PyTree], tuple[PyTree, PyTree]],
    loop: Loop,
    mask: AnyArray,
    carry: PyTree,
    xs: PyTree,
) -> tuple[PyTree, PyTree] | None:
    """Runs the loop in Python, with a call of `step(row, carry, x)` for each step of each row.

    Excluded steps are skipped. Returns the last carry and the ys, or None if no step is taken, or
    if traced values decide which ones are.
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


def find_nan(body: Jaxpr, loop: Loop, operands: Operands) -> list[Array]:
    """Runs a loop so that `jax_debug_nans` stops at the primitive that makes the first NaN."""
    mask, consts, row_consts, carry, xs = operands
    step = loop.read(body)

    def apply(equation: Equation, *operands: Array) -> Sequence[Array]:
        try:
            return bind(equation, *operands)
        except FloatingPointError as error:
            if line := user_line(equation.source):
                error.add_note(f"It comes from {line}, or from the derivative of that line.")
            raise

    @jax.jit  # JAX runs it again, one primitive at a time, only for the step that fails
    def run(*inputs: Array) -> list[Array]:
        return interpret(step.equations, step.results, assign(step.inputs, inputs), apply)

    def one_step(row: Row, carry: list[Array], xs: list[Array]) -> CarryAndYs:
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


def show_to_checkify(body: Jaxpr, loop: Loop, operands: Operands) -> None:
    """Adds the loop to the jaxpr once more, as a `lax.scan` whose results nothing reads.

    JAX has no public way to give a primitive a rule for `checkify`. But `checkify` instruments dead
    code too, and so finds the errors in this copy. Without it, JAX drops the copy before it
    compiles.
    """
    # With side effects the loop is a scan already, and `checkify` refuses a `while` over rows.
    is_staging = runs_on_cpu() is None
    if is_staging and not body.effects and not holds(body.eqns, {"while"}):

        @jax.jit
        def for_checkify(operands: Operands) -> None:
            differentiable_definition(body, loop, operands)

        # The kernel can run some steps that JAX cannot vmap, so an error here is not fatal. If it
        # is a real one, lowering raises it again.
        with contextlib.suppress(Exception):
            for_checkify(lax.stop_gradient(operands))


def _on_host(a: Array) -> AnyArray:
    return np.asarray(a) if isinstance(a.dtype, np.dtype) else a


def _at(tree: PyTree, index: Row) -> PyTree:
    return jax.tree.map(lambda a: a[index], tree) if index else tree


def _stacked(trees: list[PyTree], shape: Row) -> PyTree:
    return jax.tree.map(lambda *a: jnp.stack(a).reshape(*shape, *a[0].shape), *trees)
