"""Rules for loops and branches. `while` has none, since `lowering` turns it into a WHILE."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from nnjax._base.types import AnyArray, PyTree
from nnjax._jaxpr.equations import bytes_in, holds, scan_layout
from nnjax._loop.ahead import in_chunks
from nnjax._loop.definition import definition
from nnjax._loop.loop import Loop
from nnjax.tflite._export.builtin import Rule, Site, Unsupported, is_constant
from nnjax.tflite._export.rules.indexing import take, update_slice
from nnjax.tflite._export.sizes import is_open

# LiteRT copies a loop's stacked outputs at each step, which takes quadratic time. If they have more
# bytes than this, the loop is split into two nested ones, so that most copies are of one chunk.
_MAX_STACKED_BYTES = 2**17

# Takes the carry and the step's number. Returns the next carry and the step's outputs.
_StepFunction = Callable[[PyTree, Any], tuple[PyTree, PyTree]]


def _scan(
    site: Site, *operands: AnyArray, jaxpr: ClosedJaxpr, length: int, reverse: bool
) -> list[Array | None]:
    """Writes a scan as a `while_loop` with a counter, and stacks only the outputs that are read."""
    start, carried = scan_layout(jaxpr, operands, site.results)
    fixed = operands[:start]
    carry = operands[start : start + carried]
    xs = operands[start + carried :]
    stacked = {i: y for i, y in enumerate(site.results) if i >= carried and site.used[i]}

    def step(carry: PyTree, t: Array) -> tuple[PyTree, PyTree]:
        rows = (x[0] if length == 1 else take(x, t) for x in xs)
        results = jaxpr_as_fun(jaxpr)(*fixed, *carry, *rows)
        return tuple(results[:carried]), {i: results[i] for i in stacked}

    run = _loop_in_chunks if _is_long(length, stacked.values()) else _loop
    carry, ys = run(step, length, reverse, carry)
    return [*carry, *(ys.get(i) for i in range(carried, len(site.results)))]


def _row_scan(site: Site, *operands: Any, body: Jaxpr, loop: Loop) -> Sequence[Array]:
    """Exports nnjax's loop primitive by its definition in plain JAX.

    That is usually a scan, which `_scan` splits into chunks if it is long. A loop that can stop
    early is defined by a `while_loop`, so it is split here.
    """
    given = loop.split(operands)
    steps = loop.counts(given.mask)[0]
    if not (loop.stops and _is_long(steps, site.results[loop.carry :])):
        return definition(body, loop, given)
    run = functools.partial(definition, body)
    return in_chunks(run, loop.read(body), loop, given, math.isqrt(steps))


def _is_long(length: int, stacked: Iterable[Any]) -> bool:
    """Returns whether a loop with these stacked outputs should be split into two nested loops."""
    size = bytes_in(stacked)
    return not is_open(length, size) and length > 16 and size > _MAX_STACKED_BYTES


def _loop(step: _StepFunction, length: int, reverse: bool, carry: PyTree) -> tuple[PyTree, PyTree]:
    """Runs `step(carry, t)` for each t in a `while_loop`. Returns the carry and stacked outputs."""
    if length == 1:
        carry, rows = step(carry, np.int32(0))
        return carry, jax.tree.map(lambda row: row[None], rows)
    rows = jax.eval_shape(step, carry, np.int32(0))[1]
    ys = jax.tree.map(lambda row: jnp.zeros((length, *row.shape), row.dtype), rows)

    def advance(state: PyTree) -> PyTree:
        count, carry, ys = state
        t = length - 1 - count if reverse else count
        carry, rows = step(carry, t)

        def written(y: Array, row: Array) -> Array:
            return update_slice(y, row[None], t * (np.arange(y.ndim) == 0).astype(np.int32))

        return count + 1, carry, jax.tree.map(written, ys, rows)

    if length == 0:
        return carry, ys
    return lax.while_loop(lambda state: state[0] < length, advance, (np.int32(0), carry, ys))[1:]


def _loop_in_chunks(
    step: _StepFunction, length: int, reverse: bool, carry: PyTree
) -> tuple[PyTree, PyTree]:
    """Computes the same as `_loop` by two nested loops, of about `sqrt(length)` steps each.

    The last chunk may reach past the end. Its extra steps leave the carry unchanged, and their
    outputs are dropped.
    """
    size = math.isqrt(length)

    def chunk(carry: PyTree, number: Array) -> tuple[PyTree, PyTree]:
        def guarded(carry: PyTree, offset: Array) -> tuple[PyTree, PyTree]:
            t = number * size + offset
            after, rows = step(carry, jnp.minimum(t, length - 1))
            return jax.tree.map(functools.partial(jnp.where, t < length), after, carry), rows

        return _loop(guarded, size, reverse, carry)

    carry, ys = _loop(chunk, -(-length // size), reverse, carry)
    return carry, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[:length], ys)


def _cond(
    _: Site, index: AnyArray, *operands: AnyArray, branches: Sequence[ClosedJaxpr]
) -> list[Array]:
    """Runs every branch and selects among the results, as JAX does under `vmap`.

    LiteRT's IF is not used, because it corrupts memory if a branch returns a constant.
    """
    if is_constant(index):
        return jaxpr_as_fun(branches[int(index)])(*operands)
    if any(holds(branch.eqns, {"while"}) for branch in branches):
        raise Unsupported("around a while_loop, which might never end where it is not chosen")
    results = (jaxpr_as_fun(branch)(*operands) for branch in branches)
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _platform_index(_: Site, *, platforms: Sequence[Sequence[str] | None]) -> np.ndarray:
    """Chooses the default branch of `lax.platform_dependent`."""
    if None not in platforms:
        raise Unsupported("without a default branch")
    return np.array(platforms.index(None), np.int32)


RULES: dict[str, Rule] = {
    "scan": _scan,
    "row_scan": _row_scan,
    "cond": _cond,
    "platform_index": _platform_index,
}
