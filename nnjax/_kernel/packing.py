"""A matrix in the form that the product's inner loop reads straight through.

XLA does the packing, before the kernel is called.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._kernel.machine import Machine

BYTE_OFFSET = 128  # VNNI takes one side unsigned, so the vectors' codes are moved up by this


class Packing(NamedTuple):
    """How one matrix is packed: as `[groups, panels, depth, width]` of 32-bit words.

    A word is a float32, or the integers of as many consecutive depths as fit in it.
    """

    axes: tuple[tuple[int, ...], ...]  # the matrix's axes of groups, of depth, and of columns
    width: int
    operand: np.dtype  # the type in which the vectors are given

    def sizes(self, shape: tuple[int, ...]) -> list[int]:
        """The numbers of groups, of depths and of columns."""
        return [math.prod(shape[axis] for axis in axes) for axes in self.axes]

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        groups, depth, columns = self.sizes(shape)
        return groups, -(-columns // self.width), -(-depth // self._per_word), self.width

    def is_in_place(self, matrix: Any) -> bool:
        """Whether the panels can be read from the matrix as it is, with a stride."""
        order = [axis for axes in self.axes for axis in axes]
        whole = self.sizes(matrix.shape)[2] % self.width == 0
        return whole and order == sorted(order) and matrix.dtype == np.float32

    def pack(self, matrix: Array) -> Array:
        groups, panels, words, width = self.packed_shape(matrix.shape)
        stored = {"f": jnp.float32, "i": jnp.int16, "u": jnp.int8}[self.operand.kind]
        # The integers stay apart: XLA folds the bitcast of a transposed constant wrongly.
        matrix = self._padded(matrix).astype(stored)
        matrix = matrix.reshape(groups, words, self._per_word, panels, width)
        return matrix.transpose(0, 3, 1, 4, 2)

    def correction(self, matrix: Array) -> Array:
        """What to add to the sums of unsigned vectors, `[groups, panels * width]`."""
        return -BYTE_OFFSET * self._padded(matrix).sum(1, dtype=jnp.int32)

    @property
    def _per_word(self) -> int:
        return 4 // self.operand.itemsize

    def _padded(self, matrix: Array) -> Array:
        _, panels, words, width = self.packed_shape(matrix.shape)
        _, depth, columns = sizes = self.sizes(matrix.shape)
        matrix = matrix.transpose([axis for axes in self.axes for axis in axes]).reshape(sizes)
        ends = 0, words * self._per_word - depth, panels * width - columns
        return jnp.pad(matrix, [(0, end) for end in ends]) if any(ends) else matrix


def operand_type(vector: np.dtype, machine: Machine) -> np.dtype:
    """The type in which the inner loop takes vectors of floats, or of int8."""
    if vector != np.int8:
        return np.dtype(np.float32)
    return np.dtype(np.uint8 if machine.sums_bytes else np.int16)
