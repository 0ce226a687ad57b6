"""Operators that read or write at positions that a tensor holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.failures import only_if
from nnjax._graph.graph import Operator
from nnjax._graph.operators.codes import real
from nnjax._graph.operators.shapes import axis_among, on_arrays, several
from nnjax._graph.tensor import Outputs, Tensor


def _wide(indices: Array) -> Array:
    """Widens 8-bit and 16-bit indices to int32, which can hold the size of the indexed axis."""
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def _take(x: Array, indices: Array, axis: int) -> Array:
    indices = _wide(indices)
    inside = (indices >= 0) & (indices < x.shape[axis])
    message = f"an index is outside the {x.shape[axis]} entries of axis {axis}."
    taken = jnp.take(x, indices, axis, mode="clip")
    return only_if(jnp.expand_dims(inside, range(axis)), taken, message)


def _gather(x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0) -> Array:
    axis = axis_among(axis, x.ndim)
    if batch_dims < 0:
        batch_dims += indices.ndim
    if not 0 <= batch_dims <= min(axis, indices.ndim):
        raise ValueError(f"batch_dims is {batch_dims}, but must be from 0 to the axis, {axis}.")
    f = functools.partial(_take, axis=axis - batch_dims)
    return functools.reduce(lambda f, _: jax.vmap(f), range(batch_dims), f)(x, indices)


def _look_up(outputs: Outputs, table: Tensor, indices: Tensor, **options: int) -> Array:
    """Gathers from `table`, which is dequantized first if the output is float."""
    values = real(table) if outputs[0].dtype.kind == "f" else jnp.asarray(table.array)
    return _gather(values, jnp.asarray(indices.array), **options)


def _gather_nd(x: Array, indices: Array) -> Array:
    parts = jnp.unstack(_wide(indices), axis=-1)
    inside = [(part >= 0) & (part < size) for part, size in zip(parts, x.shape, strict=False)]
    message = f"an index is outside the shape {list(x.shape)}."
    return only_if(jnp.stack(inside).all(0), x[tuple(parts)], message)


def _slice(_: Outputs, x: Tensor, begin: Tensor, *, size: list[int]) -> Array:
    """Slices x. A size of -1 takes the rest of its axis. Without one, `begin` may be traced."""
    if -1 not in size and isinstance(begin.value, jax.core.Tracer):
        starts = begin.shaped(len(x.shape))
        inside = (starts >= 0) & (starts <= np.subtract(x.shape, size).astype(starts.dtype))
        part = lax.dynamic_slice(x.array, list(starts), size, allow_negative_indices=False)
        return only_if(inside.all(), part, f"the slice leaves {x.name}, {list(x.shape)}.")
    first = _known(begin)
    limits = [n if s == -1 else b + s for b, s, n in zip(first, size, x.shape, strict=True)]
    return lax.slice(x.array, first, limits)


def _strided_slice(
    _: Outputs,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    *,
    strides: list[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    offset: bool = False,
) -> Array:
    """Slices x as TensorFlow's `strided_slice` does. With `offset`, `end` holds lengths.

    `begin` may be traced where the result's shape does not depend on it: on an axis that is shrunk,
    or whose length `offset` gives.
    """
    result = jnp.asarray(x.array)
    axis = 0
    for i, stride in enumerate(strides):
        free_start, free_end = begin_mask >> i & 1, end_mask >> i & 1
        if ellipsis_mask >> i & 1:
            axis = result.ndim - sum(not new_axis_mask >> j & 1 for j in range(i + 1, len(strides)))
            continue
        if new_axis_mask >> i & 1:
            result = jnp.expand_dims(result, axis)
            axis += 1
            continue
        size = result.shape[axis_among(axis, result.ndim)]
        shrinks = shrink_axis_mask >> i & 1
        if not (free_start or isinstance(begin.value, np.ndarray)) and (
            shrinks or (offset and not free_end)
        ):
            start = jnp.where(begin.array[i] < 0, begin.array[i] + size, begin.array[i])
            steps = 0 if shrinks else np.arange(0, _known(end)[i], stride, dtype=start.dtype)
            result = _take(result, start + steps, axis)
        elif shrinks:
            result = lax.index_in_dim(result, 0 if free_start else _known(begin)[i], axis, False)
        else:
            first = None if free_start else _known(begin)[i]
            last = None if free_end else _known(end)[i]
            if offset and last is not None:
                last += slice(first, None, stride).indices(size)[0]
                last = last if last >= 0 else -size - 1
            result = result[(*[slice(None)] * axis, slice(first, last, stride))]
        axis += not shrinks
    return result


def _known(bound: Tensor) -> list[int]:
    if isinstance(bound.value, jax.core.Tracer):
        raise ValueError(
            f"{bound.name} decides a shape, so it must be known before the graph runs."
        )
    return several(bound.array)


def _reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    x = jnp.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    t = jnp.arange(x.shape[1], dtype=lengths.dtype)[None]
    n = lengths[:, None]
    x = _gather(x, jnp.where(t < n, n - 1 - t, t), axis=1, batch_dims=1)
    return jnp.moveaxis(x, (0, 1), (batch_dim, seq_dim))


INDEXING: dict[str, Operator] = {
    "DYNAMIC_UPDATE_SLICE": on_arrays(
        lambda x, update, start: lax.dynamic_update_slice(
            x, update, list(start), allow_negative_indices=False
        )
    ),
    "EMBEDDING_LOOKUP": lambda outputs, indices, table: _look_up(outputs, table, indices),
    "GATHER": _look_up,
    "GATHER_ND": on_arrays(_gather_nd),
    "REVERSE_SEQUENCE": on_arrays(_reverse_sequence),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
}
