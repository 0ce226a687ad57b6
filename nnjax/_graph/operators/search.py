"""Operators that find elements."""

from jax import Array

from nnjax._graph.tensor import Outputs, Tensor, same_quantization
from nnjax._tensor import top_k as tensor_top_k


def top_k(outputs: Outputs, x: Tensor, *, k: int, last_of_ties: bool) -> tuple[Array, Array]:
    if x.dtype.itemsize == 1:
        same_quantization(outputs[0], x)
    if not x.shape or not 1 <= k <= x.shape[-1]:
        raise ValueError(
            f"k is {k}, but must be from 1 to the last size of {x.name}, {list(x.shape)}."
        )
    return tensor_top_k.top_k(x.array, k, ties="last" if last_of_ties else "first")
