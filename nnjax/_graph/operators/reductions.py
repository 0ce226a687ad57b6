"""Operators that work along axes: reductions, running sums, softmax, normalization and top-k."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operator
from nnjax._graph.operators.codes import centred, finish, is_coded, on_reals, real
from nnjax._graph.operators.shapes import Ints, axis_among, one, several
from nnjax._graph.tensor import Outputs, Tensor, per_tensor, same_quantization
from nnjax._numerics.fixed_point import Multiplier, inverse_sqrt
from nnjax._numerics.fixed_softmax import log_softmax8, softmax8
from nnjax._numerics.interpolation import softmax16
from nnjax._numerics.ratios import Ratio
from nnjax._top_k import top_k


def _axes(axes: Ints, rank: int) -> tuple[int, ...]:
    """Returns the axes as sorted non-negative numbers. A file may list one twice."""
    return tuple(sorted({axis_among(axis, rank) for axis in several(axes)}))


def _reduction(f: Callable[..., Array]) -> Callable[..., Array]:
    return on_reals(lambda x, *, axes, keep_dims: f(x, _axes(axes, x.ndim), keepdims=keep_dims))


def _total(mean: bool, outputs: Outputs, x: Tensor, *, axes: Ints, keep_dims: bool) -> Array:
    axes = _axes(axes, len(x.shape))
    count = max(1, math.prod(x.shape[axis] for axis in axes)) if mean else 1
    if not is_coded(x):
        total = real(x).sum(axes, keepdims=keep_dims)
        return lax.div(total, jnp.asarray(count, total.dtype))

    def with_division(ratio: np.ndarray) -> Multiplier:
        """Returns a multiplier for `ratio / count`, rounded as TFLite rounds it."""
        mantissa, exponent = map(int, Multiplier.of(ratio))
        shift = min(count.bit_length() - 1, 31 + exponent)
        return Multiplier(np.int32((mantissa << shift) // count), np.int32(exponent - shift))

    multiplier = Ratio(x.scale, per_tensor(outputs[0]).scale).converted(with_division)
    return finish(multiplier(centred(x).sum(axes, jnp.int32, keepdims=keep_dims)), outputs[0])


def _softmax(
    outputs: Outputs,
    x: Tensor,
    *,
    beta: float,
    axis: int = -1,
    tables: type[np.floating] = np.float64,
) -> Array:
    """Computes softmax(beta * x). The int16 form builds its lookup tables in the type `tables`."""
    if not is_coded(x):
        return jax.nn.softmax(beta * real(x), axis)
    info = np.iinfo(outputs[0].dtype)
    wide = x.dtype == np.int16
    needed = (2.0**-15, 0) if wide else (2.0**-info.bits, info.min)
    scale, zero_point, _ = per_tensor(outputs[0])
    if abs(scale / needed[0] - 1) > 1e-3 or zero_point != needed[1]:  # as LiteRT allows
        raise ValueError(f"{outputs[0].name} must have the scale and zero point {needed}.")
    if wide:
        return finish(
            softmax16(centred(x), float(np.float32(beta * x.scale)), axis, tables), outputs[0]
        )
    return finish(softmax8(centred(x), beta * x.scale, axis, info.bits), outputs[0])


def _log_softmax(outputs: Outputs, x: Tensor, *, beta: float = 1, axis: int = -1) -> Array:
    if not is_coded(x):
        return jax.nn.log_softmax(beta * real(x), axis)
    return finish(log_softmax8(centred(x), x.scale, axis), outputs[0])


def _top_k(outputs: Outputs, x: Tensor, *, k: Ints, last_of_ties: bool) -> tuple[Array, Array]:
    if is_coded(x):
        same_quantization(outputs[0], x)
    k = one(k)
    if not x.shape or not 0 <= k <= x.shape[-1]:
        raise ValueError(
            f"k is {k}, but must be at most the last size of {x.name}, {list(x.shape)}."
        )
    if k == 0:
        return x.array[..., :0], x.array[..., :0]
    return top_k(x.array, k, ties="last" if last_of_ties else "first")


def running(
    accumulate: Callable[..., Array],
    identity: int,
    x: Array,
    *,
    axis: Ints,
    exclusive: bool,
    reverse: bool,
) -> Array:
    """Returns a running sum or product along `axis`, by `accumulate`, such as `lax.cumsum`.

    An exclusive one leaves out each position's own element, and so starts from `identity`.
    """
    axis = axis_among(one(axis), x.ndim)
    if exclusive and x.size:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        widths = [shift if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, np.array(identity, x.dtype), widths)
    return accumulate(x, axis, reverse=reverse)


def _l2_normalize(outputs: Outputs, x: Tensor) -> Array:
    if not is_coded(x):
        return real(x) * lax.rsqrt(jnp.maximum(jnp.square(real(x)).sum(-1, keepdims=True), 1e-12))
    mantissa, exponent = inverse_sqrt(jnp.square(centred(x)).sum(-1, jnp.int32, keepdims=True))
    if x.dtype == np.uint8:
        return finish(Multiplier(mantissa, exponent)(centred(x) << 7), outputs[0])
    return finish(Multiplier(mantissa, exponent + 7)(centred(x)), outputs[0])


REDUCTIONS: dict[str, Operator] = {
    "ARG_MAX": lambda _, x, *, axis: jnp.argmax(x.array, one(axis)),
    "ARG_MIN": lambda _, x, *, axis: jnp.argmin(x.array, one(axis)),
    "CUMSUM": on_reals(functools.partial(running, lax.cumsum, 0)),
    "L2_NORMALIZATION": _l2_normalize,
    "LOG_SOFTMAX": _log_softmax,
    "MEAN": functools.partial(_total, True),
    "REDUCE_ALL": _reduction(jnp.all),
    "REDUCE_ANY": _reduction(jnp.any),
    "REDUCE_MAX": _reduction(jnp.max),
    "REDUCE_MIN": _reduction(jnp.min),
    "REDUCE_PROD": _reduction(jnp.prod),
    "SOFTMAX": _softmax,
    "SUM": functools.partial(_total, False),
    "TOPK_V2": _top_k,
}
