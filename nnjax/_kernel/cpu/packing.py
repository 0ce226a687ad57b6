"""A matrix in the form that the product's inner loop reads straight through.

XLA brings the matrix to three axes and to whole words. The kernel cuts that into panels as it
starts (`panels.py`), since XLA would transpose it one element at a time.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.program.memory import View

BYTE_OFFSET = 128  # VNNI takes one side unsigned, so the vectors' codes are moved up by this


class Packing(NamedTuple):
    """How one matrix is packed: as `[groups, panels, depth, width]` of words.

    A word is a float, or the integers of as many consecutive depths as fit in 32 bits.
    """

    axes: tuple[tuple[int, ...], ...]  # the matrix's axes of groups, of depth, and of columns
    width: int
    operand: np.dtype  # the type in which the vectors are given

    @property
    def is_depth_first(self) -> bool:
        """Whether `arranged` has the depth before the columns. That saves it a transposition."""
        order = [axis for axes in self.axes for axis in axes]
        return order == sorted(order) and self.operand.kind == "f"

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The numbers of groups, of words along the depth, and of columns."""
        groups, depth, columns = (math.prod(shape[axis] for axis in axes) for axes in self.axes)
        return groups, -(-depth // self._per_word), columns

    def arranged(self, matrix: Array) -> Array:
        """`[groups, depth, columns]`, or with the last two axes swapped."""
        order = self._order
        sizes = [math.prod(matrix.shape[axis] for axis in axes) for axes in order]
        matrix = matrix.transpose([axis for axes in order for axis in axes]).reshape(sizes)
        # The integers stay apart: XLA folds the bitcast of a transposed constant wrongly.
        stored = np.dtype(np.int8) if self.operand == np.uint8 else self.operand
        return _padded(matrix.astype(stored), self._per_word)

    def copies(self, matrix: View) -> bool:
        """Whether `arranged` makes a copy of it."""
        order, depth = [axis for axes in self._order for axis in axes], self.axes[1]
        whole_words = math.prod(matrix.shape[axis] for axis in depth) % self._per_word == 0
        same_size = matrix.dtype.itemsize == self.operand.itemsize
        return not (order == sorted(order) and whole_words and same_size)

    def correction(self, matrix: Array) -> Array:
        """What to add to the sums of unsigned vectors, `[groups, columns]`."""
        return -BYTE_OFFSET * self.arranged(matrix).sum(2, dtype=jnp.int32)

    @property
    def _order(self) -> tuple[tuple[int, ...], ...]:
        """The matrix's axes, in the three groups and the order that `arranged` gives them."""
        groups, depth, columns = self.axes
        return self.axes if self.is_depth_first else (groups, columns, depth)

    @property
    def _per_word(self) -> int:
        return max(1, 4 // self.operand.itemsize)


def operand_type(vector: np.dtype, machine: Machine) -> np.dtype:
    """The type in which the inner loop takes vectors of floats, or of int8."""
    if vector != np.int8:
        return vector
    return np.dtype(np.uint8 if machine.sums_bytes else np.int16)


def _padded(a: Array, multiple: int) -> Array:
    """With zeros at the end of the last axis."""
    missing = -a.shape[-1] % multiple
    return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, missing)]) if missing else a
