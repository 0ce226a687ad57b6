"""Two ways to run a loop a chunk of steps at a time: by reshaping its xs, or by slicing them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import Shaped
from nnjax._loop import stopping
from nnjax._loop.loop import Loop
from nnjax._loop.rows import zeros_for_rows

# Runs one chunk: (loop, mask, carry, xs) -> (carry, ys).
Chunk = Callable[[Loop, Array, PyTree, PyTree], tuple[PyTree, list[Array]]]

_SMALLEST_SHARE = 8  # a chunk may shrink by up to this factor, so that its size divides T


def by_reshaping(
    f: Chunk, size: int, loop: Loop, mask: Array, carry: PyTree, xs: PyTree
) -> tuple[PyTree, list[Array]]:
    """Scans `f` over the xs as `[chunks, size, ...]`, and returns the last carry and the ys.

    If the size does not divide T, it pads a copy of the xs, and masks the extra steps.
    """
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

    def advance(carry: PyTree, chunk: tuple[Array, PyTree]) -> tuple[PyTree, list[Array]]:
        return f(inner, chunk[0], carry, chunk[1])

    carry, ys = lax.scan(advance, carry, jax.tree.map(cut, (mask, xs)), reverse=loop.reverse)
    return carry, [*map(join, ys)]


def in_place(
    f: Chunk,
    size: int,
    loop: Loop,
    mask: Array,
    carry: PyTree,
    xs: PyTree,
    y_types: Sequence[Shaped],
    *,
    ends_early: bool = False,
) -> tuple[PyTree, list[Array]]:
    """Runs `f` on slices of the xs and updates the ys in place, so that it copies neither whole.

    In reverse mode, the cotangent of the xs takes a pass over all of them for each chunk. With
    `ends_early`, a loop that stops skips the chunks after its end. That takes a `while_loop`, which
    has no gradient.
    """
    axis = loop.time_axis(mask)
    steps = mask.shape[axis]
    if size == steps:
        return f(loop, mask, carry, xs)
    chunks = -(-steps // size)
    size = -(-steps // chunks)
    # All chunks have one size, so the first two may overlap. The first masks the steps they share.
    overlap = chunks * size - steps
    inner = dataclasses.replace(loop, is_chunk=True, masked=loop.masked or overlap > 0)

    def steps_before(number: Array) -> Array:
        return jnp.maximum(number * size - overlap, 0) if overlap else number * size

    def advance(number: Array, carried: tuple[PyTree, list[Array]]) -> tuple[PyTree, list[Array]]:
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
    f: Chunk,
    most: int,
    loop: Loop,
    mask: Array,
    carry: PyTree,
    xs: PyTree,
    y_types: Sequence[Shaped],
) -> tuple[PyTree, list[Array]]:
    """Runs chunks of at most `most` steps: `by_reshaping` if a size divides T, else `in_place`."""
    steps = loop.counts(mask)[0]
    for size in range(most, most // _SMALLEST_SHARE, -1):
        if steps % size == 0:
            return by_reshaping(f, size, loop, mask, carry, xs)
    return in_place(f, most, loop, mask, carry, xs, y_types)
