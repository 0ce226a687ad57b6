"""Loops and branches. `lowering` itself turns `while` into TFLite's WHILE."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from nnjax._jaxpr.equations import bytes_in, holds, scan_layout
from nnjax._loop.ahead import in_chunks
from nnjax._loop.definition import definition
from nnjax._loop.loop import Loop
from nnjax.tflite._export.builtin import Rule, Site, Unsupported, is_constant
from nnjax.tflite._export.rules.indexing import take, update_slice
from nnjax.tflite._export.sizes import is_open

# LiteRT copies a loop's stacked outputs at each step. Above this many bytes, two loops are nested.
_MAX_STACKED_BYTES = 2**17


def _scan(site: Site, *operands: Any, jaxpr: Any, length: int, reverse: bool) -> Any:
    """A counted loop, which stacks only the outputs that are read."""
    start, carried = scan_layout(jaxpr, operands, site.results)
    fixed, carry, xs = (
        operands[:start],
        operands[start : start + carried],
        operands[start + carried :],
    )
    stacked = {i: y for i, y in enumerate(site.results) if i >= carried and site.used[i]}

    def step(carry: Any, t: Array) -> Any:
        rows = (x[0] if length == 1 else take(x, t) for x in xs)
        results = jaxpr_as_fun(jaxpr)(*fixed, *carry, *rows)
        return tuple(results[:carried]), {i: results[i] for i in stacked}

    run = _loop_in_chunks if _is_long(length, stacked.values()) else _loop
    carry, ys = run(step, length, reverse, carry)
    return [*carry, *(ys.get(i) for i in range(carried, len(site.results)))]


def _row_scan(site: Site, *operands: Any, body: Any, loop: Loop) -> Any:
    """Its definition. A loop that stops is a `while_loop` there, and so is nested here."""
    given = loop.split(operands)
    steps = loop.counts(given.mask)[0]
    if not (loop.stops and _is_long(steps, site.results[loop.carry :])):
        return definition(body, loop, given)
    run = functools.partial(definition, body)
    return in_chunks(run, loop.read(body), loop, given, math.isqrt(steps))


def _is_long(length: int, stacked: Iterable[Any]) -> bool:
    size = bytes_in(stacked)
    return not is_open(length, size) and length > 16 and size > _MAX_STACKED_BYTES


def _loop(step: Callable[..., Any], length: int, reverse: bool, carry: Any) -> Any:
    """Runs `step(carry, t)` for each t in a `while_loop`, and stacks the outputs."""
    if length == 1:
        carry, rows = step(carry, np.int32(0))
        return carry, jax.tree.map(lambda row: row[None], rows)
    rows = jax.eval_shape(step, carry, np.int32(0))[1]
    ys = jax.tree.map(lambda row: jnp.zeros((length, *row.shape), row.dtype), rows)

    def advance(state: Any) -> Any:
        count, carry, ys = state
        t = length - 1 - count if reverse else count
        carry, rows = step(carry, t)

        def written(y: Array, row: Array) -> Array:
            return update_slice(y, row[None], t * (np.arange(y.ndim) == 0).astype(np.int32))

        return count + 1, carry, jax.tree.map(written, ys, rows)

    if length == 0:
        return carry, ys
    return lax.while_loop(lambda state: state[0] < length, advance, (np.int32(0), carry, ys))[1:]


def _loop_in_chunks(step: Callable[..., Any], length: int, reverse: bool, carry: Any) -> Any:
    """`_loop` as two nested ones, each of which stacks about the square root of `length`."""
    size = math.isqrt(length)

    def chunk(carry: Any, number: Array) -> Any:
        def guarded(carry: Any, offset: Array) -> Any:
            t = number * size + offset
            after, rows = step(carry, jnp.minimum(t, length - 1))
            return jax.tree.map(functools.partial(jnp.where, t < length), after, carry), rows

        return _loop(guarded, size, reverse, carry)

    carry, ys = _loop(chunk, -(-length // size), reverse, carry)
    return carry, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[:length], ys)


def _cond(_: Site, index: Any, *operands: Any, branches: Sequence[Any]) -> Any:
    """Runs every branch, as under `vmap`. LiteRT's IF corrupts memory if one returns a constant."""
    if is_constant(index):
        return jaxpr_as_fun(branches[int(index)])(*operands)
    if any(holds(branch.eqns, {"while"}) for branch in branches):
        raise Unsupported("around a while_loop, which might never end where it is not chosen")
    results = (jaxpr_as_fun(branch)(*operands) for branch in branches)
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _platform_index(_: Site, *, platforms: Sequence[Any]) -> np.ndarray:
    if None not in platforms:
        raise Unsupported("without a default branch")
    return np.array(platforms.index(None), np.int32)


RULES: dict[str, Rule] = {
    "scan": _scan,
    "row_scan": _row_scan,
    "cond": _cond,
    "platform_index": _platform_index,
}
