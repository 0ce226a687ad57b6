"""Writes a schedule as LLVM IR: the code of one block, from the first step to the last.

The text calls a few functions whose names start with `gpu.`, which `ptx.py` defines.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.barriers import find_barriers
from nnjax._kernel.gpu.block import Block, Extent
from nnjax._kernel.gpu.layout import Layout
from nnjax._kernel.gpu.product_code import load_weights, open_inboxes, write_product
from nnjax._kernel.gpu.tiling import Tiling, Turn
from nnjax._kernel.gpu.work import EVERY_THREAD
from nnjax._kernel.llvm.instructions import Vector
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.llvm.operations import write_operations
from nnjax._kernel.program.stages import Branch, Map, Operand, Product, Reduce, Repeat, Stage, While

# A map loads for this many turns before it stores for any, so that their latencies overlap.
_SIDE_BY_SIDE = 4


class Kernel(NamedTuple):
    """A kernel's IR, with the configuration to launch it in."""

    text: str  # defines @block, which takes the operands' pointers and then the results'
    pointers: int
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int


def generate(layout: Layout, extent: Extent) -> Kernel:
    w, schedule = Writer(), layout.schedule
    block = Block(w, layout, extent)
    _Stages(block).write_all()
    arguments = ", ".join(f"ptr {name}" for name in block.pointers.values())
    text = w.function(f"void @block({arguments})", inlined=True) + w.declarations()
    sizes = schedule.blocks, schedule.threads, schedule.cluster, layout.shared_bytes
    return Kernel(text, len(block.pointers), *sizes)


class _Stages:
    def __init__(self, block: Block) -> None:
        self.w, self.block, self.schedule = block.w, block, block.schedule
        self.barriers = find_barriers(block.layout)
        self.quads = load_weights(block)

    def write_all(self) -> None:
        block, schedule = self.block, self.schedule
        self._write(schedule.first)
        if schedule.cluster > 1:
            open_inboxes(block)
        self.w.do(f"call void @gpu.{'cluster_' * (schedule.cluster > 1)}barrier()")
        self._write_loop()
        self._write(schedule.last)
        if schedule.cluster > 1:  # what a block has sent must arrive before it ends
            self.w.do("call void @gpu.cluster_barrier()")

    def _write_loop(self) -> None:
        """Writes the loop over time, with its inputs prefetched.

        The steps run in batches of `ahead`. While one batch runs, the next one's inputs are
        loading. Within a batch, a queue of registers moves up by one step's inputs at each step.
        """
        w, block, registers = self.w, self.block, self.schedule.registers
        ahead, steps = registers.ahead, block.extent.steps

        def fetched(first: Index) -> list[str]:
            counts = [w.minimum(w.linear((first, 1), (i, 1)), steps - 1) for i in range(ahead)]
            return [block.fetch(spot, count) for count in counts for spot in registers.fetched]

        held = {spot: block.fetch(spot, 0) for spot in registers.held}
        coming = [w.slot("i32", word) for word in fetched(0)]
        for first in w.range(steps, ahead):
            queue = [w.slot("i32", block.lanes.pinned(slot.get())) for slot in coming]
            following = w.linear((first, 1), (ahead, 1))
            for slot, word in zip(coming, fetched(following), strict=True):
                slot.set(word)
            stop = w.minimum(following, steps)
            for block.count in w.range(stop, start=first) if ahead > 1 else [first]:
                words = [slot.get() for slot in queue]
                block.words = held | dict(zip(registers.fetched, words, strict=False))
                for slot, word in zip(queue, words[len(registers.fetched) :], strict=False):
                    slot.set(word)
                self._write(self.schedule.step)
        block.count, block.words = 0, {}

    def _write(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if not isinstance(stage, While):
                self._meet_before(stage)
            match stage:
                case Map():
                    self._write_map(stage)
                case Reduce():
                    self._write_reduce(stage)
                case Product():
                    write_product(self.block, stage, self.quads)
                case Repeat():
                    for _ in self.w.range(stage.count):
                        self._write(*stage.bodies)
                case While():
                    self._write_while(stage)
                case Branch():
                    self._write_branch(stage)

    def _meet_before(self, stage: Stage) -> None:
        if stage in self.barriers:
            self.w.do("call void @gpu.barrier()")

    def _computed(
        self, stage: Map | Reduce, tiling: Tiling, turn: Turn
    ) -> Callable[[Operand], Vector]:
        load = functools.partial(self.block.load, tiling=tiling, turn=turn)
        return write_operations(self.block.lanes, stage.operations, load, self.block.start)

    def _write_map(self, stage: Map) -> None:
        block, tiling = self.block, self.schedule.work(stage).reading
        loops = max((i + 1 for i, axis in enumerate(tiling.axes) if axis.is_loop), default=0)
        for outer in block.turns(tiling, loops):
            turns = list(block.turns(tiling, len(tiling.axes), outer))
            for _, group in itertools.groupby(turns, tiling.bounds):
                alike = list(group)
                with block.only_if(block.has_element(tiling, alike[0])):
                    for i in range(0, len(alike), _SIDE_BY_SIDE):
                        stores = [
                            (read(value), target, tiling, turn)
                            for turn in alike[i : i + _SIDE_BY_SIDE]
                            for read in [self._computed(stage, tiling, turn)]
                            for target, value in stage.stores
                        ]
                        for store in stores:
                            block.store(*store)

    def _write_reduce(self, stage: Reduce) -> None:
        """Each thread accumulates its own terms, and shuffles then combine a warp's lanes."""
        w, block, lanes = self.w, self.block, self.block.lanes
        dtype = stage.target.dtype
        terms, target, *_ = self.schedule.work(stage)
        assert target.spare
        with block.in_first_warps(terms.warps):
            for kept in block.turns(terms, len(target.axes)):
                slot = w.slot(lanes.type(dtype), lanes.constant(stage.identity, dtype).name)
                with block.only_if(block.has_element(terms, kept)):
                    for turn in block.turns(terms, len(terms.axes), kept):
                        with block.only_if(block.has_element(terms, turn, len(kept))):
                            term = self._computed(stage, terms, turn)(stage.term)
                            total = Vector(slot.get(), dtype)
                            slot.set(lanes.apply(stage.name, dtype, total, term).name)
                total = Vector(slot.get(), dtype)
                for level in range(target.spare.size.bit_length() - 1):
                    other = lanes.from_lane(total, 1 << level)
                    total = lanes.apply(stage.name, dtype, total, other)
                with block.only_if(block.has_element(target, kept)):
                    block.store(total, stage.target, target, kept)

    def _write_while(self, stage: While) -> None:
        """Writes a while loop. All threads read the same flag, so they reach the same barriers."""
        test, body = stage.bodies
        with self.w.repeat() as stop_if:
            self._write(test)
            self._meet_before(stage)
            flag = self.block.load(stage.flag.squeezed(), EVERY_THREAD, ())
            stop_if(self.w(f"xor i1 {self.block.lanes.scalar(flag)}, true"))
            self._write(body)

    def _write_branch(self, stage: Branch) -> None:
        w, lanes = self.w, self.block.lanes
        index = self.block.load(stage.index.squeezed(), EVERY_THREAD, ())
        word = lanes.as_word(lanes.apply("convert_element_type", np.dtype(np.int32), index))
        for number, body in enumerate(stage.bodies):
            comparison = "uge" if number == len(stage.bodies) - 1 else "eq"
            with w.only_if(w(f"icmp {comparison} i32 {word}, {number}")):
                self._write(body)
