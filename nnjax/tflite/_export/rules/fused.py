"""TFLite's fused sequence operators.

Only the unidirectional ones are written, since LiteRT's bidirectional ones have faults.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._cells.fields import Fields
from nnjax._cells.lstm import LSTMParams, measure
from nnjax._cells.rnn import RNNParams
from nnjax._cells.table import cell_of
from nnjax._graph import operands
from nnjax._numerics.quantized import QuantizedWeights, is_quantized, row_scales, shape_of
from nnjax.tflite._export.builtin import Named, builtin, is_constant, typed, zeros
from nnjax.tflite._format.options import ACTIVATIONS

Params = RNNParams | LSTMParams


def obstacles(params: Params) -> Iterator[str]:
    """Each completes "the fused operator cannot ..."."""
    # With the identity, LiteRT's LSTM reads a stale buffer.
    broken = isinstance(params, LSTMParams) and params.activation == "identity"
    if broken or params.activation not in ACTIVATIONS:
        yield f"apply the activation {params.activation!r}"
    blocks = cell_of(params).blocks
    assert blocks is not None
    weights = [(w, n) for f, n in blocks(params).items() if (w := getattr(params, f)) is not None]
    hybrid = [(w, count) for w, count in weights if is_quantized(w)]
    if 0 < len(hybrid) < len(weights):
        yield "mix float and quantized weights"
    if hybrid and params.aux_weights is not None:
        yield "quantize aux apart from x"
    if len({bool(w.asymmetric_inputs) for w, _ in hybrid if w.values.ndim == 2}) > 1:
        yield "mix symmetric and asymmetric inputs"
    if any(np.ptp(_gate_scales(w, count), axis=1).any() for w, count in hybrid):
        yield "take several scales for one gate"


def sequence(params: Params, x: Any, aux: Any, time_major: bool, reverse: bool) -> Array:
    if aux is not None:  # a second input is more columns of the first
        x, weights = _beside(x, aux), _beside(params.input_weights, params.aux_weights)
        params = dataclasses.replace(params, input_weights=weights, aux_weights=None)
    time, width = 0 if time_major else 1, x.shape[-1]
    rows = x.reshape(len(x), -1, width) if time_major else x.reshape(-1, *x.shape[-2:])
    rows = jnp.flip(rows, time) if reverse else rows

    hybrid = params.input_weights if isinstance(params.input_weights, QuantizedWeights) else None
    asymmetric = hybrid is not None and bool(hybrid.asymmetric_inputs)
    options: dict[str, Any] = {
        "fused_activation_function": ACTIVATIONS.index(params.activation),
        "time_major": time_major,
        "asymmetric_quantize_inputs": asymmetric,
    }
    batch, outputs = rows.shape[1 - time], shape_of(params.recurrent_weights)[1]
    if isinstance(params, LSTMParams):
        kind, inputs = "UNIDIRECTIONAL_SEQUENCE_LSTM", _lstm_inputs(params, batch)
        options |= {"cell_clip": params.cell_clip, "proj_clip": params.proj_clip}
    else:
        kind, inputs = "UNIDIRECTIONAL_SEQUENCE_RNN", _rnn_inputs(params, batch)
    y = builtin(kind, typed((*rows.shape[:2], outputs)), rows, *inputs, **options)
    return (jnp.flip(y, time) if reverse else y).reshape(*x.shape[:-1], outputs)


def _rnn_inputs(params: RNNParams, batch: int) -> list[Any]:
    params, units = _with_bias(params), shape_of(params.recurrent_weights)[0]
    given = {
        name: _parts(params, name, [name])[0] for name in operands.RNN if hasattr(params, name)
    }
    given["h"] = _state(batch, units)
    return [given[name] for name in operands.RNN[1:]]


def _lstm_inputs(params: LSTMParams, batch: int) -> list[Any]:
    gate_count, units, outputs = measure(Fields(params, "params"))
    params, given = _with_bias(params), dict[str, Any]()
    for field in *operands.GATES, "projection_weights", "projection_bias":
        names = operands.by_gate(field)[gate_count == 3 and field in operands.GATES :]
        given |= zip(names, _parts(params, field, names), strict=True)
    given |= {"h": _state(batch, outputs), "c": _state(batch, units)}
    return [given.get(name) for name in operands.LSTM[1:]]


def _parts(params: Params, field: str, names: list[str]) -> list[Any]:
    """Splits a field into a tensor for each name."""
    value, count = getattr(params, field), len(names)
    if value is None:
        return [None] * count
    scales: Any = [None] * count
    if is_quantized(value):
        value, scales = value.values.astype(np.int8), _gate_scales(value, count)[:, :1]
    parts = (np if is_constant(value) else jnp).split(value, count)
    return [*map(Named, names, parts, scales)]


def _gate_scales(weights: QuantizedWeights, gates: int) -> np.ndarray:
    """`[gates, rows of a gate]`."""
    with jax.ensure_compile_time_eval():
        return np.asarray(row_scales(weights)).reshape(gates, -1)


def _with_bias(params: Any) -> Any:
    bias = np.zeros(shape_of(params.recurrent_weights)[0], np.float32)
    return dataclasses.replace(params, bias=bias) if params.bias is None else params


def _beside(a: Any, b: Any) -> Any:
    return (np if is_constant(a) and is_constant(b) else jnp).concatenate([a, b], axis=-1)


def _state(batch: int, width: int) -> Array:
    """A variable tensor outlives an invocation, so each invocation zeroes it first."""
    return zeros([batch, width], variable=True)
