"""An nnx module that holds layers. Unlike the other files here, this one imports its framework."""

from types import EllipsisType
from typing import Generic, TypeVar

import jax
from flax import nnx

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._numerics.quantized import is_quantized

T = TypeVar("T")


class Layers(nnx.Module, Generic[T]):
    """Keeps each array in a variable of its own, as `nnx.Optimizer` needs."""

    def __init__(self, layers: T) -> None:
        self.layers = nnx.data(jax.tree.map(_variables, layers, is_leaf=is_quantized))

    def __getitem__(self, index: EllipsisType) -> T:
        if index is not ...:
            raise TypeError(f"Read the layers with [...] first; got the index {index!r}.")
        return nnx.as_pure(self.layers)


def _variables(weights: PyTree) -> PyTree:
    """Wraps a float array in a trained `nnx.Param`, and anything else in plain variables."""
    if is_quantized(weights):
        return jax.tree.map(nnx.Variable, weights)
    weights = checks.array("each leaf of layers", weights)
    return nnx.Param(weights) if checks.is_float(weights) else nnx.Variable(weights)
