"""What a cell tells the driver about itself.

A cell is a few named affine maps and a step function of element-wise maths that calls
them. It never multiplies by a matrix itself. That leaves the driver free to move
products, and their derivatives, out of the loop, for every cell alike.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base.pytree import pytree, static

State = Any  # an array `[..., width]`, or a named tuple of them
Vectors = dict[str, Any]  # arrays, or None where absent


class Affine(NamedTuple):
    """bias + input·x + aux·aux + recurrent·v, summed in that order.

    x and aux are the step's inputs, and v is a value that the step computes. Absent
    terms drop out.
    """

    bias: Any = None
    input: Any = None
    aux: Any = None
    recurrent: Any = None


class Apply(Protocol):
    """Evaluates the affine map `name`. A step calls each of its maps once."""

    def __call__(self, name: str, v: Array | None = None) -> Array: ...


@pytree
class Recurrence:
    """A cell's parameters, sorted by the way that they act."""

    maps: dict[str, Affine]
    # Weights that act element by element. The step gets them with batch axes in front.
    vectors: Vectors
    # (apply, vectors, state) -> (y, state). It must not close over arrays.
    step: Callable[[Apply, Vectors, State], tuple[Array, State]] = static()
    # The values that stand for zero in (y, state). The driver takes them from the ports.
    zeros: Any = static(default=None)


@dataclasses.dataclass(frozen=True)
class Port:
    """The last axis of an array that a cell takes or gives."""

    width: int
    dtype: str | None = None  # None for any float
    scale: float = 1.0
    zero_point: int = 0

    def zeros(self, batch: tuple[int, ...], float_dtype: DTypeLike) -> Array:
        return jnp.full((*batch, self.width), self.zero_point, self.dtype or float_dtype)


class Ports(NamedTuple):
    input: Port
    aux: Port | None
    output: Port
    state: Any  # ports, in the structure of the state


class Cell(NamedTuple):
    """One kind of cell."""

    # Checks parameters, which errors call by the given name, and measures them.
    ports: Callable[[Any, str], Ports]
    recurrence: Callable[[Any], Recurrence]
    # The fields that `quantize` rounds, each with its number of scales. None for integer cells.
    blocks: Callable[[Any], dict[str, int]] | None = None
