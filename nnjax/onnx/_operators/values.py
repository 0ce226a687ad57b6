"""The values that operators take.

A NumPy array is *known*: it follows from the file's constants and from shapes, so it is there while
the model is traced, and can itself serve as a shape. Any other tensor is a JAX array.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_ELEMENTS = 2**31 - 1  # of a tensor whose shape is computed

Tensor = Any  # a NumPy array or a JAX array
Namespace = Any  # `numpy` where a node is computed at once, and else `jax.numpy`
# An operand that must be known. In older opsets many of these are attributes, and come as lists.
Known = Annotated[Any, "known"]
# An operand that must be known or `Counted`.
Bound = Annotated[Any, "known", "counted"]


class NotKnown(ValueError):
    """A shape would depend on a value that is only there at run time."""


@dataclasses.dataclass(frozen=True)
class Counted:
    """An integer inside a loop that follows from the loop's counter and from known values."""

    traced: jax.Array
    step: jax.Array  # the counter
    steps: int
    at: Callable[[int], np.ndarray]  # its value at a step

    def table(self) -> np.ndarray:
        return np.stack([self.at(step) for step in range(self.steps)])


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def namespace(x: Tensor) -> Namespace:
    """Known weights are rearranged in NumPy, or XLA would do that again at every call."""
    return np if is_known(x) else jnp


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def integers(value: Known) -> list[int]:
    return [int(n) for n in np.ravel(value)]


def integer(value: Known) -> int:
    return int(np.asarray(value).item())


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    """A few bytes of a file can ask for a tensor of any size."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"the shape {list(shape)} has 2^31 elements or more, past nnjax's limit")
    return tuple(shape)


def jax_type(dtype: Any) -> np.dtype:
    """JAX has 64 bits only in x64 mode."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def cast(x: Tensor, dtype: Any) -> Tensor:
    """A known value keeps its 64 bits."""
    return x.astype(dtype if is_known(x) else jax_type(dtype))


def wide(x: Tensor) -> Tensor:
    """Sums of 16-bit floats are taken in float32."""
    return x.astype(np.float32) if is_float(x) and x.dtype.itemsize < 4 else x


def narrowed(x: Any) -> Any:
    """A known value in a type that JAX has. Integers saturate, since 2^63 - 1 means "no end"."""
    if not is_known(x) or (dtype := jax_type(x.dtype)) == x.dtype:
        return x
    # A filled tensor takes no memory, and should not start to.
    if x.size > 1 and not any(x.strides):
        return np.broadcast_to(narrowed(x.flat[0]), x.shape)
    if dtype.kind in "iu":
        x = np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype)


def along(axis: int, rank: int, vector: Tensor) -> Tensor:
    """Shapes a vector so that it broadcasts along one axis."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])
