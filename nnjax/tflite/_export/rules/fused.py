"""Writing a recurrent layer as one of TFLite's fused operators.

Only the unidirectional operators are written, since LiteRT's bidirectional ones have bugs. In this
file, `time` is the time axis of x, and `keeps` tells whether the operator holds its state between
invocations.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.types import AnyArray
from nnjax._cells.base import Parameters
from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import cell_of
from nnjax._graph import operands
from nnjax._numerics.quantized import QuantizedWeights, Weights, is_quantized, row_scales, shape_of
from nnjax.tflite._export.builtin import Named, builtin, by_row, is_constant, typed, zeros
from nnjax.tflite._export.rules import lstm
from nnjax.tflite._export.rules.indexing import take
from nnjax.tflite._export.sizes import Size, is_open
from nnjax.tflite._format.options import ACTIVATIONS
from nnjax.tflite._targets import Target, fused_lstm

Params = RNNParams | LSTMParams | SVDFParams

_LSTMS = LSTMParams, Int8LSTMParams


def exists(params: Parameters, target: Target | None, keeps_state: bool) -> bool:
    """Returns whether the target has a fused operator for this kind of cell.

    The SVDF operator takes one frame at a time, so it is used only if it holds the state between
    invocations.
    """
    kinds: dict[type, bool] = {RNNParams: target == "litert", SVDFParams: keeps_state}
    return target is not None and kinds.get(type(params), isinstance(params, _LSTMS))


def obstacles(params: Any, target: Target | None, batch: Size, steps: Size) -> Iterator[str]:
    """Yields each reason why this layer cannot be fused, to follow "the fused operator cannot"."""
    if is_open(batch, steps if isinstance(params, SVDFParams) else 1):
        yield "take an open size on that axis"
    if isinstance(params, _LSTMS):
        in_integers = isinstance(params, Int8LSTMParams)
        limits = fused_lstm.limits(
            lstm.variant(params), target or "litert", in_integers=in_integers
        )
        yield from (limit.action for limit in limits)
        if target == "micro" and not all(map(is_constant, jax.tree.leaves(params))):
            yield "take weights that depend on an input"  # CMSIS-NN refuses those
    elif params.activation not in ACTIVATIONS:
        yield f"apply the activation {params.activation!r}"
    if isinstance(params, Int8LSTMParams):
        y, hidden = lstm.output_and_hidden(params)
        if target == "micro" and params.projection_weights is None and hidden != y:
            yield "take a hidden scale that is not the output's"  # Micro ignores it
        return
    counts = cell_of(params).scale_counts(params)
    weights = [(w, n) for f, n in counts.items() if (w := getattr(params, f)) is not None]
    hybrid = [(w, count) for w, count in weights if is_quantized(w)]
    if 0 < len(hybrid) < len(weights):
        yield "mix float and quantized weights"
    if hybrid and getattr(params, "aux_weights", None) is not None:
        yield "quantize aux apart from x"
    if len({bool(w.asymmetric_inputs) for w, _ in hybrid if w.values.ndim == 2}) > 1:
        yield "mix symmetric and asymmetric inputs"
    if any(np.ptp(_gate_scales(w, count), axis=1).any() for w, count in hybrid):
        yield "take several scales for one gate"


def sequence(
    params: Any,
    x: AnyArray,
    aux: AnyArray | None,
    lengths: AnyArray | None,
    *,
    time_major: bool,
    reverse: bool,
    keeps: bool,
) -> tuple[Array, Array]:
    """Runs a fused operator over x. Returns y, and each row's output at its last valid step.

    The operator has no lengths, and only runs forward. Padding at the end of a row cannot affect
    the steps before it, so the operator runs over the padding too, and y is masked afterwards. For
    `reverse`, the valid frames of each row are reversed before the operator and after it.
    """
    if aux is not None:  # aux becomes more features of x
        x = _beside(x, aux)
        weights = _beside(params.input_weights, params.aux_weights)
        params = params.replace(input_weights=weights, aux_weights=None)
    time = 0 if time_major else 1
    leading = x.shape[:-1]
    rows = x.reshape(x.shape[0], -1, x.shape[-1]) if time_major else x.reshape(-1, *x.shape[-2:])
    steps, batch = rows.shape[time], rows.shape[1 - time]
    t, row = (jax.lax.broadcasted_iota(np.int32, rows.shape[:2], a) for a in (time, 1 - time))
    if lengths is not None:
        lengths = jnp.expand_dims(jnp.clip(lengths.astype(np.int32), 0, steps).ravel(), time)

    def at(a: AnyArray, t: Array, row: Array) -> Array:
        """Gathers the frames of `a` at these steps and rows. A negative step counts as 0."""
        t = jnp.maximum(t, 0)
        return take(a.reshape(-1, a.shape[2]), t * batch + row if time_major else row * steps + t)

    def in_order(a: AnyArray) -> AnyArray:
        if not reverse:
            return a
        return jnp.flip(a, time) if lengths is None else at(a, lengths - 1 - t, row)

    operator: Any = {SVDFParams: _frames, Int8LSTMParams: lstm.in_integers}.get(
        type(params), _sequence
    )
    y = operator(params, in_order(rows), time, keeps)
    zero = np.array(getattr(params, "output_zero_point", 0), y.dtype)
    if lengths is None:
        last, y = jax.lax.index_in_dim(y, steps - 1, time), in_order(y)
    else:
        last = at(y, lengths - 1, jax.lax.slice_in_dim(row, 0, 1, axis=time))
        last = jnp.where((lengths > 0)[..., None], last, zero)
        y = jnp.where((t < lengths)[..., None], in_order(y), zero)
    batch_shape = leading[1:] if time_major else leading[:-1]
    return y.reshape(*leading, y.shape[2]), last.reshape(*batch_shape, y.shape[2])


def _sequence(params: RNNParams | LSTMParams, x: Array, time: int, keeps: bool) -> Array:
    """Binds a float or hybrid RNN or LSTM operator on x, which has three axes."""
    batch = x.shape[1 - time]
    options = _options(params, params.input_weights)
    params = _with_bias(params, shape_of(params.recurrent_weights)[0])
    given = {"x": x, "h": _state("h", batch, params.output_size, keeps)}
    if isinstance(params, LSTMParams):
        kind, order = "UNIDIRECTIONAL_SEQUENCE_LSTM", operands.LSTM
        options |= {"cell_clip": params.cell_clip, "proj_clip": params.proj_clip}
        for field in lstm.FIELDS:
            given |= _parts(params, field, lstm.operand_names(params, field))
        given["c"] = _state("c", batch, params.units, keeps)
    else:
        kind, order = "UNIDIRECTIONAL_SEQUENCE_RNN", operands.RNN
        for field in operands.RNN[1:-1]:
            given |= _parts(params, field, [field])
    result = typed((*x.shape[:2], params.output_size))
    return builtin(kind, result, *map(given.get, order), time_major=not time, **options)


def _frames(params: SVDFParams, x: Array, time: int, keeps: bool) -> Array:
    """Binds an SVDF operator for each frame of x. They all share their weights and their state."""
    params = _with_bias(params, params.output_size)
    batch = x.shape[1 - time]
    share_key = object()
    tensors = [_parts(params, field, [field])[field] for field in operands.SVDF[1:-1]]
    tensors.append(_state("state", batch, np.prod(shape_of(params.time_weights)).item(), keeps))
    shared = [tensor._replace(share_key=share_key) for tensor in tensors]
    result = typed((batch, params.output_size))
    options = _options(params, params.feature_weights)
    frames = jnp.unstack(x, axis=time)
    ys = [builtin("SVDF", result, frame, *shared, rank=params.rank, **options) for frame in frames]
    return jnp.stack(ys, time)


def _options(params: Params, weights: Weights) -> dict[str, Any]:
    is_asymmetric = isinstance(weights, QuantizedWeights) and bool(weights.asymmetric_inputs)
    return {
        "fused_activation_function": ACTIVATIONS.index(params.activation),
        "asymmetric_quantize_inputs": is_asymmetric,
    }


def _parts(params: Params, field: str, names: list[str]) -> dict[str, Named]:
    """Splits a field along its first axis into an operand for each name, such as one per gate."""
    value, count = getattr(params, field), len(names)
    if value is None:
        return {}
    scales: Any = [None] * count
    if is_quantized(value):
        value, scales = value.values.astype(np.int8), map(by_row, _gate_scales(value, count)[:, :1])
    parts = (np if is_constant(value) else jnp).split(value, count)
    return dict(zip(names, map(Named, names, parts, scales), strict=True))


def _gate_scales(weights: QuantizedWeights, gates: int) -> np.ndarray:
    """Returns the scale of each row of the weights, with the shape `[gates, rows per gate]`."""
    with jax.ensure_compile_time_eval():
        return np.asarray(row_scales(weights)).reshape(gates, -1)


def _with_bias(params: Any, size: int) -> Any:
    return params.replace(bias=np.zeros(size, np.float32)) if params.bias is None else params


def _beside(a: AnyArray, b: AnyArray) -> AnyArray:
    """Concatenates along the last axis. The result of two constants is a constant."""
    return (np if is_constant(a) and is_constant(b) else jnp).concatenate([a, b], axis=-1)


def _state(name: str, batch: int, width: int, keeps: bool) -> Any:
    """Returns the variable tensor in which a fused operator has its state.

    Such a tensor keeps its value between invocations. So unless `keeps` is set, a FILL zeroes it at
    each one.
    """
    if keeps:
        return Named(name, np.zeros((batch, width), np.float32), variable=True)
    return zeros([batch, width], variable=True)
