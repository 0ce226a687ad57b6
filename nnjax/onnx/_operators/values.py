"""The kinds of value that operators take, and helpers for them.

A NumPy array is *known*: it follows from the file's constants and from shapes. So it is available
while the model is traced, and can itself serve as a shape. Any other tensor is a JAX array.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Annotated, Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnjax._base.interface import TensorInfo
from nnjax._base.types import AnyArray

MAX_ELEMENTS = 2**31 - 1  # of a tensor whose shape is computed

Tensor: TypeAlias = AnyArray  # NumPy if it is known, and otherwise JAX
# Anything that passes between nodes: a tensor, a sequence (`Tensors`), a `Counted` integer, or None
# for an absent one. The file decides which, so the type checker cannot.
Value: TypeAlias = Any
Namespace: TypeAlias = ModuleType  # `numpy` while a node is constant-folded, otherwise `jax.numpy`
# An operand that must be known. In older opsets many of these are attributes, and come as lists.
# `Operator` reads this mark and the next at run time, and would not find one inside a union.
Known = Annotated[Any, "known"]
# An operand that must be known or `Counted`.
Bound = Annotated[Any, "known", "counted"]


class NotKnown(ValueError):
    """A shape would depend on a value that is only available at run time."""


class TooLargeToFold(Exception):
    """Abandons the constant folding of a node whose result is too large, to leave it to XLA."""


_largest_folded = contextvars.ContextVar("largest_folded", default=MAX_ELEMENTS)


@dataclasses.dataclass(frozen=True)
class Counted:
    """A traced integer inside a loop that follows from the loop's counter and known values.

    Its value at every step can be computed while tracing. That lets `Slice` prove that a slice such
    as `x[2 * i : 2 * i + 2]` always has the same size, so the loop need not be unrolled.
    """

    traced: jax.Array
    step: jax.Array  # the loop's counter
    table: Callable[[], np.ndarray]  # computes the values of `traced` at all the steps, stacked


@contextlib.contextmanager
def folding(largest: int) -> Iterator[None]:
    """A context for constant folding, in which even JAX's functions are evaluated at once.

    Inside it, `bounded` raises `TooLargeToFold` for a shape of more than `largest` elements.
    """
    token = _largest_folded.set(largest)
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            yield
    finally:
        _largest_folded.reset(token)


def is_known(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray | np.generic)


def namespace(x: Tensor) -> Namespace:
    """Returns `numpy` for a known array, and otherwise `jax.numpy`.

    Known weights are thus rearranged once in NumPy, where XLA would do it again at every call.
    """
    return np if is_known(x) else jnp


def is_float(x: Tensor | TensorInfo) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def integers(value: Known) -> list[int]:
    return [int(n) for n in np.ravel(value)]


def integer(value: Known) -> int:
    return int(np.asarray(value).item())


def bounded(shape: Sequence[int]) -> tuple[int, ...]:
    """Checks that a shape is small enough to allocate, and returns it as a tuple.

    Call this before making a tensor whose shape comes from the file, since a few bytes can ask for
    any size.
    """
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"the shape {list(shape)} has 2^31 elements or more, past nnjax's limit")
    if math.prod(shape) > _largest_folded.get():
        raise TooLargeToFold
    return tuple(shape)


def jax_type(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype that JAX uses for `dtype`. Outside x64 mode, 64 bits become 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Casts `x` to `dtype`. A known value can have 64 bits even outside x64 mode."""
    return x.astype(dtype if is_known(x) else jax_type(dtype))


def wide(x: Tensor) -> Tensor:
    """Widens 16-bit floats to float32, so that sums are accumulated in that precision."""
    return x.astype(np.float32) if is_float(x) and x.dtype.itemsize < 4 else x


def narrowed(x: Value) -> Value:
    """Converts a known 64-bit array to 32 bits, unless JAX is in x64 mode.

    An integer that does not fit is an error, unless its magnitude is 2^62 or more. Files use such
    values to mean "no end", so they saturate.
    """
    if not is_known(x) or (dtype := jax_type(x.dtype)) == x.dtype:
        return x
    if dtype.kind in "iu":
        exact, x = x, np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if (lost := (x != exact) & (np.abs(np.float64(exact)) < 2**62)).any():
            raise ValueError(f"the integer {exact[lost][0]} needs JAX's x64 mode")
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype)


def along(axis: int, rank: int, vector: Tensor) -> Tensor:
    """Reshapes `vector` so that it broadcasts along `axis` of an array with `rank` axes."""
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def root(x: Tensor, exponent: float = 0.5) -> jax.Array:
    """Computes `x ** exponent` for an exponent between 0 and 1, with a derivative of 0 at x = 0.

    The true derivative there is infinite, so zero padding or silence would give NaN gradients.
    """
    return jnp.sqrt(x) if exponent == 0.5 else jnp.power(x, exponent)


@root.defjvp
def _root_jvp(
    exponent: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    y = root(x, exponent)
    return y, tangent * (exponent * y / jnp.where(x == 0, 1, x))
