"""Adapters between NNAPI's operations and the graph's operators.

An operation needs one if it orders its operands or results differently from the graph's operator,
or if NNAPI refuses cases that the operator would accept.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._graph import operands
from nnjax._graph.operators import OPERATORS
from nnjax._graph.operators.codes import is_coded
from nnjax._graph.tensor import Outputs, Tensor, same_quantization


def rnn(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, Array]:
    return OPERATORS["RNN"](outputs, *tensors, **options)[::-1]


def svdf(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, Array]:
    return OPERATORS["SVDF"](outputs, *tensors, **options)[::-1]


def lstm(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    y, h, c = OPERATORS["LSTM"](outputs, *tensors, **options)
    gates = 4 if tensors[operands.LSTM.index("input_weights_i")].present else 3
    # NNAPI's first output is a scratch buffer, of which only the shape is specified.
    scratch = jnp.zeros((len(c), gates * c.shape[1]), y.dtype)
    return scratch, h, c, y


def bidirectional(
    name: str, states: int, outputs: Outputs, *tensors: Tensor, merge_outputs: bool, **options: Any
) -> tuple[Array, ...]:
    """Runs the bidirectional operator `name`, whose `states` state outputs are optional."""
    sequences = 1 if merge_outputs else 2
    if len(outputs) not in (sequences, sequences + states):
        raise ValueError(
            f"it has {len(outputs)} outputs, but with merge_outputs {merge_outputs} "
            f"must have {sequences} or {sequences + states}."
        )
    return OPERATORS[name](outputs, *tensors, merge_outputs=merge_outputs, **options)


def uint8_lstm(outputs: Outputs, x: Tensor, *tensors: Tensor) -> tuple[Array, Array]:
    """Runs QUANTIZED_16BIT_LSTM.

    NNAPI concatenates each gate's recurrent and input weights as [R|W], but multiplies that by
    [x|h]. So the operands do not play the roles that their names suggest. AOSP's test data confirms
    this.
    """
    w, r, bias = tensors[:4], tensors[4:8], tensors[8:12]
    c, h = tensors[12:]
    for group in (*w, *r), bias, (c, outputs[0]), (h, outputs[1]):
        for holder in group[1:]:
            same_quantization(holder, group[0])
    units, width = w[0].sizes("units", x.sizes("batch", "inputs")[1])
    order = 0, 2, 1, 3  # from NNAPI's gates i, f, g, o to BASIC_LSTM's i, g, f, o
    matrix = jnp.block([[r[k].shaped(units, units), w[k].shaped(units, width)] for k in order])
    biases = jnp.concatenate([bias[k].shaped(units) for k in order])
    h.sizes(x.shape[0], units)
    _, new_h, new_c = OPERATORS["BASIC_LSTM"](
        outputs, x, h, w[0]._replace(value=matrix), bias[0]._replace(value=biases), c
    )
    return new_c, new_h


def int8_lstm(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    for output, state in zip(outputs, "hch", strict=True):
        same_quantization(output, tensors[operands.LSTM.index(state)])
    scales = tuple(options.pop(f"{gate}_scale") for gate in "ifgo")
    y, h, c = OPERATORS["QUANTIZED_LSTM"](outputs, *tensors, gate_scales=scales, **options)
    return h, c, y


def top_k(outputs: Outputs, x: Tensor, *, k: int) -> tuple[Array, Array]:
    same_quantization(outputs[0], x)
    return OPERATORS["TOPK_V2"](outputs, x, k=k, last_of_ties=True)


def plain(
    name: str, *, max_rank: int = 32, moves: bool = False, **fixed: Any
) -> Callable[..., Any]:
    """Returns an adapter that adds NNAPI's usual checks to the graph's operator `name`.

    No input may have more than `max_rank` axes. If the operator only `moves` elements, a quantized
    output must have the input's scale and zero point. `fixed` holds further options for the
    operator.
    """

    def adapter(outputs: Outputs, *tensors: Tensor, **options: Any) -> Any:
        for tensor in tensors:
            if tensor.present and len(tensor.shape) > max_rank:
                raise ValueError(
                    f"{tensor.name} has rank {len(tensor.shape)}, but the most is {max_rank}."
                )
        if moves and is_coded(outputs[0]):
            for output in outputs:
                same_quantization(output, next(filter(is_coded, tensors)))
        results = OPERATORS[name](outputs, *tensors, **fixed, **options)
        return jax.tree.map(jnp.atleast_1d, results)  # NNAPI has no tensors of rank 0

    return adapter


def binary(name: str, outputs: Outputs, a: Tensor, b: Tensor, *, activation: str) -> Array:
    if a.dtype == jnp.int32 and activation != "identity":
        raise ValueError(f"{a.name} is int32, so the activation must be 0, not {activation}.")
    name = "FLOOR_DIV" if name == "DIV" and a.dtype == jnp.int32 else name
    return plain(name, max_rank=4)(outputs, a, b, activation=activation)


def fully_connected(
    outputs: Outputs, x: Tensor, weights: Tensor, bias: Tensor, *, activation: str
) -> Array:
    """Checks the scale of a quantized bias, which is added to the integer sums unscaled."""
    if is_coded(x) and weights.present and bias.present and bias.quantization is not None:
        needed = x.scale * weights.scale
        if abs(bias.scale / needed - 1) > 1e-4:  # files write scales with few digits
            raise ValueError(
                f"{bias.name} has the scale {bias.scale:.8g}, but must have the product of the "
                f"input's and the weights', {needed:.8g}."
            )
    return plain("FULLY_CONNECTED", max_rank=4)(outputs, x, weights, bias, activation=activation)


def cast(outputs: Outputs, x: Tensor) -> Array:
    """Casts, treating codes as plain integers. A uint8 result is clamped to its range."""
    values = plain("CAST")(outputs, x)
    return values.clip(0, 255) if outputs[0].dtype == jnp.uint8 else values


def slice_(outputs: Outputs, x: Tensor, *, begin: list[int], size: list[int]) -> Array:
    return plain("SLICE", moves=True)(outputs, x, Tensor("begin", np.array(begin)), size=size)


def strided_slice(
    outputs: Outputs, x: Tensor, *, begin: list[int], end: list[int], **options: Any
) -> Array:
    """Slices, and then drops the axes in `shrink_axis_mask`, which must have one element left."""
    if not len(x.shape) == len(begin) == len(end) == len(options["strides"]):
        raise ValueError(
            f"begin, end and strides must each have an entry for each axis of {x.name}."
        )
    mask = options.pop("shrink_axis_mask")
    bounds = (Tensor("", np.array(v)) for v in (begin, end))
    sliced = plain("STRIDED_SLICE", max_rank=4, moves=True)(outputs, x, *bounds, **options)
    axes = [axis for axis in range(sliced.ndim) if mask >> axis & 1]
    if any(sliced.shape[axis] != 1 or options["strides"][axis] < 0 for axis in axes):
        raise ValueError(
            f"an axis of {x.name} that shrinks needs one element and a positive stride."
        )
    return jnp.atleast_1d(sliced.squeeze(axes))


def split(outputs: Outputs, x: Tensor, *, axis: int, count: int) -> tuple[Array, ...]:
    if count != len(outputs):
        raise ValueError(f"the number of splits is {count}, but it has {len(outputs)} outputs.")
    return plain("SPLIT", moves=True)(outputs, x, axis=axis, count=count)
