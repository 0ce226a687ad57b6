"""The interface between a built-in cell and the code in `_sequence` that runs it.

A cell's step is a plain JAX function of one row at one time. The driver traces it, and finds its
matrix products in the jaxpr. Anything that depends only on the weights is computed once, before the
loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base.types import PyTree
from nnjax._numerics.integer_matrix import HybridMatrix, matrix_of
from nnjax._numerics.matrix import Matrix
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import Weights, shape_of, to_float

# A built-in cell's state is an array `[..., width]` or an `LSTMState`. A user's is any pytree.
State: TypeAlias = PyTree


class Parameters:
    """The base of the parameter classes. Its sizes ignore leading axes, as of stacked layers."""

    def replace(self, **fields: object) -> Self:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    @property
    def input_size(self) -> int:
        """The width of x."""
        return self._columns("input_weights")

    @property
    def units(self) -> int:
        """The number of units, which is `output_size` unless an LSTM has a projection."""
        if getattr(self, "projection_weights", None) is None:
            return self.output_size
        return self._columns("projection_weights")

    @property
    def output_size(self) -> int:
        """The width of y."""
        return self._columns("recurrent_weights")

    def _columns(self, field: str) -> int:
        return shape_of(getattr(self, field))[-1]


P = TypeVar("P", bound=Parameters)


class Arithmetic(NamedTuple):
    """The settings of one call with which a float or hybrid cell applies its weights."""

    policy: Policy
    dtype: jnp.dtype  # of sums, gates and state
    dropout: Array | None  # factors for the h that enters the recurrent product

    def matrix(self, weights: Weights) -> Matrix | HybridMatrix:
        """Wraps the weights so that `matrix @ v` computes W·v under the policy."""
        return matrix_of(weights, self.policy, self.dtype)

    def vector(self, weights: Weights | None) -> Array | None:
        """Converts element-wise weights, such as peepholes, to `dtype`. None stays None."""
        return None if weights is None else to_float(weights).astype(self.dtype)

    def dropped(self, h: Array) -> Array:
        """Applies recurrent dropout to h, if there is any."""
        return h if self.dropout is None else h * self.dropout.astype(h.dtype)

    def biased(self, sums: Array, bias: Array | None) -> Array:
        return sums if bias is None else bias.astype(self.dtype) + sums


class InputWeights(Protocol):
    """The fields that multiply the inputs of an RNN, a GRU or an LSTM."""

    @property
    def input_weights(self) -> Weights: ...

    @property
    def aux_weights(self) -> Weights | None: ...


def input_sum(
    params: InputWeights, use: Arithmetic, x: Array, aux: Array | None, bias: Array | None
) -> Array:
    """Returns b + W·x + Waux·aux, without the first or last term if `bias` or `aux` is None."""
    sums = use.biased(use.matrix(params.input_weights) @ x, bias)
    if aux is None or params.aux_weights is None:
        return sums
    return sums + use.matrix(params.aux_weights) @ aux


@dataclasses.dataclass(frozen=True)
class VectorSpec:
    """The width, dtype and quantization of a cell's input, its output or a part of its state."""

    width: int
    dtype: str | None = None  # None for any float
    scale: float = 1.0
    zero_point: int = 0

    def zeros(self, batch: tuple[int, ...], float_dtype: DTypeLike) -> Array:
        """Returns a batch of vectors that stand for zero, so integers hold the zero point."""
        return jnp.full((*batch, self.width), self.zero_point, self.dtype or float_dtype)


class CellSpecs(NamedTuple):
    """The vectors that a cell with given parameters takes and returns."""

    input: VectorSpec
    aux: VectorSpec | None
    output: VectorSpec
    state: PyTree  # a `VectorSpec` in place of each array of the state


class Cell(NamedTuple, Generic[P]):
    """The functions that define one kind of built-in cell, whose parameter class is P."""

    # (params, name) -> specs. It also checks the parameters, which errors call by that name.
    specs: Callable[[P, str], CellSpecs]
    # (params, arithmetic, x, aux, state) -> (y, state), for one row
    step: Callable[[P, Arithmetic, Array, Any, State], tuple[Array, State]]
    # params -> the number of scales for each field that `quantize` rounds
    scale_counts: Callable[[P], dict[str, int]] = lambda _: {}
    is_integer: bool = False
