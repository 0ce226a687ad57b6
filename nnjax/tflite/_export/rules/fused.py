"""TFLite's fused recurrent operators.

Only the unidirectional ones are written, since LiteRT's bidirectional ones have faults.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMParams
from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import cell_of
from nnjax._graph import operands
from nnjax._numerics.quantized import QuantizedWeights, is_quantized, row_scales, shape_of
from nnjax.tflite._export.builtin import Named, builtin, by_row, is_constant, typed, zeros
from nnjax.tflite._export.rules import lstm
from nnjax.tflite._export.rules.indexing import take
from nnjax.tflite._export.sizes import is_open
from nnjax.tflite._format.options import ACTIVATIONS
from nnjax.tflite._targets.micro import Target

Params = RNNParams | LSTMParams | SVDFParams

_LSTMS = LSTMParams, Int8LSTMParams
_LSTM_VARIANTS = {
    "peephole_weights": "take peepholes",
    "projection_weights": "take a projection",
    "layer_norm_weights": "apply layer norm",
}


def exists(params: Any, target: Target | None, keeps_state: bool) -> bool:
    """The SVDF operator takes one frame, so it serves only a stream."""
    kinds = {RNNParams: target == "litert", SVDFParams: keeps_state}
    return target is not None and kinds.get(type(params), isinstance(params, _LSTMS))


def obstacles(params: Any, target: Target | None, batch: Any, steps: Any) -> Iterator[str]:
    """Each completes "the fused operator cannot ..."."""
    if is_open(batch, steps if isinstance(params, SVDFParams) else 1):
        yield "take an open size on that axis"
    activations = set(ACTIVATIONS)
    if isinstance(params, _LSTMS):
        # With the identity, LiteRT's LSTM reads a stale buffer.
        activations = {"tanh"} if target == "micro" else activations - {"identity"}
        if target == "micro":
            yield from (text for f, text in _LSTM_VARIANTS.items() if vars(params)[f] is not None)
            if lstm.is_coupled(params):
                yield "couple two gates"
            if not all(map(is_constant, jax.tree.leaves(params))):
                yield "take weights that depend on an input"  # with CMSIS-NN
    if isinstance(params, Int8LSTMParams):
        if params.peephole_weights is not None and params.projection_weights is not None:
            yield "take both peepholes and a projection in int8"  # LiteRT gets those wrong
        y, hidden = lstm.output_and_hidden(params)
        if target == "micro" and params.projection_weights is None and hidden != y:
            yield "take a hidden scale that is not the output's"  # Micro ignores it
        return
    if params.activation not in activations:
        yield f"apply the activation {params.activation!r}"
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
    params: Any, x: Any, aux: Any, lengths: Any, *, time_major: bool, reverse: bool, keeps: bool
) -> tuple[Array, Array]:
    """Returns y, and the last output that each row computed.

    Padding that comes last changes nothing before it. So a row runs forward over its frames in
    the order in which they are taken, and is masked afterwards.
    """
    if aux is not None:  # a second input is more columns of the first
        x, weights = _beside(x, aux), _beside(params.input_weights, params.aux_weights)
        params = params.replace(input_weights=weights, aux_weights=None)
    time, leading = 0 if time_major else 1, x.shape[:-1]
    rows = x.reshape(x.shape[0], -1, x.shape[-1]) if time_major else x.reshape(-1, *x.shape[-2:])
    steps, batch = rows.shape[time], rows.shape[1 - time]
    t, row = (jax.lax.broadcasted_iota(np.int32, rows.shape[:2], a) for a in (time, 1 - time))
    if lengths is not None:
        lengths = jnp.expand_dims(jnp.clip(lengths.astype(np.int32), 0, steps).ravel(), time)

    def at(a: Array, t: Array, row: Array) -> Array:
        t = jnp.maximum(t, 0)
        return take(a.reshape(-1, a.shape[2]), t * batch + row if time_major else row * steps + t)

    def in_order(a: Array) -> Array:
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
    batch, options = x.shape[1 - time], _options(params, params.input_weights)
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
    """An operator for each frame. They share their weights and their state."""
    params, batch, share_key = _with_bias(params, params.output_size), x.shape[1 - time], object()
    tensors = [_parts(params, field, [field])[field] for field in operands.SVDF[1:-1]]
    tensors.append(_state("state", batch, np.prod(shape_of(params.time_weights)).item(), keeps))
    shared = [tensor._replace(share_key=share_key) for tensor in tensors]
    result, options = typed((batch, params.output_size)), _options(params, params.feature_weights)
    frames = jnp.unstack(x, axis=time)
    ys = [builtin("SVDF", result, frame, *shared, rank=params.rank, **options) for frame in frames]
    return jnp.stack(ys, time)


def _options(params: Params, weights: Any) -> dict[str, Any]:
    return {
        "fused_activation_function": ACTIVATIONS.index(params.activation),
        "asymmetric_quantize_inputs": is_quantized(weights) and bool(weights.asymmetric_inputs),
    }


def _parts(params: Params, field: str, names: list[str]) -> dict[str, Any]:
    """Splits a field into a tensor for each name."""
    value, count = getattr(params, field), len(names)
    if value is None:
        return {}
    scales: Any = [None] * count
    if is_quantized(value):
        value, scales = value.values.astype(np.int8), map(by_row, _gate_scales(value, count)[:, :1])
    parts = (np if is_constant(value) else jnp).split(value, count)
    return dict(zip(names, map(Named, names, parts, scales), strict=True))


def _gate_scales(weights: QuantizedWeights, gates: int) -> np.ndarray:
    """`[gates, rows of a gate]`."""
    with jax.ensure_compile_time_eval():
        return np.asarray(row_scales(weights)).reshape(gates, -1)


def _with_bias(params: Any, size: int) -> Any:
    return params.replace(bias=np.zeros(size, np.float32)) if params.bias is None else params


def _beside(a: Any, b: Any) -> Any:
    return (np if is_constant(a) and is_constant(b) else jnp).concatenate([a, b], axis=-1)


def _state(name: str, batch: int, width: int, keeps: bool) -> Any:
    """A variable tensor outlives an invocation. Unless it is to, each one zeroes it first."""
    if keeps:
        return Named(name, np.zeros((batch, width), np.float32), variable=True)
    return zeros([batch, width], variable=True)
