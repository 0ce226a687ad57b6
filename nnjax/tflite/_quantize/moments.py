"""The second moments of the inputs that each weight tensor multiplies.

A product is seen as a stack of matrices `[groups, units, width]`. Each takes rows of its width: a
dense layer's inputs, or the pixels under a convolution's window.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import operands
from nnjax._graph.graph import Operation
from nnjax._graph.lowering import Values
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._quantize import forms

# The moments of a product take memory by the square of its width, and rounding by the cube.
_MOST_NUMBERS = 1025**2
_CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D"


def _order(op: FileOperator, rank: int) -> tuple[int, ...]:
    """The weights' axes: first the units, then those of a row in the order of JAX's patches."""
    orders = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
    return orders.get(op.kind, tuple(range(rank)))


def as_rows(op: FileOperator, weights: np.ndarray) -> np.ndarray:
    """The weights as `[units, width]`."""
    moved = weights.transpose(_order(op, weights.ndim))
    return moved.reshape(len(moved), -1)


def from_rows(op: FileOperator, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    order = _order(op, len(shape))
    return rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def measured(op: FileOperator) -> list[int]:
    """The weight tensors that have moments. An LSTM's gates all share those of its forget gate."""
    if op.kind == forms.LSTM:
        given = operands.named(operands.LSTM, op.inputs, -1)
        return [given["input_weights_f"], given["recurrent_weights_f"]]
    return [op.inputs[1]] if op.kind in ("FULLY_CONNECTED", *_CONVOLUTIONS) else []


def shapes(file: File) -> dict[Key, tuple[int, int, int]]:
    """The shape of the moments, by the key of the weights. Very wide products are left out."""
    found = {}
    for g, op in operators_of(file):
        for key in keys(g, measured(op)):
            if (weights := file.tensor(key).data) is None or not weights.size:
                continue
            _, depth, *window = (weights.shape[axis] for axis in _order(op, weights.ndim))
            groups = file.tensor((g, op.inputs[0])).shape[3] // depth if window else 1
            size = depth * math.prod(window) + 1
            if groups * size**2 <= _MOST_NUMBERS:
                found[key] = groups, size, size
    return found


def rows(op: FileOperator, operation: Operation, values: Values) -> list[Array]:
    """What each of the `measured` tensors multiplies in this run of the operator."""
    inputs: Any = operation.inputs
    x, options = jnp.asarray(values[inputs[0]]), dict(operation.options)
    if op.kind == forms.LSTM:
        return [x, values[operation.outputs[0]]]
    if op.kind not in _CONVOLUTIONS:
        return [x]
    patches = lax.conv_general_dilated_patches(
        x,
        values[inputs[1]].shape[1:3],
        options["strides"],
        options["padding"],
        rhs_dilation=options["dilations"],
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
    )
    return [patches]


def of_rows(rows: Array) -> Array:
    """The sums over `[rows, groups, width]` that `products` and `means` read."""
    power = jnp.square(rows).mean(-1, keepdims=True)
    ones = jnp.ones_like(power)
    left = jnp.concatenate([rows * jnp.where(power > 1e-30, 1 / power, 0), ones], -1)
    return jnp.einsum("rgi,rgj->gij", left, jnp.concatenate([rows, ones], -1), precision="highest")


def products(sums: np.ndarray) -> np.ndarray:
    """The sum of the rows' outer products. Rows are normalized, so that quiet ones count too."""
    return sums[:, :-1, :-1]


def means(sums: np.ndarray) -> np.ndarray:
    return sums[:, -1, :-1] / np.maximum(sums[:, -1, -1:], 1)
