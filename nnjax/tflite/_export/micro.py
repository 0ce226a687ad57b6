"""Substitutes for the operators that TFLite Micro lacks, or lacks for some types.

A substitute is a JAX function `substitute(call, *operands)` that is traced and lowered like a rule.
`_targets/substitutes/` has the other substitutes, which rewrite a finished file.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base.types import AnyArray
from nnjax._jaxpr.rewrites import cumulative
from nnjax.tflite._export.builtin import STORABLE, Builtin, builtin, typed
from nnjax.tflite._export.nodes import Operand
from nnjax.tflite._targets.micro import TYPES
from nnjax.tflite._targets.operators import record_of

Substitute = Callable[..., AnyArray]


def substitute(call: Builtin, operands: Sequence[Operand]) -> Substitute | None:
    """Returns the substitute for this call, or None if it needs none or has none."""
    dtype = operands[record_of(call.kind).main_input].dtype.name
    if (call.kind, dtype) == ("SELECT_V2", "int64"):  # an index in x64 mode, narrowed later
        return _select
    if dtype in TYPES.get(call.kind, ()) or dtype not in ("float32", "int32", "bool", "int16"):
        return None
    if call.kind == "GATHER" and not operands[1].shape:
        return None  # `for_micro` writes it as a SLICE
    if call.kind in ("ARG_MAX", "ARG_MIN") and dtype != "bool":
        return None
    return _SUBSTITUTES.get(call.kind)


def _with_result_type(call: Builtin, dtype: DTypeLike, *operands: AnyArray) -> Array:
    """Binds the same operator on other operands, with a result of type `dtype`."""
    results = jax.tree.map(lambda result: typed(result.shape, dtype), call.results)
    return builtin(call.kind, results, *operands, takes=STORABLE, **call.options)


def _in_bytes(positions: Sequence[int], call: Builtin, *operands: AnyArray) -> AnyArray:
    """Runs an operator that only moves data on int8, once for each byte of the elements.

    The operands at `positions` are the data. They are split into signed digits in base 256, and the
    results are put together again.
    """
    dtype = call.results.dtype
    rest = {i: operands[i] for i in positions}
    parts: list[AnyArray] = []
    for _ in range(dtype.itemsize):
        low = {i: a.astype(np.int8) for i, a in rest.items()}
        parts.append(
            _with_result_type(call, np.int8, *(low.get(i, a) for i, a in enumerate(operands)))
        )
        rest = {i: lax.div(_wide(a) - _wide(low[i]), np.int32(256)) for i, a in rest.items()}
    whole = functools.reduce(lambda high, low: 256 * _wide(high) + _wide(low), reversed(parts))
    return whole.astype(dtype)


def _wide(x: AnyArray) -> AnyArray:
    return x.astype(np.int32)


def _select(_: Builtin, which: AnyArray, a: AnyArray, b: AnyArray) -> Array:
    which, a, b = jnp.broadcast_arrays(which, a, b)
    if a.dtype == bool:
        return (which & a) | (~which & b)
    chosen = which.astype(np.promote_types(np.int32, a.dtype))
    return chosen * a + (1 - chosen) * b


def _reduction(combine: Callable[[Array, Array], Array]) -> Substitute:
    """Returns a substitute that reduces an axis by combining its halves until one item is left."""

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


def _floor_mod(call: Builtin, a: AnyArray, b: AnyArray) -> Array:
    rest = a - b * builtin("DIV", call.results, a, b)
    return rest + b * ((rest != 0) & ((rest < 0) != (b < 0))).astype(np.int32)


def _arg_extreme(call: Builtin, x: Array, axis: np.ndarray) -> Array:
    """Runs an ARG_MAX or an ARG_MIN on its input cast to float32."""
    return _with_result_type(call, np.int32, x.astype(np.float32), axis)


_SUBSTITUTES: dict[str, Substitute] = {
    **dict.fromkeys(("GATHER", "PAD", "TRANSPOSE"), functools.partial(_in_bytes, [0])),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _arg_extreme),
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
