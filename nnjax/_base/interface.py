"""What loaded `.tflite` and ONNX models share: their interface, and the checks of a call."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.types import PyTree

T = TypeVar("T")


class ArrayType(Protocol):
    """Anything that has a shape and a dtype, such as a `TensorInfo` or a `ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int | None, ...]: ...

    @property
    def dtype(self) -> DTypeLike: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """The shape, dtype and quantization of one input or output of a model.

    Attributes:
        shape: The size of each axis, or None for a size that the file leaves open.
        dtype: A NumPy dtype.
        scale: The quantization scale: an integer q stands for `scale * (q - zero_point)`.
            None if the tensor is not quantized.
        zero_point: The integer that stands for 0.0. It is 0 if the tensor is not quantized.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    scale: float | None
    zero_point: int


@runtime_checkable
class LoadedModel(Protocol):
    """The interface that a loaded `.tflite` model and a loaded ONNX model both have."""

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    params: dict[str, Array]

    def __call__(self, params: PyTree, /, *inputs: Any, state: PyTree = None) -> PyTree: ...

    def _initial_state(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Returns the state that `state=None` stands for, given the types of the inputs."""


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], verb: str = "load") -> Iterator[None]:
    """Puts "Cannot load <path>: ", or another verb, before any `ValueError` from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot {verb} {os.fspath(path)}: {error}") from None


def check_names(name: str, value: object) -> None:
    """Raises a TypeError unless the option is None or a mapping."""
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict of names, got {checks.describe(value)}.")


def inputs_by_name(
    names: Sequence[str], inputs: Sequence[T], named_inputs: Mapping[str, T]
) -> dict[str, T]:
    """Merges a call's positional and keyword inputs into one dict, in the order of `names`."""
    if len(inputs) == len(names) and not named_inputs:
        return dict(zip(names, inputs, strict=True))
    if len(inputs) > len(names) or set(named_inputs) != set(names[len(inputs) :]):
        raise TypeError(
            f"The model takes the inputs {list(names)}, got {len(inputs)} by position "
            f"and {list(named_inputs)} by name."
            + (" One called state goes by position." * ("state" in names))
        )
    rest = (named_inputs[name] for name in names[len(inputs) :])
    return dict(zip(names, [*inputs, *rest], strict=True))


def fit(name: str, value: object, needed: ArrayType) -> Array:
    """Returns `value` as an array of the needed shape and dtype, or raises an error.

    A float array is converted to the needed float dtype. Any other dtype must match.
    """
    array = checks.array(name, value)
    dtype = jax.dtypes.canonicalize_dtype(needed.dtype)
    if array.dtype != dtype:
        if not (jnp.issubdtype(dtype, jnp.floating) and checks.is_float(array)):
            checks.dtype(name, array, str(dtype))
        array = array.astype(dtype)
    if array.shape != needed.shape and not shape_fits(array.shape, needed.shape):
        raise ValueError(f"{name} has shape {array.shape}, but must be {needed.shape}.")
    return array


def shape_fits(shape: Sequence[int], needed: Sequence[int | None]) -> bool:
    """Returns whether `shape` matches `needed`, in which None matches any size."""
    pairs = zip(needed, shape, strict=False)
    return len(shape) == len(needed) and all(n in (None, size) for n, size in pairs)


def as_arrays(name: str, given: object) -> dict[str, Array]:
    if not isinstance(given, (dict, Mapping)):  # a dict is far quicker to recognize
        raise TypeError(f"{name} must be a dict by tensor name, got {checks.describe(given)}.")
    return {
        key: value if isinstance(value, Array) else checks.array(f"{name}[{key!r}]", value)
        for key, value in given.items()
    }


def fit_all(name: str, given: object, needed: Mapping[str, ArrayType]) -> dict[str, Array]:
    """Applies `fit` to each entry of a dict, which must have exactly the keys of `needed`."""
    given = as_arrays(name, given)
    if given.keys() != needed.keys():
        missing = [key for key in needed if key not in given]
        unknown = [key for key in given if key not in needed]
        raise ValueError(f"{name} lacks {missing}, and has the unknown {unknown}.")
    return {key: fit(f"{name}[{key!r}]", given[key], kind) for key, kind in needed.items()}


def check_storable(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Refuses a fine-tuned weight that is NaN, or too large for the float dtype of its file."""
    largest = float(jnp.finfo(dtype).max)
    if not (np.abs(values.astype(np.float64)) <= largest).all():
        raise ValueError(f"params[{name!r}] holds NaN, or a value beyond ±{largest:g}.")
