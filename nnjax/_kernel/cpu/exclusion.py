"""Writes the IR that decides which steps a row takes, given a mask or a flag that stops it.

Steps are counted in the order in which they are taken, so in reverse step 0 is the last in time.
"""

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.llvm.ir import Index, Writer


def go_to(block: Block, step: Index) -> None:
    """Points the block at the time of the given step."""
    block.time = block.w.linear((block.sizes.first_step, 1), (step, block.sizes.direction))


def is_included(block: Block, row: Index) -> str:
    if block.mask is None:
        return "true"
    w = block.w
    place = w.at(block.mask, (block.position(row), 1))
    return w(f"icmp ne i8 {w(f'load i8, ptr {place}')}, 0")


def is_running(block: Block, row: Index) -> str:
    if (flag := block.layout.stop_flag) is None:
        return "true"
    w = block.w
    return w(f"icmp eq i8 {w(f'load i8, ptr {block.start(flag, row)}')}, 0")


def span(block: Block) -> tuple[Index, Index]:
    """Returns the first step that the mask includes for any row, and the step after the last."""
    w, steps = block.w, block.sizes.steps
    if block.mask is None:
        return 0, steps
    first, end = w.slot("i64", 0), w.slot("i64", steps)
    for bound, direction in (end, -1), (first, 1):
        with w.repeat() as stop_if:
            found = w.slot("i1", "true")
            with w.only_if(w(f"icmp slt i64 {first.get()}, {end.get()}")):
                go_to(block, w.linear((bound.get(), 1), (min(direction, 0), 1)))
                found.set("false")
                for row in block.each_row():
                    found.set(w(f"or i1 {found.get()}, {is_included(block, row)}"))
            stop_if(found.get())
            bound.set(w.linear((bound.get(), 1), (direction, 1)))
    return first.get(), end.get()


def clear(block: Block, first: Index, end: Index) -> None:
    """Zeroes the ys of the steps from `first` up to `end`, with as few `memset`s as it can."""
    if first == end:
        return
    w, sizes = block.w, block.sizes
    count = w.linear((end, 1), (first, -1))
    steps_together = _if_adjacent(w, sizes.step_stride, count)
    rows_together = 1 if block.order else _if_adjacent(w, sizes.row_stride, block.count)
    is_forward = w(f"icmp sgt i64 {sizes.direction}, 0")
    earliest = w(
        f"select i1 {is_forward}, i64 {first}, i64 {w.linear((sizes.steps, 1), (end, -1))}"
    )
    length = w.linear((steps_together, rows_together))
    for offset in w.range(count, steps_together):
        block.time = w.linear((earliest, 1), (offset, 1))
        for row in w.range(block.count, rows_together):
            for y in (b for b in block.layout.program.results if b.kind == "step"):
                start = w.at(block.pointers[y], (block.position(row), y.bytes))
                size = w.linear((length, y.bytes))
                w.call("ptr", "memset", ("ptr", start), ("i32", 0), ("i64", size))


def _if_adjacent(w: Writer, stride: Index, count: Index) -> str:
    """Returns how many items one `memset` can cover: all `count` if `stride` is 1, or else one."""
    return w(f"select i1 {w(f'icmp eq i64 {stride}, 1')}, i64 {count}, i64 1")
