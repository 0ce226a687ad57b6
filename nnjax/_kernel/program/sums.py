"""Translating products with weights, and joining the sums of several into one stage."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax._jaxpr.equations import Variable
from nnjax._kernel.cpu.packing import BYTE_OFFSET, Packing, operand_type
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.program.memory import Buffer, Shape, View, squeezed
from nnjax._kernel.program.stages import CACHE_LINE, Operand, Pack, Term
from nnjax._kernel.program.values import Sum, Values, array_of, type_of


class Sums:
    def __init__(self, values: Values, schedule: Schedule) -> None:
        self.values, self.schedule = values, schedule
        self.packs: list[Pack] = []
        self.packed_bytes = 0
        self._packed: dict[tuple[int, Packing], View] = {}

    def product(self, inputs: list[Any], dimension_numbers: Any, aval: Any) -> Operand | Sum:
        """A `dot_general` of which one side is shared."""
        values = self.values
        side = int(values.is_shared(inputs[1]))
        vector, matrix = inputs[1 - side], inputs[side]
        (batch, summed, free), matrix_axes = (
            _axis_groups(type_of(inputs[i]).ndim, *(axes[i] for axes in dimension_numbers))
            for i in (1 - side, side)
        )
        view = values.view(vector)
        groups, own, depth = ([view.shape[axis] for axis in axes] for axes in (batch, free, summed))
        columns = [type_of(matrix).shape[axis] for axis in matrix_axes[2]]
        view = view.transposed([*batch, *free, *summed])
        view = values.reshaped(view, [*map(math.prod, (groups, own, depth))])

        width = self.schedule.panel_width(math.prod(columns))
        packing = Packing(matrix_axes, width, operand_type(view.dtype, self.schedule.machine))
        total = self._term(self._as_operand(view, packing.operand), matrix, packing)
        result: Operand | Sum = total
        if squeezed(total.shape) != squeezed(aval.shape) or not (side or total.shape[1] == 1):
            result = values.reshaped(values.computed(total), [*groups, *own, *columns])
            if not side:  # the matrix was the left operand, so its axes come first
                axes, start, end = range(aval.ndim), len(groups), len(groups) + len(own)
                result = result.transposed([*axes[:start], *axes[end:], *axes[start:end]])
        if total.dtype == aval.dtype:
            return result
        return values.converted(values.finished(result), aval.shape, aval.dtype)

    def joined(self, inputs: list[Any], shape: Shape) -> Sum | None:
        """The sum of a product and another value as one product, if it can be."""
        if any(squeezed(type_of(value).shape) != squeezed(shape) for value in inputs):
            return None
        forms = [self.values.pending(v) if isinstance(v, Variable) else None for v in inputs]
        for (_, total), (value, other) in itertools.permutations(zip(inputs, forms, strict=True)):
            if not isinstance(total, Sum):
                continue
            if isinstance(other, Sum):
                if other.shape == total.shape and None in (total.addend, other.addend):
                    addend = total.addend or other.addend
                    return Sum(total.terms + other.terms, addend, total.shape, total.dtype)
            # A tile loads the addend for its whole width, so the last panel must be full.
            elif total.addend is None and total.shape[2] % total.terms[0].width == 0:
                addend = self.values.reshaped(self.values.view(value), total.shape)
                return dataclasses.replace(total, addend=addend)
        return None

    def _term(self, vector: View, matrix: Any, packing: Packing) -> Sum:
        word = np.dtype(np.float32 if packing.operand == np.float32 else np.int32)
        if (key := (id(matrix), packing)) not in self._packed:
            self._packed[key] = self._panels(matrix, packing, word)
        groups, panels, _, width = self._packed[key].shape
        addend = None
        if packing.operand == np.uint8:
            addend = self.values.operand(
                "shared",
                (groups, panels * width),
                word,
                lambda known: packing.correction(array_of(matrix, known)),
            ).broadcast((*vector.shape[:2], panels * width), (0, 2))
        columns = packing.sizes(type_of(matrix).shape)[2]
        return Sum([Term(vector, self._packed[key])], addend, (*vector.shape[:2], columns), word)

    def _panels(self, matrix: Any, packing: Packing, word: np.dtype) -> View:
        (groups, depth, columns), width = packing.sizes(type_of(matrix).shape), packing.width
        panels = -(-columns // width)
        shape = (groups, depth, columns) if packing.is_depth_first else (groups, columns, depth)
        source = self.values.operand(
            "shared", shape, word, lambda known: packing.arranged(array_of(matrix, known))
        )
        if not packing.is_depth_first:
            source = source.transposed((0, 2, 1))
        elif self.schedule.height == 1 and columns % width == 0:
            # A single row reads each weight once a step, so it gains little from a copy.
            whole = View.dense(source.buffer, (groups, depth, panels, width))
            return whole.transposed((0, 2, 1, 3))
        buffer = Buffer("packed", word, groups * panels * depth * width, self.packed_bytes)
        self.packed_bytes += -(-4 * buffer.size // CACHE_LINE) * CACHE_LINE
        self.packs.append(Pack(source, View.dense(buffer, (groups, panels, depth, width))))
        return self.packs[-1].target

    def _as_operand(self, vector: View, dtype: np.dtype) -> View:
        """The inner loop reads whole words, so integers always go to the padded scratch."""
        if vector.dtype == dtype:
            return vector
        value = self.values.converted(vector, vector.shape, dtype)
        if dtype == np.uint8:
            offset = np.array(BYTE_OFFSET, dtype)
            value = self.values.stages.compute("add", {}, vector.shape, dtype, [value, offset])
        return self.values.copy(value, vector.shape)


def _axis_groups(rank: int, summed: Sequence[int], batch: Sequence[int]) -> tuple[Shape, ...]:
    """A product's operand has batch axes, summed axes and free ones."""
    free = (axis for axis in range(rank) if axis not in (*summed, *batch))
    return tuple(batch), tuple(summed), tuple(free)
