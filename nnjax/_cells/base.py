"""What a cell tells the driver about itself.

A cell's step is a plain JAX function of one row at one time. The driver traces it, and finds
its products in the jaxpr. What depends on the weights alone is computed once, before the loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._numerics.integer_matrix import HybridMatrix, matrix_of
from nnjax._numerics.matrix import Matrix
from nnjax._numerics.policy import Policy
from nnjax._numerics.quantized import Weights, shape_of, to_float

State = Any  # an array `[..., width]`, or a named tuple of them


class Parameters:
    """What the parameter classes have in common. The sizes ignore axes stacked in front."""

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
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


class Arithmetic(NamedTuple):
    """How a float or hybrid cell uses its weights."""

    policy: Policy
    dtype: jnp.dtype  # of sums, gates and state
    dropout: Array | None  # factors for the h that enters the recurrent product

    def matrix(self, weights: Weights) -> Matrix | HybridMatrix:
        """Weights to multiply by with `@`."""
        return matrix_of(weights, self.policy, self.dtype)

    def vector(self, weights: Weights | None) -> Array | None:
        """Weights that act element by element, if there are any."""
        return None if weights is None else to_float(weights).astype(self.dtype)

    def dropped(self, h: Array) -> Array:
        return h if self.dropout is None else h * self.dropout.astype(h.dtype)

    def biased(self, sums: Array, bias: Array | None) -> Array:
        return sums if bias is None else bias.astype(self.dtype) + sums


def input_sum(params: Any, use: Arithmetic, x: Array, aux: Array | None, bias: Any) -> Array:
    """b + W·x + Waux·aux, of which the first and the last may be absent."""
    sums = use.biased(use.matrix(params.input_weights) @ x, bias)
    return sums if aux is None else sums + use.matrix(params.aux_weights) @ aux


@dataclasses.dataclass(frozen=True)
class VectorSpec:
    width: int
    dtype: str | None = None  # None for any float
    scale: float = 1.0
    zero_point: int = 0

    def zeros(self, batch: tuple[int, ...], float_dtype: DTypeLike) -> Array:
        return jnp.full((*batch, self.width), self.zero_point, self.dtype or float_dtype)


class CellSpecs(NamedTuple):
    input: VectorSpec
    aux: VectorSpec | None
    output: VectorSpec
    state: Any  # specs, in the structure of the state


class Cell(NamedTuple):
    """One kind of cell."""

    # Checks parameters, which errors call by the given name, and measures them.
    specs: Callable[[Any, str], CellSpecs]
    # (params, arithmetic, x, aux, state) -> (y, state), for one row
    step: Callable[[Any, Arithmetic, Array, Any, State], tuple[Array, State]]
    # The fields that `quantize` rounds, each with its number of scales.
    scale_counts: Callable[[Any], dict[str, int]] = lambda _: {}
    is_integer: bool = False
