"""The graph's operators for the integer LSTMs and SVDF. Each returns y, then its new states."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._cells.int8_lstm import Int8LSTMParams, check_cell_scale
from nnjax._cells.lstm import LSTMParams, LSTMState
from nnjax._cells.uint8_lstm import Uint8LSTMParams
from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import centred, rescaled
from nnjax._graph.operators.dense import with_bias
from nnjax._graph.operators.lstm import LayerTensors
from nnjax._graph.operators.rnn import measure_svdf
from nnjax._graph.operators.sequences import batch_and_width, one_way
from nnjax._graph.tensor import Outputs, Tensor, describe, per_tensor
from nnjax._numerics.integer_matrix import IntegerMatrix


def basic_lstm(
    _: Outputs,
    x: Tensor,
    h: Tensor,
    matrix: Tensor,
    bias: Tensor,
    c: Tensor,
    *,
    halves_up: bool = False,
) -> tuple[Array, ...]:
    """Takes one step of a plain LSTM, in float or uint8.

    A single matrix multiplies x and h concatenated. Its rows have the gates in the order i, g, f,
    o.
    """
    batch, width = batch_and_width(x, None)
    units = h.sizes(batch, "units")[1]

    def reordered(tensor: Tensor, *shape: int) -> Array:
        i, g, f, o = jnp.split(tensor.shaped(4 * units, *shape), 4)
        return jnp.concatenate([i, f, g, o])

    w, r = jnp.split(reordered(matrix, width + units), [width], axis=1)
    arrays: dict[str, Any] = {"input_weights": w, "recurrent_weights": r, "bias": reordered(bias)}
    params: LSTMParams | Uint8LSTMParams = LSTMParams(**arrays)
    if x.dtype == np.uint8:
        _require(x, 1 / 128, 128)
        _require(h, 1 / 128, 128)
        _require(c, 2**-11, 0)
        _require(bias, matrix.scale / 128, 0)
        # The devices take their multiplier from the bias's scale.
        params = Uint8LSTMParams(
            **arrays,
            weights_scale=128 * bias.scale,
            weights_zero_point=matrix.zero_point,
            halves_up=halves_up,
        )
    return one_way(params, x, LSTMState(h.array, c.shaped(batch, units)), None)


def _require(tensor: Tensor, scale: float, zero_point: int) -> None:
    # Files write scales with as few as six digits.
    if abs(tensor.scale / scale - 1) > 1e-5 or tensor.zero_point != zero_point:
        raise ValueError(
            f"{tensor.name} has {describe(tensor.quantization)}, but must have "
            f"scale {scale:.8g} and zero point {zero_point}."
        )


def int8_lstm(
    _: Outputs,
    x: Tensor,
    *tensors: Tensor,
    gate_scales: tuple[float, ...],
    time_major: bool | None = None,
    kind: Callable[..., Int8LSTMParams] = Int8LSTMParams,
    **options: Any,
) -> tuple[Array, ...]:
    """Runs an integer LSTM, whose tensors are in the order of `operands.LSTM`.

    It takes one step unless `time_major` is given. `kind` is the parameter class, which decides
    whose arithmetic is followed.
    """
    layer = LayerTensors.of_one_way([x, *tensors])
    shapes, state = layer.shapes(*batch_and_width(x, time_major))
    for name, parts in layer.fields.items():
        options[name] = jnp.concatenate([part.shaped(*shapes[name]) for part in parts])
        if name == "bias":  # the 16x8 form has it in int64
            options[name] = options[name].astype(jnp.int32)
        if name.endswith("weights"):
            scales = tuple(part.scale for part in parts)
            options[f"{name}_scale"] = scales if len(scales) > 1 else scales[0]
    h, c = layer.state
    if kind is Int8LSTMParams:
        check_cell_scale(f"the scale of {c.name}", c.scale)
    params = kind(
        **options,
        input_scale=x.scale,
        input_zero_point=x.zero_point,
        output_scale=h.scale,
        output_zero_point=h.zero_point,
        cell_scale=c.scale,
        gate_scale=gate_scales[-len(layer.fields["bias"]) :],
    )
    return one_way(params, x, state, time_major)


def svdf(
    outputs: Outputs,
    x: Tensor,
    features: Tensor,
    time: Tensor,
    bias: Tensor,
    state: Tensor,
    *,
    rank: int,
) -> tuple[Array, Array]:
    """Takes one step of an int8 SVDF.

    The state is in TFLite's layout: each filter's whole window, with the newest value last.
    """
    batch, filters, memory = measure_svdf(x, features, time, state, rank)
    stored = Operand(state.name, state.dtype, per_tensor(state))
    sums = IntegerMatrix.of(features.array, input_zero_point=x.zero_point) @ x.array
    newest = rescaled(sums, x.scale * features.scale / state.scale, stored)
    earlier = state.array.reshape(batch, filters, memory)[..., 1:]
    window = jnp.concatenate([earlier, newest[..., None].astype(state.dtype)], -1)
    terms = centred(state._replace(value=window)) * time.array.astype(jnp.int32)[None]
    sums = with_bias(terms.reshape(batch, -1, rank * memory).sum(-1, jnp.int32), bias)
    ratio = state.scale * time.scale / per_tensor(outputs[0]).scale
    return rescaled(sums, ratio, outputs[0]), window.reshape(state.shape)
