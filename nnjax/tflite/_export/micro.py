"""Operators, or types of them, that TFLite Micro lacks, in terms of those that it has.

A substitute is a JAX function `substitute(call, *operands)`, like a rule.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._jaxpr.rewrites import cumulative
from nnjax.tflite._export.builtin import STORABLE, Builtin, builtin, typed
from nnjax.tflite._format.kinds import MAIN_INPUT
from nnjax.tflite._targets.micro import TYPES

Substitute = Callable[..., Any]


def substitute(call: Builtin, operands: Sequence[Any]) -> Substitute | None:
    dtype = operands[MAIN_INPUT.get(call.kind, 0)].dtype.name
    if (call.kind, dtype) == ("SELECT_V2", "int64"):  # of an index in x64 mode, narrowed later
        return _select
    if dtype in TYPES.get(call.kind, ()) or dtype not in ("float32", "int32", "bool", "int16"):
        return None
    if call.kind == "GATHER" and not operands[1].shape:
        return _one_row
    if call.kind in ("ARG_MAX", "ARG_MIN") and dtype != "bool":
        return None
    return _SUBSTITUTES.get(call.kind)


def _again(call: Builtin, dtype: Any, *operands: Any) -> Any:
    results = jax.tree.map(lambda result: typed(result.shape, dtype), call.results)
    return builtin(call.kind, results, *operands, takes=STORABLE, **call.options)


def _in_bytes(positions: Sequence[int], call: Builtin, *operands: Any) -> Array:
    """Moves the operands at these positions as int8, one byte of each element at a time."""
    dtype, rest, parts = call.results.dtype, {i: operands[i] for i in positions}, []
    for _ in range(dtype.itemsize):
        low = {i: a.astype(np.int8) for i, a in rest.items()}
        parts.append(_again(call, np.int8, *(low.get(i, a) for i, a in enumerate(operands))))
        rest = {i: lax.div(_wide(a) - _wide(low[i]), np.int32(256)) for i, a in rest.items()}
    whole = functools.reduce(lambda high, low: 256 * _wide(high) + _wide(low), reversed(parts))
    return whole.astype(dtype)


def _wide(x: Any) -> Any:
    return x.astype(np.int32)


def _one_row(call: Builtin, x: Any, index: Array) -> Array:
    axis = call.options["axis"]
    begin, sizes = index * np.int32(np.arange(x.ndim) == axis), [*x.shape]
    sizes[axis] = 1
    row = builtin("SLICE", typed(sizes, x.dtype), x, begin, sizes, takes=STORABLE)
    return row.reshape(call.results.shape)


def _select(_: Builtin, which: Any, a: Any, b: Any) -> Array:
    which, a, b = jnp.broadcast_arrays(which, a, b)
    if a.dtype == bool:
        return (which & a) | (~which & b)
    chosen = which.astype(np.promote_types(np.int32, a.dtype))
    return chosen * a + (1 - chosen) * b


def _reduction(combine: Callable[[Array, Array], Array]) -> Substitute:
    """Combines one half of the elements with the other, until one is left."""

    def reduce(call: Builtin, x: Array, axes: np.ndarray) -> Array:
        for axis in axes.tolist():
            while (half := x.shape[axis] // 2) > 0:
                first, second, odd = jnp.split(x, [half, 2 * half], axis)
                x = jnp.concatenate([combine(first, second), odd], axis)
        return x.reshape(call.results.shape)

    return reduce


def _tile(_: Builtin, x: Array, counts: np.ndarray) -> Array:
    for axis, count in enumerate(counts.tolist()):
        rows = x.reshape(math.prod(x.shape[:axis]), 1, -1)
        copies = jnp.broadcast_to(rows, (len(rows), count, rows.shape[2]))
        x = copies.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return x


def _floor_mod(call: Builtin, a: Any, b: Any) -> Array:
    rest = a - b * builtin("DIV", call.results, a, b)
    return rest + b * ((rest != 0) & ((rest < 0) != (b < 0))).astype(np.int32)


def _position(call: Builtin, x: Array, axis: np.ndarray) -> Array:
    return _again(call, np.int32, x.astype(np.float32), axis)


_SUBSTITUTES: dict[str, Substitute] = {
    **dict.fromkeys(("GATHER", "PAD", "TRANSPOSE"), functools.partial(_in_bytes, [0])),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _position),
    "DYNAMIC_UPDATE_SLICE": functools.partial(_in_bytes, [0, 1]),
    "PADV2": functools.partial(_in_bytes, [0, 2]),
    "CUMSUM": lambda call, x, axis: cumulative(lax.add, x, axis=int(axis), **call.options),
    "FLOOR_MOD": _floor_mod,
    "NEG": lambda _, x: 0 - x,
    "REDUCE_ANY": lambda _, x, axes: ~(~x).all(axes.tolist()),
    "REDUCE_MAX": _reduction(lax.max),
    "REDUCE_MIN": _reduction(lax.min),
    "REDUCE_PROD": _reduction(lax.mul),
    "SELECT_V2": _select,
    "SIGN": lambda _, x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "SUM": _reduction(lax.add),
    "TILE": _tile,
}
