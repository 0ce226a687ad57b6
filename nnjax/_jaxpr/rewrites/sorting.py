"""`sort` and `top_k` as loops of element-wise operations and reductions.

Both turn the keys into integers of the same order, find the indices, and then gather the values. So
the values keep their exact bits, including the sign of a zero and the payload of a NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._base.placement import varying_like
from nnjax._jaxpr.rewrites.axes import over_leading_axes

_LAST = np.int32(np.iinfo(np.int32).max)  # an index that comes after every real one
_SHORT = 256  # `top_k` searches all of a row of up to this length in each round


def total_order(x: Array) -> Array:
    """Returns integers that compare as x does in IEEE 754's total order: -NaN < -0 < 0 < NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.int8) if x.dtype == bool else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def in_total_order(compare: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return compare(total_order(a), total_order(b))


def sort(*operands: Array, dimension: int, num_keys: int) -> list[Array]:
    """Sorts stably. As in JAX, the two zeros are equal, and all NaNs are equal and come last."""
    if operands[0].shape[dimension] < 2:
        return list(operands)
    keys = [key for x in operands[:num_keys] for key in _sort_keys(x)]
    order = _sorted_indices(keys, dimension)
    return [_taken(x, order, dimension) for x in operands]


def top_k(x: Array, *, k: int, axis: int = -1) -> list[Array]:
    """Returns the k largest values and their indices, by sorting or by k rounds of search.

    As in JAX, floats are compared in the total order, and the first of equal values comes first.
    """
    axis %= x.ndim
    keys, size = total_order(x), x.shape[axis]
    if size > 1 and is_quicker_to_sort(size, k):
        indices = lax.slice_in_dim(_sorted_indices([~keys], axis), 0, k, axis=axis)
    else:
        search = functools.partial(_search if size <= _SHORT else _search_blocks, k=k)
        indices = over_leading_axes(search, 1, keys.swapaxes(axis, -1)).swapaxes(axis, -1)
    return [_taken(x, indices, axis), indices]


def is_quicker_to_sort(size: int, k: int) -> bool:
    """Whether sorting `size` elements is estimated to be faster than k rounds of search.

    The cost is the number of elements touched, and a reduction's latency counts as 200 elements.
    """
    each_round = 400 + (size if size <= _SHORT else 600 + 3 * _block_size(size))
    return len(_passes(size)) * (200 + 2 * size) < size + k * each_round


