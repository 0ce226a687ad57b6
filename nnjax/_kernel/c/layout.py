"""Assigns each buffer a place in one of C's arrays, and the dtype in which it is stored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.c import types
from nnjax._kernel.c.bounds import BufferBounds
from nnjax._kernel.c.constants import Constants
from nnjax._kernel.c.schedule import Tiled
from nnjax._kernel.c.types import INT8, INT16, INT32, UINT8, UINT16
from nnjax._kernel.program import scratch
from nnjax._kernel.program.memory import Buffer
from nnjax._kernel.program.stages import Stage, walk


class Array(NamedTuple):
    """An array that C declares: a parameter, a field of the state, or a constant."""

    name: str
    dtype: np.dtype
    size: int

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Place(NamedTuple):
    """Where a buffer starts: an array, which may be a field of the state, and an offset in it."""

    array: Array
    offset: int = 0
    is_field: bool = False

    @property
    def expression(self) -> str:
        return "state->" * self.is_field + self.array.name


class Layout:
    """The place of every buffer.

    The scratch has one array for each dtype, since C's aliasing rules forbid reusing memory as
    another type. An integer buffer takes the narrowest dtype that its bounds allow.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        constants: Constants,
        bounds: BufferBounds,
        ports: Mapping[Buffer, Array],
        state: Mapping[Buffer, Array],
    ) -> None:
        self._constants, self._bounds = constants, bounds
        self._places = {buffer: Place(array) for buffer, array in ports.items()}
        self._places |= {buffer: Place(array, is_field=True) for buffer, array in state.items()}
        self.stored: dict[Array, np.ndarray] = {}  # the constants that the code has used so far
        self.work: list[Array] = []  # the scratch arrays

        tiled = (stage for stage in walk(stages) if isinstance(stage, Tiled))
        sums = {sums.target.buffer for stage in tiled for sums in stage.products}
        by_type = defaultdict[np.dtype, dict[Buffer, tuple[int, int]]](dict)
        for buffer, span in scratch.lifetimes(stages).items():
            if buffer not in self._places:
                dtype = buffer.dtype
                if buffer not in sums:  # the product functions write their own type
                    dtype = self._narrowest(buffer, INT8, INT16, INT32)
                by_type[dtype][buffer] = span
        for dtype, spans in by_type.items():
            offsets, size = scratch.packed(spans, lambda buffer: buffer.size)
            self.work.append(array := Array(f"work_{types.suffix(dtype)}", dtype, max(size, 1)))
            self._places |= {
                buffer: Place(array, offset, True) for buffer, offset in offsets.items()
            }

    def place(self, buffer: Buffer, role: str = "constants") -> Place:
        """Returns a buffer's place. A constant gets one on first use, named after that `role`."""
        if buffer not in self._places:
            dtype = self._narrowest(buffer, INT8, UINT8, INT16, UINT16, INT32)
            array = Array(f"{role}_{len(self.stored)}", dtype, buffer.size)
            values = self._constants[buffer].view(types.as_bits(buffer.dtype))
            self.stored[array] = values.astype(dtype)
            self._places[buffer] = Place(array)
        return self._places[buffer]

    def _narrowest(self, buffer: Buffer, *dtypes: np.dtype) -> np.dtype:
        own, bounds = types.as_bits(buffer.dtype), self._bounds.of(buffer)
        smaller = (dtype for dtype in dtypes if dtype.itemsize <= own.itemsize)
        return bounds.narrowest(*smaller, own) if bounds else own
