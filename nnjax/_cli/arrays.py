"""Reads the arrays in `.npy` and `.npz` files a piece at a time, to save memory."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np


class StoredArray:
    """An array in a file. Only its header is read up front, and nothing is ever unpickled."""

    def __init__(
        self, path: Path, archive: zipfile.ZipFile | None = None, member: str = ""
    ) -> None:
        self.path, self._archive, self._member = path, archive, member
        self.name = member.removesuffix(".npy") if archive else None
        with self._opened() as file:
            self.shape, _, self.dtype = _header(file)

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.name!r} of {self.path}"

    def pieces(self, sizes: Iterator[int]) -> Iterator[np.ndarray]:
        """Yields consecutive runs of elements in row-major order, one for each of `sizes`."""
        with self._opened() as file:
            _, by_columns, _ = _header(file)
            if by_columns:  # in Fortran order no sample is contiguous, so read the whole array
                file.seek(0)
                file = io.BytesIO(np.lib.format.read_array(file).tobytes())
            for size in sizes:
                content = file.read(size * self.dtype.itemsize)
                if len(content) < size * self.dtype.itemsize:
                    raise ValueError("it is truncated.")
                yield np.frombuffer(content, self.dtype)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        opened = self._archive.open(self._member) if self._archive else self.path.open("rb")
        with _reading(self.path), opened as file:
            yield file


def arrays_in(path: Path, stack: contextlib.ExitStack) -> list[StoredArray]:
    """Returns the arrays in a `.npy` or `.npz` file. An archive stays open until `stack` closes."""
    with path.open("rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start == np.lib.format.MAGIC_PREFIX:
        return [StoredArray(path)]
    with _reading(path):
        if not start.startswith(b"PK"):
            raise ValueError("it is another format." if start else "it is empty.")
        archive = stack.enter_context(zipfile.ZipFile(path))
        if not (members := [name for name in archive.namelist() if name.endswith(".npy")]):
            raise ValueError("it is a zip archive that holds no array.")
    return [StoredArray(path, archive, member) for member in members]


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = np.lib.format.read_magic(file)
    return getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")(file)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy and zipfile pass on whatever their parsers raise
        formats = ".npz" if path.suffix.lower() == ".npz" else ".npy or .npz"
        raise ValueError(f"Cannot read {path} as {formats} data: {error}") from None