def _sort_keys(x: Array) -> list[Array]:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return _sort_keys(x.real) + _sort_keys(x.imag)
    keys = total_order(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        keys = jnp.where(x != x, np.iinfo(keys.dtype).max, jnp.where(x == 0, 0, keys))
    return [keys]


def _taken(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(
        x, indices, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _passes(size: int) -> list[tuple[int, int, int]]:
    """Returns the passes of Batcher's merge exchange, a sorting network for any size.

    The pass `(bit, value, distance)` orders elements i and `i + distance` if `i & bit == value`.
    This is Knuth's algorithm 5.2.2 M.
    """
    bits = [1 << power for power in reversed(range((size - 1).bit_length()))]
    passes = []
    for bit in bits:
        passes.append((bit, 0, bit))
        passes += [(bit, bit, higher - bit) for higher in bits if higher > bit]
    return passes


def _sorted_indices(keys: Sequence[Array], axis: int) -> Array:
    """Returns the indices that sort the integer `keys` lexicographically along an axis.

    The indices themselves are the last key, which makes the sort stable. In a pass, each element is
    compared with the one at a fixed distance before or after it, so the pass reads two shifted
    slices and needs no gather. The arrays are padded with extreme values, which never swap with an
    element.
    """
    shape, size = keys[0].shape, keys[0].shape[axis]
    positions = lax.broadcasted_iota(np.int32, shape, axis)
    passes = np.array(_passes(size), np.int32).reshape(-1, 3)
    margin = int(passes[:, 2].max(initial=0))

    def with_margins(x: Array) -> Array:
        limits, side = np.iinfo(x.dtype), (*shape[:axis], margin, *shape[axis + 1 :])
        low, high = (lax.full(side, np.array(end, x.dtype)) for end in (limits.min, limits.max))
        return lax.concatenate([low, x, high], axis)

    def middle(x: Array) -> Array:
        return lax.slice_in_dim(x, margin, margin + size, axis=axis)

    def part(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)

    def exchange(sources: list[Array], targets: list[Array], now: Sequence[Array]) -> list[Array]:
        bit, value, distance = now
        after, before = ([part(x, margin + by) for x in sources] for by in (distance, -distance))
        is_lower, own = (positions & bit) == value, [*map(middle, sources)]
        other = [lax.select(is_lower, *sides) for sides in zip(after, before, strict=True)]
        swaps = _precedes(other, own) == is_lower
        return [
            lax.dynamic_update_slice_in_dim(
                x, lax.select(swaps, theirs, ours), margin, axis, allow_negative_indices=False
            )
            for x, theirs, ours in zip(targets, other, own, strict=True)
        ]

    def there_and_back(
        both: tuple[list[Array], list[Array]], now: Sequence[Sequence[Array]]
    ) -> tuple[tuple[list[Array], list[Array]], None]:
        """Runs two passes, into the spare arrays and back, so that neither needs a copy."""
        spare = exchange(both[0], both[1], now[0])
        return (exchange(spare, both[0], now[1]), spare), None

    # An odd number of passes is made even by repeating the last, which changes nothing.
    pairs = np.concatenate([passes, passes[-1:]])[: (len(passes) + 1) // 2 * 2].reshape(-1, 2, 3)
    padded = [with_margins(varying_like(keys, x)) for x in (*keys, positions)]
    (padded, _), _ = lax.scan(
        there_and_back, (padded, padded), [[*a] for a in pairs.transpose(1, 2, 0)]
    )
    return middle(padded[-1])


def _precedes(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """Whether the keys `a` come before the keys `b` in lexicographic order, element by element."""
    if len(a) == 1:
        return a[0] < b[0]
    return (a[0] < b[0]) | ((a[0] == b[0]) & _precedes(a[1:], b[1:]))


def _best(keys: Array, indices: Array) -> tuple[Array, Array]:
    """Returns the largest key along the last axis, and the lowest index that has it."""
    peak = keys.max(-1)
    return peak, jnp.where(keys == peak[..., None], indices, _LAST).min(-1)


def _next_best(keys: Array, indices: Array, peak: Array, index: Array) -> tuple[Array, Array]:
    """Returns the key and the index that rank next after `peak` at `index`.

    If no element ranks lower, the returned index is `_LAST`.
    """
    is_left = (keys < peak) | ((keys == peak) & (indices > index))
    lowest = np.array(np.iinfo(keys.dtype).min, keys.dtype)
    return _best(jnp.where(is_left, keys, lowest), jnp.where(is_left, indices, _LAST))


def _search(keys: Array, k: int) -> Array:
    """Returns the indices of a vector's k largest keys, found by one full search for each."""
    indices = lax.iota(np.int32, len(keys))

    def advance(last: list[Array], _: None) -> tuple[list[Array], Array]:
        found = _next_best(keys, indices, *last)
        return [*found], found[1]

    above_all = np.array(np.iinfo(keys.dtype).max, keys.dtype), np.int32(-1)
    first = [varying_like(keys, jnp.asarray(a)) for a in above_all]
    return lax.scan(advance, first, length=k)[1]


def _block_size(size: int) -> int:
    """Returns a power of two between one and two times the square root of `size`."""
    return 1 << math.isqrt(size).bit_length()


def _search_blocks(keys: Array, k: int) -> Array:
    """Like `_search` for a long vector, which it cuts into blocks.

    Each block has a leader: its largest remaining key, with the index from which to look for that
    key. A round searches only the leaders and the winner's block, and then updates that block's
    leader.
    """
    width = _block_size(len(keys))
    count = -(-len(keys) // width)
    spare = -len(keys) % width
    if spare:
        lowest = np.array(np.iinfo(keys.dtype).min, keys.dtype)
        keys = lax.concatenate([keys, lax.full([spare], lowest)], 0)
    blocks, numbers = keys.reshape(count, width), lax.iota(np.int32, count)

    def advance(leaders: list[Array], _: None) -> tuple[list[Array], Array]:
        peak, start = _best(*leaders)
        number = start >> (width.bit_length() - 1)
        block = lax.dynamic_index_in_dim(blocks, number, 0, False, allow_negative_indices=False)
        indices = number * width + lax.iota(np.int32, width)
        index = jnp.where((block == peak) & (indices >= start), indices, _LAST).min()
        pairs = zip(_next_best(block, indices, peak, index), leaders, strict=True)
        return [jnp.where(numbers == number, new, old) for new, old in pairs], index

    return lax.scan(advance, [blocks.max(1), varying_like(keys, numbers * width)], length=k)[1]
