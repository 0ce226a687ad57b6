"""Removes scratch buffers that only duplicate another buffer."""

from collections import Counter
from collections.abc import Sequence

from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import (
    Map,
    Product,
    Program,
    Region,
    Stage,
    buffers_of,
    replaced,
    walk,
    with_views,
)


def without_twins(program: Program) -> Program:
    """Drops the second store where a map stores one value in two scratch buffers.

    A map may store a value both as the next carry and in a temporary for the step's later stages.
    Those stages can read the carry instead, provided that none of them writes it. For a large
    state, that saves a store and halves the cache that the state takes.
    """
    step = list(program.step)
    everything = [*walk(program.whole())]
    writes = Counter(view.buffer for stage in everything for view in stage.writes())
    fixed = {buffer for stage in everything for buffer in _not_walked(stage)}
    for i, stage in enumerate(step):
        if not isinstance(stage, Map):
            continue
        rewritten = {view.buffer for later in walk(step[i + 1 :]) for view in later.writes()}
        whole = [(t, v) for t, v in stage.stores if t.buffer.kind == "scratch" and t.is_whole]
        twins = {
            spare.buffer: kept.buffer
            for spare, value in whole
            for kept, other in whole
            if value is other
            and writes[spare.buffer] == 1 < writes[kept.buffer]
            and (spare.strides, spare.offset) == (kept.strides, kept.offset)
            and spare.buffer not in fixed
            and kept.buffer not in rewritten
        }
        if twins:
            stores = [store for store in stage.stores if store[0].buffer not in twins]
            step[i:] = Map(stage.shape, stage.operations, stores), *_renamed(step[i + 1 :], twins)
    return program._replace(step=step)


def _not_walked(stage: Stage) -> list[Buffer]:
    """Returns the stage's buffers that `with_views` cannot replace: indices, tables and flags."""
    if isinstance(stage, Region):
        return buffers_of(stage)
    if isinstance(stage, Product) and stage.layer:
        return buffers_of(stage)
    tables = [o.table.buffer for o in getattr(stage, "operations", ()) if o.table]
    return [*tables, *(index for view in stage.reads() + stage.writes() for index in view.indices)]


def _renamed(stages: Sequence[Stage], names: dict[Buffer, Buffer]) -> list[Stage]:
    def renamed(view: View) -> View:
        buffer = names.get(view.buffer, view.buffer)
        return View(buffer, view.shape, view.strides, view.offset, view.shifts)

    return replaced(stages, lambda stage: [with_views(stage, renamed)])
