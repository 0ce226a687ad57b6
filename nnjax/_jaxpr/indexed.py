"""`gather` and `scatter` in terms of simpler primitives.

Both work on windows: the slices of the operand that the indices point at. Each window becomes a
`dynamic_slice` or a `dynamic_update_slice`, in a scan if there are several. A gather of narrow
windows instead becomes a look-up, which reads single elements of the flattened operand.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import Shaped

Combine = Callable[[Array, Array], Array]  # (old value, update) -> new value
# Where the windows start along each indexed axis of the operand. On other axes they start at zero.
Starts = dict[int, Array]

MODES = {"CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"}
COMBINERS: dict[str, Combine] = {
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
    "scatter-max": lax.max,
    "scatter-min": lax.min,
}

_LOOK_UP = lax.GatherDimensionNumbers((), (0,), (0,))
_NARROW = 4  # a window of fewer elements is quicker to read one element at a time


def is_look_up(dimension_numbers: lax.GatherDimensionNumbers, slice_sizes: Sequence[int]) -> bool:
    """Whether a `gather` takes single entries of a vector."""
    indexed = dimension_numbers.collapsed_slice_dims, dimension_numbers.start_index_map
    return slice_sizes == (1,) and indexed == ((0,), (0,))


def gather(
    result: Shaped,
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: ArrayLike | None,
) -> Array:
    """Computes `lax.gather` by slices or by a look-up. `result` gives the result's shape."""
    if not result.size:
        return jnp.zeros(result.shape, x.dtype)
    numbers = dimension_numbers
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts, inside = _starts(x.shape, slice_sizes, indices, numbers.start_index_map, [*batching])
    count = math.prod(indices.shape[:-1])
    if count > 1 and math.prod(slice_sizes) < _NARROW and x.size < 2**31:
        found = _looked_up(x, starts, count, slice_sizes)
    else:
        found = _in_turn(lambda _, at: ((), _window(x, at, slice_sizes)), (), starts, count)[1]
    if mode.name == "FILL_OR_DROP":
        found = found.reshape(count, -1)
        found = jnp.where(inside[:, None], found, np.array(fill_value).astype(x.dtype))
    order = [*(a for a in range(result.ndim) if a not in numbers.offset_dims), *numbers.offset_dims]
    return found.reshape([result.shape[axis] for axis in order]).transpose(np.argsort(order))


def scatter(
    combine: Combine,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
    """Computes a scatter one window at a time, in the order of the indices, as XLA's CPU does."""
    if not updates.size or not x.size:
        return x
    starts, inside, windows = scattered(x.shape, indices, updates, dimension_numbers)

    def write(x: Array, entry: tuple[Starts, Array, Array]) -> tuple[Array, tuple[()]]:
        at, inside, update = entry
        old = _window(x, at, update.shape)
        new = combine(old, update)
        if mode.name != "CLIP":
            new = jnp.where(inside, new, old)
        return lax.dynamic_update_slice(x, new, _corner(x, at), allow_negative_indices=False), ()

    return _in_turn(write, x, (starts, inside, windows), len(windows))[0]


def scattered(
    shape: Sequence[int], indices: Array, updates: Array, numbers: lax.ScatterDimensionNumbers
) -> tuple[Starts, Array, Array]:
    """Splits a scatter into its windows, for an operand of this `shape`.

    Returns their clamped starts, whether each was in bounds, and their updates. All three have one
    entry for each window along their first axis.
    """
    window = window_of(len(shape), updates.shape, numbers)
    last_axes = range(indices.ndim - 1, updates.ndim)
    windows = jnp.moveaxis(updates, numbers.update_window_dims, last_axes).reshape(-1, *window)
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    return *_starts(shape, window, indices, numbers.scatter_dims_to_operand_dims, [*pairs]), windows


def window_of(rank: int, updates: Sequence[int], numbers: lax.ScatterDimensionNumbers) -> list[int]:
    """Returns the shape of a scatter's windows, given the operand's rank and the updates' shape."""
    single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    sizes = (updates[axis] for axis in numbers.update_window_dims)
    return [1 if axis in single else next(sizes) for axis in range(rank)]


def combiner(update_jaxpr: Jaxpr | None) -> Combine:
    """Returns the `Combine` for the `update_jaxpr` of a plain `scatter`.

    For `x.at[i].apply(f)` that is a jaxpr of two scalars, and for `x.at[i].set(y)` it is None.
    """

    def combine(old: Array, update: Array) -> Array:
        if update_jaxpr is None:
            return update
        if old.ndim:
            return jax.vmap(combine)(old, update)
        return jax.core.eval_jaxpr(update_jaxpr, (), old, update)[0]

    return combine


def _set_or_apply(
    *operands: Array,
    update_jaxpr: Jaxpr | None,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
) -> Array:
    combine = combiner(update_jaxpr)
    return scatter(combine, *operands, dimension_numbers=dimension_numbers, mode=mode)


SCATTERS: dict[str, Callable[..., Array]] = {
    "scatter": _set_or_apply,
    **{name: functools.partial(scatter, combine) for name, combine in COMBINERS.items()},
}


def _starts(
    shape: Sequence[int],
    window: Sequence[int],
    indices: Array,
    indexed: Sequence[int],
    batching: Sequence[tuple[int, int]],
) -> tuple[Starts, Array]:
    """Returns each window's start, clamped to the operand, and whether it needed no clamping.

    `indexed` lists the operand's axes that the indices refer to. `batching` pairs the operand's
    batch axes with those of the indices.
    """
    batch, starts, flags = indices.shape[:-1], {}, []
    for i, axis in enumerate(indexed):
        given, last = indices[..., i].ravel(), shape[axis] - window[axis]
        if isinstance(last, int):
            last = min(last, np.iinfo(given.dtype).max)
        clamped = lax.clamp(np.zeros((), given.dtype), given, jnp.asarray(last, given.dtype))
        starts[axis] = clamped.astype(np.int32)
        flags.append(clamped == given)
    starts |= {axis: lax.broadcasted_iota(np.int32, batch, own).ravel() for axis, own in batching}
    return starts, functools.reduce(lax.bitwise_and, flags or [jnp.ones(math.prod(batch), bool)])


def _in_turn(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, xs: PyTree, count: int
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan`, but a single iteration needs no loop, and its ys are not stacked."""
    if count == 1:
        return f(carry, jax.tree.map(lambda a: a[0], xs))
    return lax.scan(f, carry, xs, count)


def _corner(x: Array, starts: Starts) -> list[ArrayLike]:
    return [starts.get(axis, np.int32(0)) for axis in range(x.ndim)]


def _window(x: Array, starts: Starts, sizes: Sequence[int]) -> Array:
    return lax.dynamic_slice(x, _corner(x, starts), sizes, allow_negative_indices=False)


def _looked_up(x: Array, starts: Starts, count: int, window: Sequence[int]) -> Array:
    """Reads the windows by one look-up in the flattened x, as `[count, elements per window]`."""
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    corners = sum((starts[a] * np.int32(strides[a]) for a in starts), jnp.zeros(count, np.int32))
    offsets = np.ravel_multi_index(tuple(np.indices(window)), x.shape).astype(np.int32).ravel()
    # With the windows on the last axis, a kernel vectorizes across them.
    places = corners[None] + offsets[:, None] if len(offsets) > 1 else corners[None]
    return lax.gather(x.ravel(), places[..., None], _LOOK_UP, (1,), mode="clip").T
