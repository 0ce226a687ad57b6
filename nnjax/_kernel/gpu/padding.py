"""Pads the rows of scratch matrices, so that reading a column causes no bank conflicts.

Shared memory has 32 banks. With rows of 32 or 64 words, all of a column would lie in one bank, and
a warp would read it one word at a time.
"""

import dataclasses
from collections import defaultdict

from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import Map, Product, Program, Reduce, walk, with_views

_WORST_ROW = 16  # a row of any multiple of this many words puts a column in one or two banks


def with_padded_rows(program: Program) -> Program:
    views: dict[Buffer, list[View]] = defaultdict(list)
    rows: dict[Buffer, int] = {}
    fixed: set[Buffer] = set()  # products and look-ups keep their buffers as they are
    for stage in walk(program.whole()):
        if not isinstance(stage, Map | Reduce):
            fixed.update(view.buffer for view in stage.reads() + stage.writes())
            continue
        fixed.update(o.table.buffer for o in stage.operations if o.table)
        for view in stage.loads() + stage.writes():
            views[view.buffer].append(view)
            last = view.squeezed().strides[-1:]
            if last and last[0] > 0 and last[0] * view.dtype.itemsize % (4 * _WORST_ROW) == 0:
                rows[view.buffer] = last[0]

    padded: dict[View, View] = {}
    for buffer, row in rows.items():
        if buffer.kind == "scratch" and buffer not in fixed:
            pitch = row + -(-4 // buffer.dtype.itemsize)
            wider = dataclasses.replace(buffer, size=-(-buffer.size // row) * pitch)
            found = {view: view.in_rows(wider, row, pitch) for view in views[buffer]}
            if all(found.values()):
                padded |= found  # type: ignore[arg-type]

    def rewritten(stage: Map | Reduce | Product) -> list[Map | Reduce | Product]:
        return [with_views(stage, lambda view: padded.get(view, view))]

    return program.with_stages(rewritten) if padded else program
