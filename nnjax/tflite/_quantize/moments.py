"""The second moments of the inputs that each weight tensor multiplies, for `compensation`.

A product is seen as a stack of matrices `[groups, units, width]`, where the groups are those of a
grouped convolution. Each matrix multiplies rows of length `width`: a dense layer's inputs, or the
patches under a convolution's window.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import operands
from nnjax._graph.graph import Operation
from nnjax._graph.lowering import Values
from nnjax.tflite._format.graph import File, FileOperator, Key
from nnjax.tflite._format.links import keys, operators_of
from nnjax.tflite._quantize import forms

# The most elements in one product's moments. Their memory grows with the square of the width, and
# the time to round the weights with its cube.
_MOST_NUMBERS = 1025**2
_CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D"


def _order(op: FileOperator, rank: int) -> tuple[int, ...]:
    """Returns the permutation that puts the units first, then a row's axes as in JAX's patches."""
    orders = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
    return orders.get(op.kind, tuple(range(rank)))


def as_rows(op: FileOperator, weights: np.ndarray) -> np.ndarray:
    """Returns the weights as a matrix `[units, width]`."""
    moved = weights.transpose(_order(op, weights.ndim))
    return moved.reshape(len(moved), -1)


def from_rows(op: FileOperator, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Inverts `as_rows`, for weights of the given shape."""
    order = _order(op, len(shape))
    return rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def measured(op: FileOperator) -> list[int]:
    """Returns the indices of the operator's weight tensors for which moments are collected.

    An LSTM's gates all multiply the same inputs, so the forget gate's weights stand for them all.
    """
    if op.kind == forms.LSTM:
        given = operands.named(operands.LSTM, op.inputs, -1)
        return [given["input_weights_f"], given["recurrent_weights_f"]]
    return [op.inputs[1]] if op.kind in ("FULLY_CONNECTED", *_CONVOLUTIONS) else []


def shapes(file: File) -> dict[Key, tuple[int, int, int]]:
    """Returns the shape of the moments, by the weights' key. Very wide products are left out."""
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
    """Returns the array that each of the `measured` tensors multiplies in this invocation.

    For an LSTM's recurrent weights that is its output, which is the same h one time step later.
    """
    inputs = [index for index in operation.inputs if index is not None]
    x = jnp.asarray(values[inputs[0]])
    options = dict(operation.options)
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
    """Returns the moments `[groups, width + 1, width + 1]` of inputs `[rows, groups, width]`.

    The extra last row holds the plain sum of the inputs, and their count. Read the result with
    `products` and `means`.
    """
    power = jnp.square(rows).mean(-1, keepdims=True)
    ones = jnp.ones_like(power)
    left = jnp.concatenate([rows * jnp.where(power > 1e-30, 1 / power, 0), ones], -1)
    return jnp.einsum("rgi,rgj->gij", left, jnp.concatenate([rows, ones], -1), precision="highest")


def products(sums: np.ndarray) -> np.ndarray:
    """Returns the sum of the inputs' outer products, `[groups, width, width]`.

    Each input was normalized to an RMS of 1, so that quiet ones count as much as loud ones.
    """
    return sums[:, :-1, :-1]


def means(sums: np.ndarray) -> np.ndarray:
    """Returns the mean of the inputs, `[groups, width]`."""
    return sums[:, -1, :-1] / np.maximum(sums[:, -1, -1:], 1)
