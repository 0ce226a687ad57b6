"""Operators that move elements without changing them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.codes import is_coded, real, store
from nnjax._graph.tensor import Outputs, Tensor


def _on_arrays(f: Callable[..., Any]) -> Callable[..., Any]:
    def operator(_: Outputs, *tensors: Tensor, **options: Any) -> Any:
        result = f(*(jnp.asarray(tensor.array) for tensor in tensors), **options)
        return tuple(result) if isinstance(result, list) else result

    return operator


def one(value: Any) -> int:
    """Files write a single number as a scalar or as a vector."""
    return np.asarray(value).item()


def several(value: Any) -> list[int]:
    return np.ravel(value).tolist()


def _concatenate(outputs: Outputs, *tensors: Tensor, axis: int) -> Array:
    def converted(x: Tensor) -> Array:
        same = not is_coded(x) or x.quantization == outputs[0].quantization
        return x.array if same else store(real(x), outputs[0]).astype(x.dtype)

    return jnp.concatenate(list(map(converted, tensors)), axis)


def _slice(x: Array, begin: Array, *, size: list[int]) -> Array:
    """A size of -1 takes the rest, and needs a known beginning. An unknown one is clamped."""
    try:
        first = several(begin)
    except TypeError:
        return lax.dynamic_slice(x, list(begin), size)
    limits = [n if s == -1 else b + s for b, s, n in zip(first, size, x.shape, strict=True)]
    return lax.slice(x, first, limits)


def _strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    *,
    strides: list[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    offset: bool = False,
) -> Array:
    """Only an axis that shrinks may have a traced index, as in a loop's `x[:, t]`."""
    index: list[Any] = []
    for i, stride in enumerate(strides):
        if ellipsis_mask >> i & 1:
            index.append(...)
        elif new_axis_mask >> i & 1:
            index.append(None)
        elif shrink_axis_mask >> i & 1:
            index.append(0 if begin_mask >> i & 1 else begin[i])
        else:
            start = None if begin_mask >> i & 1 else int(begin[i])
            stop = None if end_mask >> i & 1 else int(end[i]) + offset * (start or 0)
            index.append(slice(start, stop, stride))
    return jnp.asarray(x)[tuple(index)]


def _gather(x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0) -> Array:
    axis, batch_dims = axis % x.ndim, batch_dims + indices.ndim * (batch_dims < 0)
    if batch_dims:
        return jax.vmap(lambda *a: _gather(*a, axis=axis - 1, batch_dims=batch_dims - 1))(
            x, indices
        )
    return jnp.take(x, indices, axis)


def _put_rows(x: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(x, rows, start.reshape(()), 0)


def _pad(outputs: Outputs, x: Tensor, value: Tensor | None = None, *, paddings: Any) -> Array:
    fill: Any = x.zero_point if is_coded(x) else 0
    if value is not None and value.present:
        fill = value.array.reshape(())
    return jnp.pad(x.array, paddings, constant_values=jnp.asarray(fill, x.dtype))


def _split_v(x: Array, *, sizes: Sequence[int], axis: Any) -> list[Array]:
    rest = x.shape[one(axis)] - sum(size for size in sizes if size != -1)
    return list(lax.split(x, [rest if size == -1 else size for size in sizes], one(axis) % x.ndim))


def _range(outputs: Outputs, *, start: Any, limit: Any, delta: Any) -> Array:
    start, limit, delta = map(one, (start, limit, delta))
    number = np.float32 if outputs[0].dtype.kind == "f" else float
    if not delta or not math.isfinite(count := float(number(limit - start) / number(delta))):
        raise ValueError(f"there is no range from {start} to {limit} by {delta}.")
    return start + delta * lax.iota(outputs[0].dtype, max(0, math.ceil(count)))


def _one_hot(indices: Array, on: Array, off: Array, *, depth: Any, axis: int) -> Array:
    hot = indices[..., None] == lax.broadcasted_iota(
        indices.dtype, (*indices.shape, one(depth)), indices.ndim
    )
    return jnp.moveaxis(jnp.where(hot, on.reshape(()), off.reshape(())), -1, axis)


def _reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    x = jnp.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    t, n = jnp.arange(x.shape[1], dtype=lengths.dtype)[None], lengths[:, None]
    x = _gather(x, jnp.where(t < n, n - 1 - t, t), axis=1, batch_dims=1)
    return jnp.moveaxis(x, (0, 1), (batch_dim, seq_dim))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "BROADCAST_TO": lambda x, *, shape: jnp.broadcast_to(x, several(shape)),
    "CAST": lambda x: x,  # every result is cast to its operand's type
    "DYNAMIC_UPDATE_SLICE": lambda x, update, start: lax.dynamic_update_slice(
        x, update, list(start), allow_negative_indices=False
    ),
    "EMBEDDING_LOOKUP": lambda indices, table: _gather(table, indices),
    "EXPAND_DIMS": lambda x, *, axis: jnp.expand_dims(x, one(axis)),
    "FILL": lambda value, *, shape: jnp.full(several(shape), value.reshape(())),
    "GATHER": _gather,
    "GATHER_ND": lambda x, indices: x[tuple(jnp.unstack(indices, axis=-1))],
    "MIRROR_PAD": lambda x, *, paddings, mode: jnp.pad(x, paddings, mode),
    "ONE_HOT": _one_hot,
    "PACK": lambda *parts, axis: jnp.stack(parts, axis),
    "PUT_ROWS": _put_rows,
    "RESHAPE": lambda x, *, shape: x.reshape(several(shape)),
    "REVERSE_SEQUENCE": _reverse_sequence,
    "REVERSE_V2": lambda x, *, axes: jnp.flip(x, several(axes)),
    "SPLIT": lambda x, *, axis, count: jnp.split(x, count, one(axis)),
    "SPLIT_V": _split_v,
    "SQUEEZE": lambda x, *, axes: jnp.squeeze(
        x, sorted({a % x.ndim for a in axes}) if axes else None
    ),
    "TILE": lambda x, *, multiples: jnp.tile(x, multiples),
    "TRANSPOSE": lambda x, *, order: jnp.transpose(x, order),
    "UNPACK": lambda x, *, axis: jnp.unstack(x, axis=axis),
}

SHAPES: dict[str, Callable[..., Any]] = {
    **{name: _on_arrays(f) for name, f in _FUNCTIONS.items()},
    "CONCATENATION": _concatenate,
    "PAD": _pad,
    "RANGE": _range,
    "RANK": lambda _, x: np.array(len(x.shape)),
    "SHAPE": lambda _, x: np.array(x.shape),
    "SLICE": lambda _, x, begin, **options: _slice(x.array, begin.array, **options),
    "STRIDED_SLICE": lambda _, *tensors, **options: _strided_slice(
        *(tensor.array for tensor in tensors), **options
    ),
}
