"""A step as stages, each of which is one pass over memory, and the fusing of work into them."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax._kernel.program.memory import Buffer, Shape, View, squeezed

CACHE_LINE = 64


@dataclasses.dataclass(eq=False)
class Operation:
    """An element-wise primitive. Its result is in registers, unless it is given a `home`."""

    name: str
    params: Mapping[str, Any]
    dtype: np.dtype
    operands: list["Operand"]
    stage: int
    home: View | None = None


Operand = Operation | View | np.ndarray  # the last is a scalar, which suits any shape


@dataclasses.dataclass(eq=False)
class Map:
    """One loop of element-wise operations. At each index, it loads before it stores."""

    shape: Shape
    operations: list[Operation] = dataclasses.field(default_factory=list)
    stores: list[tuple[View, Operand]] = dataclasses.field(default_factory=list)

    def views(self) -> list[View]:
        read = [operand for operation in self.operations for operand in operation.operands]
        stored = [part for store in self.stores for part in store]
        return list(dict.fromkeys(v for v in read + stored if isinstance(v, View)))


@dataclasses.dataclass(eq=False)
class Reduce:
    """Combines the axes of `source` that follow those of `target`, with a binary primitive."""

    name: str
    identity: np.ndarray
    source: View
    target: View

    def reads(self) -> list[View]:
        return [self.source]


class Term(NamedTuple):
    vector: View
    matrix: View  # packed, as [groups, panels, depth, width]

    @property
    def panels(self) -> int:
        return self.matrix.shape[1]

    @property
    def width(self) -> int:
        return self.matrix.shape[3]


class Pack(NamedTuple):
    """Copies `[groups, depth, columns]` to `[groups, panels, depth, width]`, once in a call."""

    source: View
    target: View


@dataclasses.dataclass(eq=False)
class Product:
    """target = addend + the sum of matrix·vector over the terms.

    The first two axes of target, addend and vectors are `[groups, vectors]`, and each group
    has its own matrix.
    """

    terms: list[Term]
    addend: View | None
    target: View

    @property
    def panels(self) -> int:
        return self.terms[0].panels

    @property
    def weight_bytes(self) -> int:
        return sum(4 * matrix.buffer.size for _, matrix in self.terms)

    def reads(self) -> list[View]:
        return [vector for vector, _ in self.terms] + ([self.addend] if self.addend else [])


Stage = Map | Reduce | Product


class Stages:
    """Puts each piece of work in the earliest stage that can take it."""

    def __init__(self, reserved: int = 0) -> None:
        self.stages: list[Stage] = []
        self.scratch_bytes = reserved  # for each row
        self._ready: dict[Buffer, int] = defaultdict(int)  # the first stage that may read it
        self._readers: dict[Buffer, list[tuple[int, View | None]]] = defaultdict(list)

    def allocate(self, shape: Sequence[int], dtype: np.dtype) -> View:
        buffer = Buffer("scratch", dtype, math.prod(shape), self.scratch_bytes)
        self.scratch_bytes += -(-buffer.size * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return View.dense(buffer, shape)

    def compute(
        self,
        name: str,
        params: Mapping[str, Any],
        shape: Shape,
        dtype: np.dtype,
        operands: Sequence[Operand],
    ) -> Operation:
        index, stage, operands = self._join(shape, operands)
        stage.operations.append(operation := Operation(name, params, dtype, operands, index))
        return operation

    def store(self, value: Operand, target: View, *, overwrite: bool = False) -> None:
        """With `overwrite`, it comes after all that has read or written the buffer so far."""
        target, earliest = target.squeezed(), 0
        if overwrite:
            # A stage may replace the very elements that it has just loaded.
            after = [index + (view != target) for index, view in self._readers[target.buffer]]
            earliest = max([self._ready[target.buffer], *after])
        index, stage, (value,) = self._join(target.shape, [value], earliest)
        stage.stores.append((target, value))
        self._ready[target.buffer] = max(self._ready[target.buffer], index + 1)

    def in_memory(self, operation: Operation) -> View:
        if operation.home is None:
            stage = self.stages[operation.stage]
            assert isinstance(stage, Map)
            operation.home = self.allocate(stage.shape, operation.dtype)
            stage.stores.append((operation.home, operation))
            self._ready[operation.home.buffer] = operation.stage + 1
        return operation.home

    def append(self, stage: Reduce | Product) -> None:
        for view in stage.reads():
            self._readers[view.buffer].append((len(self.stages), None))
        self.stages.append(stage)
        self._ready[stage.target.buffer] = len(self.stages)

    def _join(
        self, shape: Shape, operands: Sequence[Operand], earliest: int = 0
    ) -> tuple[int, Map, list[Operand]]:
        """Finds the loop that can read the operands, and the form in which it does."""
        shape = squeezed(shape)
        for operand in operands:
            if isinstance(operand, Operation):
                earliest = max(earliest, operand.stage)
            elif isinstance(operand, View):
                earliest = max(earliest, self._ready[operand.buffer])
        loops = (
            (index, stage)
            for index, stage in enumerate([*self.stages, Map(shape)])
            if index >= earliest and isinstance(stage, Map) and stage.shape == shape
        )
        index, stage = next(loops)
        if index == len(self.stages):
            self.stages.append(stage)

        def read(operand: Operand) -> Operand:
            if isinstance(operand, Operation) and operand.stage != index:
                operand = self.in_memory(operand)
            if isinstance(operand, View):
                operand = operand.squeezed()
                self._readers[operand.buffer].append((index, operand))
            return operand

        return index, stage, [*map(read, operands)]
