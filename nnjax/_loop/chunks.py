"""Two ways to run a loop over time a chunk of steps at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._loop import stopping
from nnjax._loop.loop import Loop
from nnjax._loop.rows import zeros_for_rows

# (loop, mask, carry, xs) -> (carry, ys). The carry and the xs are pytrees, and the ys a list.
Chunk = Callable[[Loop, Array, Any, Any], tuple[Any, list[Array]]]

_SMALLEST_SHARE = 8  # a chunk may shrink to this fraction of its room, in order to divide T


def by_reshaping(f: Chunk, size: int, loop: Loop, mask: Array, carry: Any, xs: Any) -> Any:
    """Scans the xs as `[chunks, size, ...]`. If the size does not divide T, it pads a copy."""
    axis = loop.time_axis(mask)
    steps = mask.shape[axis]
    size = max(1, min(size, steps))
    chunks = -(-steps // size)
    padding = chunks * size - steps
    masked = loop.masked or padding > 0
    inner = dataclasses.replace(loop, time_major=True, is_chunk=True, masked=masked)

    def cut(a: Array) -> Array:
        a = jnp.moveaxis(a, axis, 0)
        if padding:
            a = jnp.concatenate([a, jnp.zeros_like(a[:padding])])
        return a.reshape(chunks, size, *a.shape[1:])

    def join(y: Array) -> Array:
        return jnp.moveaxis(y.reshape(chunks * size, *y.shape[2:])[:steps], 0, axis)

    def advance(carry: Any, chunk: tuple[Array, Any]) -> tuple[Any, Any]:
        return f(inner, chunk[0], carry, chunk[1])

    carry, ys = lax.scan(advance, carry, jax.tree.map(cut, (mask, xs)), reverse=loop.reverse)
    return carry, [*map(join, ys)]


def in_place(
    f: Chunk,
    size: int,
    loop: Loop,
    mask: Array,
    carry: Any,
    xs: Any,
    y_types: Sequence[Any],
    *,
    ends_early: bool = False,
) -> Any:
    """Slices the xs and updates the ys, so that it never copies all of either.

    The gradient of the xs takes a pass over all of them for each chunk. With `ends_early`, a loop
    that stops leaves out the chunks after its end, and then has no gradient.
    """
    axis = loop.time_axis(mask)
    steps = mask.shape[axis]
    if size == steps:
        return f(loop, mask, carry, xs)
    chunks = -(-steps // size)
    size = -(-steps // chunks)
    # The first chunk excludes the last few of its steps, which the second chunk takes.
    overlap = chunks * size - steps
    inner = dataclasses.replace(loop, is_chunk=True, masked=loop.masked or overlap > 0)

    def steps_before(number: Array) -> Array:
        return jnp.maximum(number * size - overlap, 0) if overlap else number * size

    def advance(number: Array, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        done = steps_before(number)
        start = steps - size - done if loop.reverse else done
        included, part = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, size, axis), (mask, xs)
        )
        if overlap:
            times = lax.broadcasted_iota(jnp.int32, included.shape, axis)
            new = times >= overlap if loop.reverse else times < size - overlap
            included = (included | (not loop.masked)) & (new | (number > 0))
        carry, ys = f(inner, included, carried[0], part)
        pairs = zip(carried[1], ys, strict=True)
        return carry, [lax.dynamic_update_slice_in_dim(a, y, start, axis) for a, y in pairs]

    first = carry, zeros_for_rows(y_types, mask)
    if not (ends_early and loop.stops):
        return lax.fori_loop(0, chunks, advance, first)
    goes_on = stopping.goes_on(loop, mask)
    return lax.while_loop(
        lambda turn: (turn[0] < chunks) & goes_on(steps_before(turn[0]), turn[1][0]),
        lambda turn: (turn[0] + 1, advance(*turn)),
        (jnp.int32(0), first),
    )[1]


def in_either_way(
    f: Chunk, most: int, loop: Loop, mask: Array, carry: Any, xs: Any, y_types: Sequence[Any]
) -> Any:
    """Takes at most `most` steps at a time, by reshaping if that needs no padding."""
    steps = loop.counts(mask)[0]
    for size in range(most, most // _SMALLEST_SHARE, -1):
        if steps % size == 0:
            return by_reshaping(f, size, loop, mask, carry, xs)
    return in_place(f, most, loop, mask, carry, xs, y_types)
