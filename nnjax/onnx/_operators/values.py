"""The values that operators take.

A NumPy array is *known*: it follows from the file's constants and from shapes, so it is there while
the model is traced, and can itself serve as a shape. Any other tensor is a JAX array.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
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


class TooLargeToFold(Exception):
    """A node that was being computed at once must be left to XLA."""


_largest_folded = contextvars.ContextVar("largest_folded", default=MAX_ELEMENTS)


@dataclasses.dataclass(frozen=True)
class Counted:
    """An integer inside a loop that follows from the loop's counter and from known values."""

    traced: jax.Array
    step: jax.Array  # the counter
    table: Callable[[], np.ndarray]  # its values at all the steps


@contextlib.contextmanager
def folding(largest: int) -> Iterator[None]:
    """Computes at once, even with JAX's functions, unless a shape has more elements than this."""
    token = _largest_folded.set(largest)
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            yield
    finally:
        _largest_folded.reset(token)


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


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    """A few bytes of a file can ask for a tensor of any size."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"the shape {list(shape)} has 2^31 elements or more, past nnjax's limit")
    if math.prod(shape) > _largest_folded.get():
        raise TooLargeToFold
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
    """A known value in a type that JAX has. An integer near 2^63 means "no end", and saturates."""
    if not is_known(x) or (dtype := jax_type(x.dtype)) == x.dtype:
        return x
    if dtype.kind in "iu":
        exact, x = x, np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if (lost := (x != exact) & (np.abs(np.float64(exact)) < 2**62)).any():
            raise ValueError(f"the integer {exact[lost][0]} needs JAX's x64 mode")
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype)


def along(axis: int, rank: int, vector: Tensor) -> Tensor:
    """Shapes a vector so that it broadcasts along one axis."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def root(x: Tensor, exponent: float = 0.5) -> Tensor:
    """A power between 0 and 1. Its slope at zero is zero, so padding makes no gradient NaN."""
    return jnp.sqrt(x) if exponent == 0.5 else jnp.power(x, exponent)


@root.defjvp
def _root_jvp(exponent: float, primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    (x,), (tangent,) = primals, tangents
    y = root(x, exponent)
    return y, tangent * (exponent * y / jnp.where(x == 0, 1, x))
