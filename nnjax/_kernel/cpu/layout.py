"""Gives each of a program's buffers a place in memory, and plans the packing of its weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from nnjax._jaxpr.interpreter import Known
from nnjax._kernel.cpu import schedule
from nnjax._kernel.cpu.copies import without_twins
from nnjax._kernel.cpu.machine import CACHE_LINE, Machine
from nnjax._kernel.cpu.packing import BYTE_OFFSET, Packing, operand_type
from nnjax._kernel.program import scratch
from nnjax._kernel.program.memory import Buffer, Shape, View
from nnjax._kernel.program.stages import (
    Product,
    Program,
    Region,
    Repeat,
    Stage,
    Term,
    buffers_of,
    replaced,
    touches,
    walk,
)
from nnjax._kernel.program.values import Values


class Pack(NamedTuple):
    """A copy, once per call, of `[groups, depth, columns]` to `[groups, panels, depth, width]`."""

    source: View
    target: View


class Weights(NamedTuple):
    """A term's matrix as the product's inner loop reads it."""

    panels: View  # [groups, panels, depth, width], in words of the sums' size
    correction: View | None  # added to the sums, to undo `BYTE_OFFSET` in the vectors' codes

    @property
    def width(self) -> int:
        return self.panels.shape[3]


class Layout:
    """A program with its schedule, and a place for each of its buffers.

    A buffer is an operand of the call, a result of it, or a part of its scratch. The scratch holds
    the packed weights, and then `row_bytes` for each row of each thread's block.

    If the program is for a `group` of rows, each group counts as one row from here on. The last
    group ends at the last row, so it may overlap the group before it, and compute some rows again.
    """

    def __init__(
        self,
        program: Program,
        steps: int,
        rows: int,
        machine: Machine,
        *,
        masked: bool,
        stops: bool = False,
        group: int = 1,
    ) -> None:
        step = replaced(
            without_twins(program).step, functools.partial(_with_operands, machine=machine)
        )
        self.program = program = program._replace(step=step)
        self.masked = masked
        self.touches = touches(program.whole())
        self.group = group
        self.rows = -(-rows // group)
        self.last_group = rows - group  # the first row of the last group
        self.stop_flag = program.carried(0) if stops else None
        self.excludes = masked or stops  # whether a step may leave out some of a block's rows
        # A row's scratch starts with one word for each list of rows. See `Block`.
        lists = max((level for _, level in with_levels(program.step, self.excludes)), default=0) + 2
        start = _in_lines(8 * lists)
        placed = scratch.place(program.whole(), CACHE_LINE)
        self.scratch = {buffer: start + offset for buffer, offset in placed.offsets.items()}
        # An odd number of cache lines, or the rows would compete for the same cache sets.
        self.row_bytes = (start + placed.size) | CACHE_LINE
        self.schedule = schedule.choose(
            program.step,
            self.row_bytes,
            steps,
            self.rows,
            machine,
            masked=self.excludes,
            alone=group > 1,
        )

        # Each function makes one of the call's operands from the step's inputs.
        self.operands: dict[Buffer, Callable[[Known], Array]] = {}
        self.weights: dict[Term, Weights] = {}
        self.packs: list[Pack] = []
        self.packed: dict[Buffer, int] = {}  # offsets in bytes
        self.packed_bytes = 0
        self.copied_bytes = 0  # of the operands that XLA rearranges for the call
        self._panels: dict[tuple[Buffer, Packing], View] = {}
        for stage in walk(program.whole()):
            read = buffers_of(stage)
            if isinstance(stage, Product):
                self.weights |= {term: self._weights(term, stage) for term in stage.terms}
                for term in stage.terms:
                    read.remove(term.matrix.buffer)
            for buffer in filter(program.inputs.__contains__, read):
                self.operands[buffer] = functools.partial(program.input, buffer)

    def panel_count(self, stage: Product) -> int:
        return self.weights[stage.terms[0]].panels.shape[1]

    def weight_bytes(self, stage: Product) -> int:
        return sum(self.weights[term].panels.buffer.bytes for term in stage.terms)

    def _made(
        self, f: Callable[[Array], Array], matrix: View, shape: Shape, dtype: np.dtype
    ) -> View:
        """Adds an operand that XLA computes as `f(matrix)`, and returns a view of it."""
        view = View.new("shared", shape, dtype)
        self.operands[view.buffer] = lambda known: f(
            self.program.input(matrix.buffer, known).reshape(matrix.shape)
        )
        return view

    def _weights(self, term: Term, stage: Product) -> Weights:
        word = stage.target.dtype
        width = self.schedule.tiles(stage).width
        packing = Packing(term.axes, width, term.vector.dtype)
        if (key := (term.matrix.buffer, packing)) not in self._panels:
            self._panels[key] = self._packed(term.matrix, packing, stage)
        if packing.operand != np.uint8:
            return Weights(self._panels[key], None)
        groups, _, columns = stage.target.shape
        correction = self._made(packing.correction, term.matrix, (groups, columns), word)
        return Weights(self._panels[key], correction.broadcast(stage.target.shape, (0, 2)))

    def _packed(self, matrix: View, packing: Packing, stage: Product) -> View:
        """Returns a view of a matrix's panels, and plans the copy that fills them, if any."""
        word = stage.target.dtype
        groups, depth, columns = packing.sizes(matrix.shape)
        width = packing.width
        panels = -(-columns // width)
        shape = (groups, depth, columns) if packing.is_depth_first else (groups, columns, depth)
        source = self._made(packing.arranged, matrix, shape, word)
        self.copied_bytes += source.buffer.bytes * packing.copies(matrix)
        if not packing.is_depth_first:
            source = source.transposed((0, 2, 1))
        elif self.schedule.tiles(stage).heights == [1] and columns % width == 0:
            # A single row reads each weight once a step, so it gains little from a copy.
            whole = View.dense(source.buffer, (groups, depth, panels, width))
            return whole.transposed((0, 2, 1, 3))
        target = View.new("shared", (groups, panels, depth, width), word)
        self.packed[target.buffer] = self.packed_bytes
        self.packed_bytes += _in_lines(target.buffer.bytes)
        self.packs.append(Pack(source, target))
        return target


def with_levels(stages: Sequence[Stage], level: int) -> Iterator[tuple[Stage, int]]:
    """Yields each stage with its `Block.level`, which grows by one in a `While` or a `Branch`."""
    for stage in stages:
        yield stage, int(level)
        if isinstance(stage, Region):
            for body in stage.bodies:
                yield from with_levels(body, level + (not isinstance(stage, Repeat)))


def _with_operands(stage: Stage, machine: Machine) -> list[Stage]:
    """Puts before an integer product the stages that convert its vectors to `operand_type`."""
    if not isinstance(stage, Product) or stage.target.dtype != np.int32:
        return [stage]
    values = Values()
    terms = [t._replace(vector=_as_operand(values, t.vector, machine)) for t in stage.terms]
    return [*values.finished(), dataclasses.replace(stage, terms=terms)]


def _as_operand(values: Values, vector: View, machine: Machine) -> View:
    dtype = operand_type(vector.dtype, machine)
    codes = values.converted(vector, vector.shape, dtype)
    if dtype == np.uint8:
        codes = values.apply("add", vector.shape, dtype, codes, np.array(BYTE_OFFSET, dtype))
    copy = values.copy(codes, vector.shape)
    copy.buffer.size += 3  # the inner loop reads whole words, and the weights' padding is zero
    return copy


def _in_lines(size: int) -> int:
    """Rounds a number of bytes up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE
