"""Calibration data from a `.npz` file, read one sample at a time."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from nnjax.tflite import TensorInfo


class Samples:
    """An array for each input, by name or in order.

    It has one more axis in front for the samples, or two for streams and their invocations. Where
    the input's first axis has the size 1, the array may leave that out.
    """

    def __init__(self, path: Path, inputs: Mapping[str, TensorInfo]) -> None:
        self._path, self._inputs = path, inputs
        with self._opened() as arrays:
            leading = {name: array.leading for name, array in zip(inputs, arrays, strict=True)}
        if len(set(leading.values())) > 1:
            raise ValueError(f"The arrays in {path} differ in their numbers of samples: {leading}.")
        self._leading = next(iter(leading.values()))

    def __len__(self) -> int:
        return self._leading[0]

    def __str__(self) -> str:
        if len(self._leading) == 1:
            return f"{len(self):,} samples, each from a fresh state"
        return f"{len(self):,} streams of {self._leading[1]:,} invocations"

    def __iter__(self) -> Iterator[Any]:
        with self._opened() as arrays:
            for _ in range(len(self)):
                sample = tuple(array.read() for array in arrays)
                yield sample if len(self._leading) == 1 else list(zip(*sample, strict=True))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[list["_Array"]]:
        try:
            with zipfile.ZipFile(self._path) as archive, contextlib.ExitStack() as stack:
                stored = [name.removesuffix(".npy") for name in archive.namelist()]
                names = list(self._inputs)
                numbered = [f"arr_{i}" for i in range(len(names))]
                fits = (n for n in (names, numbered) if set(n) <= set(stored))
                chosen = stored if len(stored) == len(names) == 1 else next(fits, None)
                if chosen is None:
                    raise ValueError(f"it has the arrays {stored}, but the inputs are {names}.")
                yield [
                    _Array(name, stack.enter_context(archive.open(f"{name}.npy")), info.shape)
                    for name, info in zip(chosen, self._inputs.values(), strict=True)
                ]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"Cannot read {self._path} as .npz data: {error}") from None


class _Array:
    def __init__(self, name: str, file: IO[bytes], needed: tuple[int | None, ...]) -> None:
        version = np.lib.format.read_magic(file)
        header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
        shape, by_columns, self._dtype = header(file)
        self.leading, sizes = _split(name, shape, needed)
        self._file, self._shape = file, (*self.leading[1:], *sizes)
        if by_columns:  # no sample lies in one piece
            file.seek(0)
            self._file = io.BytesIO(np.lib.format.read_array(file).tobytes())

    def read(self) -> np.ndarray:
        content = self._file.read(math.prod(self._shape) * self._dtype.itemsize)
        return np.frombuffer(content, self._dtype).reshape(self._shape)


def _split(
    name: str, shape: tuple[int, ...], needed: tuple[int | None, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the axes in front, and the shape of one input."""
    for left_out in (0, 1) if needed[:1] in ((1,), (None,)) else (0,):
        count = len(shape) - len(needed) + left_out
        sizes = (1,) * left_out + shape[count:]
        if count in (1, 2) and all(
            n in (None, size) for n, size in zip(needed, sizes, strict=True)
        ):
            return shape[:count], sizes
    raise ValueError(
        f"{name!r} has the shape {shape}, but must be {needed} with an axis for the samples in "
        "front, or two for streams."
    )
