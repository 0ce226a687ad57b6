"""Writes a program as LLVM IR: one function that takes a block of rows through all the steps."""

import functools
from collections.abc import Callable, Mapping, Sequence

from nnjax._kernel.cpu import exclusion, runtime
from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.layout import Layout
from nnjax._kernel.cpu.maps import write_map
from nnjax._kernel.cpu.panels import write_packing
from nnjax._kernel.cpu.product import write_product
from nnjax._kernel.cpu.reductions import write_reduce
from nnjax._kernel.cpu.schedule import runs_row_by_row
from nnjax._kernel.cpu.team import Team, share_function
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.stages import (
    Branch,
    Map,
    Product,
    Reduce,
    Region,
    Repeat,
    Stage,
    While,
    walk,
)


def generate(layout: Layout) -> str:
    """Returns the text of the kernel's module, with its FFI handler.

    The direction of the loop is read at run time. So are the numbers of rows and steps and the
    order of their axes, unless the program is for a group of rows. Loops that differ only in these,
    and get the same schedule, share one compiled kernel.
    """
    w, schedule = Writer(), layout.schedule
    if not schedule.team:
        block = Block(w, layout, "%thread", "%block")
        _write_start(block)
        _Stages(block, {}).write_loop()
        return w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()
    products = (s for s in walk(layout.program.step) if isinstance(s, Product) and not s.layer)
    shared = [stage for stage in products if schedule.is_shared(layout.weight_bytes(stage))]
    share = share_function(w, shared, layout, schedule)
    team = Team(Block(w, layout, 0, 0), schedule)
    _write_start(team.block)
    with w.only_if(w("icmp eq i64 %block, 0")):
        leads = {stage: functools.partial(team.lead, i) for i, stage in enumerate(shared)}
        _Stages(team.block, leads).write_loop()
        team.finish()
    with w.only_if(w("icmp ne i64 %block, 0")):
        team.help()
    return share + w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()


def _write_start(block: Block) -> None:
    """Writes the work before the loop: asks for huge pages for the ys, and packs the weights."""
    w, layout = block.w, block.layout
    with w.only_if(w("icmp eq i64 %block, 0")):
        rows = layout.last_group + layout.group if layout.group > 1 else block.sizes.rows
        positions = w.linear((rows, block.sizes.steps))
        for y in (buffer for buffer in layout.program.results if buffer.kind == "step"):
            runtime.ask_for_huge_pages(w, block.pointers[y], w.linear((positions, y.bytes)))
    write_packing(block, layout.packs, layout.schedule.machine)


class _Stages:
    """Writes a block's stages. `leads` has a writer for each product that a team shares."""

    def __init__(self, block: Block, leads: Mapping[Product, Callable[[], None]]) -> None:
        self.w, self.block, self.leads = block.w, block, leads

    def write_loop(self) -> None:
        block, program = self.block, self.block.layout.program
        if block.layout.schedule.block == 1:
            block.keep_in_registers(program.whole())
        self._write(program.first)
        if block.layout.excludes:
            self._write_steps_taken()
        else:
            for step in self.w.range(block.sizes.steps):
                exclusion.go_to(block, step)
                self._write(program.step)
        self._write(program.last)

    def _write_steps_taken(self) -> None:
        """Writes the loop over time for rows that have a mask, or that can stop early.

        It runs from the first step that any of the block's rows takes to the last. The ys of the
        steps outside that range are cleared afterwards.
        """
        w, block, program = self.w, self.block, self.block.layout.program
        first, end = exclusion.span(block)
        step, any_running = w.slot("i64", first), w.slot("i1", "true")

        def takes_step(row: Index) -> str:
            """Tests whether a row takes this step. If not, the row runs `program.excluded`.

            Doing that here saves another pass over the rows.
            """
            running = exclusion.is_running(block, row)
            any_running.set(w(f"or i1 {any_running.get()}, {running}"))
            taken = w(f"and i1 {running}, {exclusion.is_included(block, row)}")
            with w.only_if(w(f"xor i1 {taken}, true")):
                for stage in program.excluded:
                    assert isinstance(stage, Map)
                    write_map(block, stage, row)
            return taken

        with w.repeat() as stop_if:
            is_over = w(f"icmp sge i64 {step.get()}, {end}")
            stop_if(w(f"select i1 {any_running.get()}, i1 {is_over}, i1 true"))
            exclusion.go_to(block, step.get())
            any_running.set("false")
            with block.narrowed(takes_step), w.only_if(w(f"icmp ne i64 {block.count}, 0")):
                self._write(program.step)
            step.set(w.linear((step.get(), 1), (1, 1)))
        exclusion.clear(block, 0, first)
        exclusion.clear(block, step.get(), block.sizes.steps)

    def _write(self, stages: Sequence[Stage]) -> None:
        block, layout = self.block, self.block.layout
        for stage in stages:
            match stage:
                case Region() if block.alone is None and runs_row_by_row(stage):
                    for row in block.each_row():
                        with block.only(row, [stage]):
                            self._write([stage])
                case Map():
                    for row in block.each_row():
                        write_map(block, stage, row)
                case Reduce():
                    for row in block.each_row():
                        write_reduce(block, stage, row)
                case Product() if stage in self.leads:
                    self.leads[stage]()
                case Product():
                    write_product(block, stage, layout.schedule, 0, layout.panel_count(stage))
                case Repeat():
                    for _ in self.w.range(stage.count):
                        self._write(*stage.bodies)
                case While():
                    self._write_while(stage)
                case Branch():
                    self._write_branch(stage)

    def _write_while(self, stage: While) -> None:
        """Writes a while loop in which the rows that still run take each iteration together."""
        w, block = self.w, self.block
        test, body = stage.bodies

        def goes_on(row: Index) -> str:
            return w(f"icmp ne i8 {w(f'load i8, ptr {block.start(stage.flag, row)}')}, 0")

        with block.narrowed(lambda _: "true"):
            count = w.slot("i64", block.count)
            with w.repeat() as stop_if:
                block.count = count.get()
                self._write(test)
                block.count = block.select(goes_on, block.level)
                count.set(block.count)
                stop_if(w(f"icmp eq i64 {block.count}, 0"))
                self._write(body)

    def _write_branch(self, stage: Branch) -> None:
        w, block = self.w, self.block

        def takes(number: int, row: Index) -> str:
            index = w(f"load i32, ptr {block.start(stage.index, row)}")
            comparison = "uge" if number == len(stage.bodies) - 1 else "eq"
            return w(f"icmp {comparison} i32 {index}, {number}")

        for number, body in enumerate(stage.bodies):
            with (
                block.narrowed(functools.partial(takes, number)),
                w.only_if(w(f"icmp ne i64 {block.count}, 0")),
            ):
                self._write(body)
