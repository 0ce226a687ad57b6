"""What a cell tells the driver about itself.

A cell is a few named affine maps and a step function of element-wise maths that calls
them. It never multiplies by a matrix itself. That leaves the driver free to move
products, and their derivatives, out of the loop, for every cell alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from nnjax._pytree import pytree, static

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


class Widths(NamedTuple):
    """The last axis of each array that a cell takes."""

    input: int
    aux: int | None
    state: Any  # ints, in the structure of the state


class Cell(NamedTuple):
    """One kind of cell."""

    # Checks parameters, which errors call by the given name, and measures them.
    widths: Callable[[Any, str], Widths]
    recurrence: Callable[[Any], Recurrence]
