"""Operators that rearrange, pad or create tensors, and helpers to read their integer options."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from nnjax._graph.graph import Operator
from nnjax._graph.operators.codes import is_coded, on_reals
from nnjax._graph.operators.element_wise import looked_up
from nnjax._graph.tensor import Outputs, Tensor, per_tensor

# An option that was read from an integer operand, which may be a scalar or a vector.
Ints: TypeAlias = int | Sequence[int]
# The result of a JAX function such as `jnp.reshape`, or the several results of `jnp.split`.
_Arrays: TypeAlias = Array | Sequence[Array]


def on_arrays(f: Callable[..., _Arrays]) -> Operator:
    """Makes an operator from a function of arrays, which gets codes as plain integers."""

    def operator(_: Outputs, *tensors: Tensor, **options: object) -> _Arrays:
        result = f(*(jnp.asarray(tensor.array) for tensor in tensors), **options)
        return tuple(result) if isinstance(result, list) else result

    return operator


def one(value: ArrayLike) -> int:
    """Returns the single number in `value`, which a file may store as a scalar or as a vector."""
    return np.asarray(value).item()


def several(value: ArrayLike) -> list[int]:
    """Returns the numbers in `value` as a flat list."""
    return np.ravel(value).tolist()


def axis_among(axis: int, rank: int) -> int:
    """Returns `axis` as a non-negative number, after checking that it exists at this rank."""
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of rank {rank} has no axis {axis}.")
    return axis % rank


_requantized = looked_up(on_reals(jnp.asarray))


def _concatenate(outputs: Outputs, *tensors: Tensor, axis: int) -> Array:
    def converted(x: Tensor) -> Array:
        copied = not is_coded(x) or x.dtype == np.int16  # LiteRT rescales only 8-bit codes
        same = copied or x.quantization == outputs[0].quantization
        return x.array if same else _requantized(outputs, x).astype(x.dtype)

    return jnp.concatenate(list(map(converted, tensors)), axis)


def _pad(
    outputs: Outputs, x: Tensor, value: Tensor | None = None, *, paddings: Sequence[Sequence[int]]
) -> Array:
    fill: int | Array = per_tensor(outputs[0]).zero_point if is_coded(outputs[0]) else 0
    if value is not None and value.present:
        fill = value.array.reshape(())
    return _padded(x.array, paddings, constant_values=jnp.asarray(fill, x.dtype))


def _padded(x: Array, paddings: Sequence[Sequence[int]], **options: Any) -> Array:
    if len(several(paddings)) != 2 * x.ndim:
        raise ValueError(f"paddings is {paddings}, but must be a pair for each of {x.ndim} axes.")
    return jnp.pad(x, paddings, **options) if x.ndim else x


def _split_v(x: Array, *, sizes: Sequence[int], axis: Ints) -> list[Array]:
    axis = axis_among(one(axis), x.ndim)
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return list(lax.split(x, [rest if size == -1 else size for size in sizes], axis))


def _range(outputs: Outputs, *, start: ArrayLike, limit: ArrayLike, delta: ArrayLike) -> Array:
    start, limit, delta = map(one, (start, limit, delta))
    number = np.float32 if outputs[0].dtype.kind == "f" else float
    if not delta or not math.isfinite(count := float(number(limit - start) / number(delta))):
        raise ValueError(f"there is no range from {start} to {limit} by {delta}.")
    return start + delta * lax.iota(outputs[0].dtype, max(0, math.ceil(count)))


def _one_hot(indices: Array, on: Array, off: Array, *, depth: Ints, axis: int) -> Array:
    hot = indices[..., None] == lax.broadcasted_iota(
        indices.dtype, (*indices.shape, one(depth)), indices.ndim
    )
    return jnp.moveaxis(jnp.where(hot, on.reshape(()), off.reshape(())), -1, axis)


def _tile(x: Array, *, multiples: Ints) -> Array:
    if len(several(multiples)) != x.ndim or min(several(multiples), default=0) < 0:
        raise ValueError(
            f"multiples is {multiples}, but must be a count for each of {x.ndim} axes."
        )
    return jnp.tile(x, multiples)


_FUNCTIONS: dict[str, Callable[..., _Arrays]] = {
    "BROADCAST_TO": lambda x, *, shape: jnp.broadcast_to(x, several(shape)),
    "CAST": lambda x: x,  # every result is cast to its operand's type
    "EXPAND_DIMS": lambda x, *, axis: jnp.expand_dims(x, one(axis)),
    "FILL": lambda value, *, shape: jnp.full(several(shape), value.reshape(())),
    "MIRROR_PAD": _padded,
    "ONE_HOT": _one_hot,
    "PACK": lambda *parts, axis: jnp.stack(parts, axis),
    "RESHAPE": lambda x, *, shape: x.reshape(several(shape)),
    "REVERSE_V2": lambda x, *, axes: jnp.flip(x, several(axes)),
    "SPLIT": lambda x, *, axis, count: jnp.split(x, count, one(axis)),
    "SPLIT_V": _split_v,
    "SQUEEZE": lambda x, *, axes: jnp.squeeze(
        x, sorted({axis_among(a, x.ndim) for a in axes}) if axes else None
    ),
    "TILE": _tile,
    "TRANSPOSE": lambda x, *, order: jnp.transpose(x, order),
    "UNPACK": lambda x, *, axis: jnp.unstack(x, axis=axis),
}

SHAPES: dict[str, Operator] = {
    **{name: on_arrays(f) for name, f in _FUNCTIONS.items()},
    "CONCATENATION": _concatenate,
    "PAD": _pad,
    "RANGE": _range,
    "RANK": lambda _, x: np.array(len(x.shape)),
    "SHAPE": lambda _, x: np.array(x.shape),
}
