"""Shares a stage out among a block's threads, and lists the accesses that result."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjax._kernel.gpu.accesses import Access
from nnjax._kernel.gpu.cost import Cost
from nnjax._kernel.gpu.device import MOST_THREADS
from nnjax._kernel.gpu.maps import tile_map, tile_reduce
from nnjax._kernel.gpu.parts import PART
from nnjax._kernel.gpu.products import ProductTiling, Weights, tile_product
from nnjax._kernel.gpu.reshaping import with_fewest_axes
from nnjax._kernel.gpu.tiling import Tiling
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import Map, Product, Reduce, Stage, replaced, with_views

MASK = View.new("step", (), np.dtype(bool))
EVERY_THREAD = Tiling((), MOST_THREADS)

_MOST_COPIED = 8  # an input is copied only if each thread's share is at most this many elements


class Work(NamedTuple):
    """How one stage is shared out, and its cost. For a region, this leaves out the bodies."""

    reading: Tiling  # of a map's elements, a reduction's terms, or a product's addend
    writing: Tiling
    accesses: list[Access]
    cost: Cost
    product: ProductTiling | None = None


def share_out(stage: Stage, threads: int, cluster: int) -> Work:
    product = None
    match stage:
        case Map():
            reading, cost = tile_map(stage, threads)
            writing, loads = reading, stage.loads()
        case Reduce():
            reading, writing, cost = tile_reduce(stage, threads)
            loads = stage.loads()
        case Product():
            product, cost = tile_product(stage, threads, cluster)
            reading = writing = product.target(
                sum(Weights.of(t, product).quads for t in stage.terms)
            )
            loads = [stage.addend] if stage.addend else []
        case _:
            reading, writing, cost = EVERY_THREAD, EVERY_THREAD, Cost(0, 0)
            loads = [view for view in stage.reads() if view is MASK]

    is_exchanged = product and product.ranks > 1
    accesses = [Access(view, reading) for view in loads]
    accesses += [Access(v, None if is_exchanged else writing, writes=True) for v in stage.writes()]
    if isinstance(stage, Product):
        others = [term.vector for term in stage.terms]
    elif isinstance(stage, Map | Reduce):
        others = [operation.table for operation in stage.operations if operation.table]
    else:
        others = [view for view in stage.reads() if view is not MASK]
    views = [*(access.view for access in accesses), *others]
    others += [View.dense(i, ()) for view in views for i in view.indices if i is not PART]
    return Work(reading, writing, accesses + [Access(v, None) for v in others], cost, product)


def with_inputs_copied(
    step: list[Stage], threads: int, work: Callable[[Stage], Work]
) -> list[Stage]:
    """Starts the step by copying to the scratch each input that many threads would all fetch.

    The vector of a product is one example. For the copy, each thread fetches only its own share
    from global memory, and can prefetch it a step ahead.
    """
    copies: dict[View, View] = {}

    def long_axes(view: View) -> list[int]:
        return [i for i, stride in enumerate(view.strides) if stride and view.shape[i] > 1]

    def is_repeated(access: Access) -> bool:
        view = access.view
        if access.writes or view.buffer.kind != "step" or set(view.indices) - {PART}:
            return False
        share = -(-math.prod(view.shape[i] for i in long_axes(view)) // threads)
        return share <= _MOST_COPIED and (
            not access.is_static or len(access.spots()) > 2 * share + 1
        )

    def copy_of(view: View) -> View:
        source = view.transposed(long_axes(view))
        copy = copies.setdefault(source, View.new("scratch", source.shape, view.dtype))
        return copy.broadcast(view.shape, long_axes(view))

    def rewritten(stage: Map | Reduce | Product) -> list[Stage]:
        if views := {access.view for access in work(stage).accesses if is_repeated(access)}:
            stage = with_views(stage, lambda view: copy_of(view) if view in views else view)
        return [stage]

    step = replaced(step, rewritten)
    maps = (Map(source.shape, [], [(copy, source)]) for source, copy in copies.items())
    return [*map(with_fewest_axes, maps), *step]
