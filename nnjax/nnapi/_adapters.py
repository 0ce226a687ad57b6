"""Where an operation of NNAPI orders, or refuses, more than the graph's operator does."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from nnjax._graph.operators import OPERATORS
from nnjax._graph.tensor import Outputs, Tensor, same_quantization


def rnn(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, Array]:
    return OPERATORS["RNN"](outputs, *tensors, **options)[::-1]


def svdf(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, Array]:
    return OPERATORS["SVDF"](outputs, *tensors, **options)[::-1]


def lstm(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    y, h, c = OPERATORS["LSTM"](outputs, *tensors, **options)
    scratch = jnp.zeros((len(c), (4 if tensors[1].present else 3) * c.shape[1]), y.dtype)
    return scratch, h, c, y


def bidirectional(
    name: str, states: int, outputs: Outputs, *tensors: Tensor, merge_outputs: bool, **options: Any
) -> tuple[Array, ...]:
    sequences = 1 if merge_outputs else 2
    if len(outputs) not in (sequences, sequences + states):
        raise ValueError(
            f"it has {len(outputs)} outputs, but with merge_outputs {merge_outputs} "
            f"must have {sequences} or {sequences + states}."
        )
    return OPERATORS[name](outputs, *tensors, merge_outputs=merge_outputs, **options)


def uint8_lstm(outputs: Outputs, x: Tensor, *tensors: Tensor) -> tuple[Array, Array]:
    """NNAPI joins each gate's weights as [R|W], and multiplies that by [x|h].

    So the operands do not play the parts that their names suggest. The golden data agrees.
    """
    w, r, bias, (c, h) = tensors[:4], tensors[4:8], tensors[8:12], tensors[12:]
    for group in (*w, *r), bias, (c, outputs[0]), (h, outputs[1]):
        for holder in group[1:]:
            same_quantization(holder, group[0])
    units, width = w[0].sizes("units", x.sizes("batch", "inputs")[1])
    order = 0, 2, 1, 3
    matrix = jnp.block([[r[k].shaped(units, units), w[k].shaped(units, width)] for k in order])
    biases = jnp.concatenate([bias[k].shaped(units) for k in order])
    h.sizes(x.shape[0], units)
    _, new_h, new_c = OPERATORS["BASIC_LSTM"](
        outputs, x, h, w[0]._replace(value=matrix), bias[0]._replace(value=biases), c
    )
    return new_c, new_h


def int8_lstm(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    for output, state in zip(outputs, (18, 19, 18), strict=True):
        same_quantization(output, tensors[state])
    scales = tuple(options.pop(f"{gate}_scale") for gate in "ifgo")
    y, h, c = OPERATORS["QUANTIZED_LSTM"](outputs, *tensors, gate_scales=scales, **options)
    return h, c, y


def top_k(outputs: Outputs, x: Tensor, *, k: int) -> tuple[Array, Array]:
    same_quantization(outputs[0], x)
    return OPERATORS["TOPK_V2"](outputs, x, k=k, last_of_ties=True)


def binary(name: str, outputs: Outputs, *tensors: Tensor, activation: str) -> Array:
    for tensor in tensors:
        if len(tensor.shape) > 4:
            raise ValueError(f"{tensor.name} has rank {len(tensor.shape)}, but the most is 4.")
    if tensors[0].dtype == jnp.int32 and activation != "identity":
        raise ValueError(
            f"{tensors[0].name} is int32, so the activation must be 0, not {activation}."
        )
    return OPERATORS[name](outputs, *tensors, activation=activation)
