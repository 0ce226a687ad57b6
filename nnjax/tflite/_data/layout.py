"""Fits one array to one input: splits it into invocations, and converts its values."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from nnjax.tflite._format.graph import FileTensor
from nnjax.tflite._load import floats
from nnjax.tflite._load.model import info_of

Shape = tuple[int, ...]


class Source(Protocol):
    """An array, which need not be in memory."""

    @property
    def shape(self) -> Shape: ...

    def pieces(self, sizes: Iterator[int]) -> Iterator[np.ndarray]:
        """Yields consecutive flat pieces of the given sizes, in row-major order."""


class Layout(NamedTuple):
    """How an array divides into the values that one input takes at each invocation."""

    leading: Shape  # the axes that count invocations: (), (frames,) or (streams, frames)
    shape: Shape  # of the input at one invocation
    has_batch: bool = True  # whether the array has the input's first axis
    is_cut: bool = False  # whether a recording was cut into chunks
    unused: int = 0  # the elements at the end of each stream that are too few for a frame

    def inputs(self, source: Source) -> Iterator[np.ndarray]:
        """Yields the input for each invocation, and skips the unused end of each stream."""
        *streams, frames = self.leading or (1,)
        size = math.prod(self.shape)
        numbers = (n for _ in range(math.prod(streams)) for n in range(frames + 1))
        pieces = source.pieces(size if n < frames else self.unused for n in numbers)
        for count, piece in enumerate(pieces, 1):
            if count % (frames + 1):
                yield piece.reshape(self.shape)


def layout_of(given: Shape, tensor: FileTensor, *, splits: int, cuts: bool) -> Layout | None:
    """Returns how an array divides into invocations, or None if it does not fit the input.

    The array may leave out any of the input's axes of size 1, and may have up to two more axes in
    front. For an input of shape (1, 8), an array of shape (30, 8) is 30 frames.

    Args:
        given: The array's shape.
        tensor: The input.
        splits: Decides what the array holds along the input's first axis, if that is open. With
            fewer than this many axes before it, the axis counts samples or frames. Otherwise it is
            the batch of one invocation.
        cuts: Whether a recording may be cut into chunks of the input's length.
    """
    needed = info_of(tensor).shape
    rest = list(given)  # the array's axes that are not matched yet
    shape = list[int]()
    has_batch = True
    for axis, size in reversed(list(enumerate(needed))):
        has_batch = bool(rest) and size in (None, rest[-1])
        if not has_batch and size != 1 and (axis, size) != (0, None):
            return _in_chunks(given, needed) if cuts else None
        shape.insert(0, rest.pop() if has_batch else 1)
    has_rows = has_batch and len(needed) > 1 and needed[0] is None and shape[0] != 1
    if has_rows and len(rest) < splits:
        return Layout((*rest, shape[0]), (1, *shape[1:]), has_batch=False)
    return Layout(tuple(rest), tuple(shape), has_batch) if len(rest) <= 2 else None


def _in_chunks(given: Shape, needed: tuple[int | None, ...]) -> Layout | None:
    """Returns the layout that cuts a long recording into chunks, or None if none fits.

    The input's first axis that is longer than 1 is taken for time. For an input of shape (1, 10,
    8), an array of shape (35, 8) gives three frames and five unused rows.
    """
    if None in needed[1:]:
        return None
    shape = tuple(size or 1 for size in needed)
    chunk, *features = (size for size in shape if size != 1)
    time = len(given) - len(features) - 1
    # If the input has no feature axis, a matrix whose rows have the wrong length is more likely a
    # mistake than a set of recordings.
    if time not in ((0, 1) if features else (0,)) or list(given[time + 1 :]) != features:
        return None
    count, rest = divmod(given[time], chunk)
    unused = rest * math.prod(features)
    return Layout((*given[:time], count), shape, False, True, unused) if count else None


def array_of(name: str, value: object) -> np.ndarray:
    """Returns the data for the input `name` as an array. Refuses ragged or non-numeric data."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"input {name!r} is ragged: its rows differ in length.") from None
    if array.dtype == object and len({np.shape(item) for item in array.flat}) > 1:
        raise ValueError(f"input {name!r} is ragged: its rows differ in length.")
    if not is_numeric(array.dtype):
        raise ValueError(f"input {name!r} must hold real numbers, got {array.dtype}.")
    return array


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def converted(name: str, values: np.ndarray, tensor: FileTensor) -> np.ndarray:
    """Returns the values in the input's dtype.

    A quantized input takes either codes of its own dtype, or floats, which are quantized here.
    """
    if values.dtype.name == tensor.type or tensor.dtype.kind == "f":
        return values.astype(tensor.dtype, copy=False)
    if floats.has_scale(tensor) and tensor.dtype.itemsize <= 2:
        if values.dtype.kind in "iu":
            raise ValueError(
                f"input {name!r} is quantized, and {values.dtype} could be its codes or real "
                f"values. Give codes as {tensor.type}, and real values as floats."
            )
        if np.isnan(values).any():
            raise ValueError(f"input {name!r} holds NaN, for which {tensor.type} has no code.")
        return floats.codes(tensor.type, tensor.quantization, np.float32(values)).astype(
            tensor.dtype
        )
    with np.errstate(invalid="ignore"):
        result = values.astype(tensor.dtype)
    if (wrong := result != values).any():
        raise ValueError(f"input {name!r} is {tensor.type}, which cannot hold {values[wrong][0]}.")
    return result
