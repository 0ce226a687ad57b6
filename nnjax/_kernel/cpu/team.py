"""Several threads on one block: a leader runs the loop, and shares out the large products.

Each member of the team always takes the same panels, so they stay in its own core's cache. The
leader never waits for a helper that has not begun its share: it does that share itself.

The threads synchronize through the board (see `runtime.BOARD_LINE`), which starts as zeros. Its
first line holds the *ticket* and then the latest product's arguments. The ticket counts the
products so far, and is -1 at the end. A line for each helper follows. For ticket n, that line holds
2n - 2 while the share is unclaimed, 2n - 1 while the helper works on it, and then 2n.
"""

from collections.abc import Sequence

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.layout import Layout, with_levels
from nnjax._kernel.cpu.product import write_product
from nnjax._kernel.cpu.runtime import BOARD_LINE, wait
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.stages import Product

_SHARE = "internal void @share(ptr %frame, i64 %member, i64 %stage, i64 %time, i64 %count)"


def share_function(w: Writer, stages: Sequence[Product], layout: Layout, schedule: Schedule) -> str:
    """Returns the IR of `@share`, which computes one member's panels of one of the `stages`."""
    block = Block(w, layout, 0, 0)
    levels = dict(with_levels(layout.program.step, layout.excludes))
    block.time = "%time"
    for number, stage in enumerate(stages):
        block.level, block.count = levels[stage], "%count"
        panels = layout.panel_count(stage)
        with w.only_if(w(f"icmp eq i64 %stage, {number}")):
            bounds = (w.linear(("%member", panels), (i, panels)) for i in (0, 1))
            first, end = (w(f"udiv i64 {bound}, {block.sizes.blocks}") for bound in bounds)
            write_product(block, stage, schedule, first, end)
    return w.function(_SHARE)


class Team:
    """Writes the leader's and the helpers' parts. A thread's number in the team is `%block`."""

    def __init__(self, block: Block, schedule: Schedule) -> None:
        self.w, self.block, self.machine = block.w, block, schedule.machine
        self.ticket = self.w.slot("i64", 0)

    def lead(self, stage: int) -> None:
        """Publishes a product, does the leader's share and any unclaimed one, and then waits."""
        w, board = self.w, self.block.board
        arguments = stage, self.block.time, self.block.count
        for i, argument in enumerate(arguments, 1):
            w.do(f"store i64 {argument}, ptr {w.at(board, (i, 8))}")
        self.ticket.set(ticket := w.linear((self.ticket.get(), 1), (1, 1)))
        self._publish(board, ticket)
        self._share(0, arguments)
        for member in w.range(self.block.sizes.blocks, start=1):
            line = w.at(board, (member, BOARD_LINE))
            done = w.linear((ticket, 2))
            with w.only_if(self._claim(line, ticket, done)):
                self._share(member, arguments)
            wait(w, line, "eq", done, self.machine)

    def finish(self) -> None:
        self._publish(self.block.board, -1)

    def help(self) -> None:
        """Writes a helper's loop: wait for a new ticket, claim the share, and compute it."""
        w, board = self.w, self.block.board
        line = w.at(board, ("%block", BOARD_LINE))
        with w.repeat() as stop_if:
            ticket = wait(w, board, "ne", self.ticket.get(), self.machine)
            self.ticket.set(ticket)
            stop_if(w(f"icmp slt i64 {ticket}, 0"))
            # The leader cannot go on until a claimed share is done, so the arguments stay.
            with w.only_if(self._claim(line, ticket, w.linear((ticket, 2), (-1, 1)))):
                self._share(
                    "%block", [w(f"load i64, ptr {w.at(board, (i, 8))}") for i in (1, 2, 3)]
                )
                self._publish(line, w.linear((ticket, 2)))

    def _share(self, member: Index, arguments: Sequence[Index]) -> None:
        given = ", ".join(f"i64 {argument}" for argument in (member, *arguments))
        self.w.do(f"call void @share(ptr %frame, {given})")

    def _claim(self, line: str, ticket: Index, state: Index) -> str:
        """Atomically sets a helper's line to `state` if its share is unclaimed. Returns success."""
        free = self.w.linear((ticket, 2), (-2, 1))
        result = self.w(f"cmpxchg ptr {line}, i64 {free}, i64 {state} acq_rel acquire")
        return self.w(f"extractvalue {{i64, i1}} {result}, 1")

    def _publish(self, pointer: str, value: Index) -> None:
        self.w.do(f"store atomic i64 {value}, ptr {pointer} release, align 8")
