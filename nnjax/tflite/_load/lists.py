"""TensorFlow's `TensorList` operators. A list is an array with its items along the first axis.

A new list may leave the sizes of its items open. Those sizes are 0 until the first item is set.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.failures import only_if
from nnjax._graph.operators import OPERATORS
from nnjax._graph.operators.shapes import Ints, one, several
from nnjax._graph.tensor import Outputs, Tensor
from nnjax.tflite._format.graph import CUSTOM

PREFIX = CUSTOM + "FlexTensorList"


def reserve(outputs: Outputs, *, shape: Ints, count: Ints) -> Array:
    return jnp.zeros([one(count), *(max(size, 0) for size in several(shape))], outputs[0].dtype)


def set_item(_: Outputs, items: Tensor, index: Tensor, item: Tensor) -> Array:
    shape, i = (items.shape[0], *item.shape), jnp.reshape(index.array, ())
    rows = items.shaped(*shape) if items.array.size else jnp.zeros(shape, item.dtype)
    written = lax.dynamic_update_index_in_dim(rows, item.array, i, 0) if len(rows) else rows
    message = f"an item is set outside the {len(rows)} that the list has."
    return only_if((i >= 0) & (i < len(rows)), written, message)


def get_item(outputs: Outputs, items: Tensor, index: Tensor) -> Array:
    return OPERATORS["GATHER"](outputs, items, index)


def length(_: Outputs, items: Tensor) -> np.ndarray:
    return np.array(items.shape[0])


def same(_: Outputs, items: Tensor) -> Array:
    """Implements FromTensor and Stack, which change nothing, since a list is an array already."""
    return items.array
