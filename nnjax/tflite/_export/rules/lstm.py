"""The names of the fused LSTM's operands, and the export of an int8 LSTM as that operator."""

from typing import Any

import numpy as np
from jax import Array

from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMParams
from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax._numerics.quantized import shape_of
from nnjax.tflite._export.builtin import STORABLE, Named, builtin, by_row, typed
from nnjax.tflite._format.options import ACTIVATIONS
from nnjax.tflite._targets.fused_lstm import LSTMVariant

FIELDS = *operands.GATES, "projection_weights", "projection_bias"


def is_coupled(params: LSTMParams | Int8LSTMParams) -> bool:
    """Returns whether the input and forget gates are coupled (CIFG), which leaves three gates."""
    return bool(shape_of(params.recurrent_weights)[0] == 3 * params.units)


def variant(params: LSTMParams | Int8LSTMParams) -> LSTMVariant:
    return LSTMVariant(
        activation=params.activation if isinstance(params, LSTMParams) else "tanh",
        is_coupled=is_coupled(params),
        has_peepholes=params.peephole_weights is not None,
        has_projection=params.projection_weights is not None,
        has_layer_norm=params.layer_norm_weights is not None,
    )


def operand_names(params: LSTMParams | Int8LSTMParams, field: str) -> list[str]:
    """Returns the names of the operands that a field is split into, such as one for each gate."""
    names = operands.by_gate(field)
    return names[1:] if is_coupled(params) and field in operands.GATES else names


def output_and_hidden(p: Int8LSTMParams) -> tuple[Quantization, Quantization]:
    """Returns the quantizations of h, and of `o * tanh(c)`, which a projection reads."""
    y = Quantization(float(p.output_scale), int(p.output_zero_point))
    return y, Quantization(
        y.scale if p.hidden_scale is None else float(p.hidden_scale),
        y.zero_point if p.hidden_zero_point is None else int(p.hidden_zero_point),
    )


def in_integers(p: Int8LSTMParams, x: Array, time: int, keeps: bool) -> Array:
    """Binds the fully integer LSTM operator on x, which has three axes, and returns y.

    `time` is the time axis. `keeps` tells whether the operator holds its state between invocations.
    """

    def each(scales: Any, count: int) -> list[Quantization]:
        return [by_row([scale]) for scale in np.broadcast_to(np.float32(scales), count)]

    def state(name: str, width: int, dtype: type[np.integer], codes: Quantization) -> Named | Array:
        result = typed((x.shape[1 - time], width), dtype)
        zero = np.array(codes.zero_point, dtype)
        if keeps:
            return Named(name, np.zeros(result.shape, dtype), codes, variable=True)
        inputs = Named("zero", zero, codes), list(result.shape)
        return builtin(
            "BROADCAST_TO", result, *inputs, takes=STORABLE, variable=True, scales=[codes]
        )

    y, hidden = output_and_hidden(p)
    normalized = p.layer_norm_weights is not None
    scales: dict[str, Any] = {field: getattr(p, f"{field}_scale", None) for field in FIELDS}
    scales["bias"] = (
        np.divide(scales["layer_norm_weights"], 1024)
        if normalized
        else np.multiply(scales["input_weights"], p.input_scale)
    )
    scales["projection_bias"] = (p.projection_weights_scale or 1) * hidden.scale
    p = p.replace(bias=np.zeros(len(p.recurrent_weights), np.int32)) if p.bias is None else p
    given = {
        "x": Named("x", x, Quantization(float(p.input_scale), int(p.input_zero_point))),
        "h": state("h", p.output_size, np.int8, y),
        "c": state("c", p.units, np.int16, Quantization(float(p.cell_scale))),
    }
    for field in FIELDS:
        if (value := getattr(p, field, None)) is not None:
            names = operand_names(p, field)
            parts = map(Named, names, np.split(value, len(names)), each(scales[field], len(names)))
            given |= zip(names, parts, strict=True)
    sums = each(p.gate_scale if normalized else 2**-12, 3 if is_coupled(p) else 4)
    if is_coupled(p):  # the absent input gate still needs an intermediate tensor
        sums.insert(0, sums[0])
    return builtin(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        typed((*x.shape[:2], p.output_size), np.int8),
        *map(given.get, operands.LSTM),
        takes=STORABLE,
        scales=[y, *sums, hidden],
        fused_activation_function=ACTIVATIONS.index("tanh"),
        time_major=not time,
        cell_clip=p.cell_clip,
        proj_clip=p.proj_clip,
    )
