"""XLA's part in packing a matrix, so that a product's inner loop can read it straight through.

XLA reshapes the matrix to three axes, and pads its depth to whole words. The kernel cuts the result
into panels as it starts (`panels.py`), since XLA would transpose it one element at a time.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._kernel.cpu.machine import Machine
from nnjax._kernel.program.memory import View

BYTE_OFFSET = 128  # added to the vectors' int8 codes, since VNNI needs one unsigned operand


class Packing(NamedTuple):
    """How one matrix is packed: as `[groups, panels, depth, width]` of words.

    A word is a float, or the integers of as many consecutive depths as fit in 32 bits.
    """

    axes: tuple[tuple[int, ...], ...]  # the matrix's axes of groups, of depth, and of columns
    width: int
    operand: np.dtype  # the type in which the vectors are given

    @property
    def is_depth_first(self) -> bool:
        """Whether `arranged` puts the depth before the columns.

        It does so for a float matrix that is already in that order, to save a transposition.
        """
        order = [axis for axes in self.axes for axis in axes]
        return order == sorted(order) and self.operand.kind == "f"

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Returns the numbers of groups, of words along the depth, and of columns."""
        groups, depth, columns = (math.prod(shape[axis] for axis in axes) for axes in self.axes)
        return groups, -(-depth // self._per_word), columns

    def arranged(self, matrix: Array) -> Array:
        """Returns the matrix in three axes, with its depth padded to whole words.

        The shape is `[groups, depth, columns]` if `is_depth_first`, and otherwise
        `[groups, columns, depth]`.
        """
        order = self._order
        sizes = [math.prod(matrix.shape[axis] for axis in axes) for axes in order]
        matrix = matrix.transpose([axis for axes in order for axis in axes]).reshape(sizes)
        # Integers are not bitcast to words here: XLA folds the bitcast of a transposed constant
        # wrongly.
        stored = np.dtype(np.int8) if self.operand == np.uint8 else self.operand
        return _padded(matrix.astype(stored), self._per_word)

    def copies(self, matrix: View) -> bool:
        """Whether `arranged` has to copy the matrix, and not just reshape it."""
        order = [axis for axes in self._order for axis in axes]
        depth = self.axes[1]
        whole_words = math.prod(matrix.shape[axis] for axis in depth) % self._per_word == 0
        same_size = matrix.dtype.itemsize == self.operand.itemsize
        return not (order == sorted(order) and whole_words and same_size)

    def correction(self, matrix: Array) -> Array:
        """Returns the `[groups, columns]` to add to the sums, which undo `BYTE_OFFSET`."""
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
    """Returns the type in which the inner loop reads vectors of type `vector`.

    Floats stay as they are. int8 becomes uint8 on a CPU with VNNI, and int16 on any other.
    """
    if vector != np.int8:
        return vector
    return np.dtype(np.uint8 if machine.sums_bytes else np.int16)


def _padded(a: Array, multiple: int) -> Array:
    """Pads the last axis with zeros, to a multiple of `multiple`."""
    missing = -a.shape[-1] % multiple
    return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, missing)]) if missing else a
