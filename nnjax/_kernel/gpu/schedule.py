"""One way to run a program: the threads' work, what they keep in registers, and its cost."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnjax._kernel.gpu import cost
from nnjax._kernel.gpu.accesses import Access, Spot
from nnjax._kernel.gpu.cost import Cost
from nnjax._kernel.gpu.device import MOST_REGISTERS, REGISTERS, WARP, Device
from nnjax._kernel.gpu.maps import tile_map, tile_reduce, with_fewest_axes
from nnjax._kernel.gpu.parts import PART, Parts, ways_to_cut
from nnjax._kernel.gpu.products import QUAD, ProductTiling, Weights, tile_product
from nnjax._kernel.gpu.tiling import Tiling
from nnjax._kernel.program import scratch
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import (
    Branch,
    Map,
    Product,
    Program,
    Reduce,
    Region,
    Repeat,
    Stage,
    replaced,
    walk,
    with_views,
)
from nnjax._kernel.program.support import Unsupported

MASK = View.new("step", (), np.dtype(bool))

_WORKING_REGISTERS = 44  # for counters, addresses, and the values of the stage at hand
_MOST_AHEAD = 16  # steps
_MOST_BLOCKS = 32  # on one multiprocessor
_MOST_WARPS = 48  # likewise, on the GPUs that take the fewest
_NEIGHBOURS = 16  # multiprocessors, within which a cluster must lie


def choose(program: Program, rows: int, device: Device, *, masked: bool) -> "Schedule":
    """The fastest by estimate. `rows` counts those of all members."""
    found = [
        schedule
        for parts in ways_to_cut(program)
        for schedule in _candidates(parts, rows, device, masked)
        if schedule.shared_bytes <= device.shared_bytes
    ]
    if not found:
        raise Unsupported("a row's weights and values do not fit in the GPU's on-chip memory")
    return min(found, key=lambda schedule: schedule.cycles)


def _candidates(parts: Parts, rows: int, device: Device, masked: bool) -> Iterator["Schedule"]:
    def merged(stage: Map | Reduce | Product) -> list[Stage]:
        if 0 in (stage.shape if isinstance(stage, Map) else stage.target.shape):
            return []
        return [stage if isinstance(stage, Product) else with_fewest_axes(stage)]

    program = parts.program
    bodies = [replaced(body, merged) for body in program[2:]]
    parts = parts._replace(program=Program(program.inputs, program.results, *bodies))
    for cluster in range(1, device.largest_cluster + 1):
        for threads in (WARP, 64, 128, 256, 512):
            schedule = Schedule(parts, threads, cluster, rows, device, masked=masked)
            if cluster == 1 or schedule.exchanged:
                yield schedule
            if 2 * schedule.threads <= threads:
                break
        if sum(weights.block_bytes for weights in schedule.weights) <= 2**15:
            break


class Schedule:
    """A block runs one part of one row through all the steps.

    The blocks of a cluster each run all of that, except that they share the large products.
    """

    def __init__(
        self, parts: Parts, threads: int, cluster: int, rows: int, device: Device, *, masked: bool
    ) -> None:
        self.parts, self.cluster, self.device = parts, cluster, device
        self.blocks = rows * parts.count * cluster
        self.tilings: dict[Stage, Any] = {}
        self.accesses: dict[Stage, list[Access]] = {}
        self._costs: dict[Stage, Cost] = {}

        program = parts.program
        self.first, self.last = program.first, program.last
        self._tile([*program.first, *program.step, *program.excluded, *program.last], threads)
        self.step = self._with_inputs_spread(program.step, threads)
        if masked:
            self.step = [Branch([program.excluded, self.step], MASK)]
        self._tile(self.step, threads)
        self.stages = stages = [*walk([*self.first, *self.step, *self.last])]
        spans = (
            a.tiling.warps
            for stage in stages
            for a in self.accesses[stage]
            if a.tiling and a.view is not MASK
        )
        self.threads = WARP * max(spans, default=1)

        products = [stage for stage in stages if isinstance(stage, Product)]
        self.exchanged = [stage for stage in products if self.tilings[stage].ranks > 1]
        self._share_registers(products)
        self.scratch = scratch.place([*self.first, Repeat([self.step], 2), *self.last], QUAD)
        # An exchanged result has two places, which take turns, and an inbox for each.
        self.reserved_bytes = sum(
            2 * in_quads(p.target.buffer.bytes) + QUAD for p in self.exchanged
        )
        self.reserved_bytes += sum(map(self.bytes_in_shared_memory, self.weights))
        self.shared_bytes = self.reserved_bytes + self.scratch.size

    def bytes_in_shared_memory(self, weights: Weights) -> int:
        return (weights.quads - self.weights[weights]) * weights.tiling.threads * QUAD

    @property
    def cycles(self) -> float:
        """For one step of all rows."""
        latency, load = self._cost_of(self.step)
        latency = max(latency, cost.FETCH / self.ahead) + cost.FETCH * self._is_late
        used = self.register_limit - self.spare_registers
        resident = min(
            _MOST_BLOCKS,
            _MOST_WARPS * WARP // self.threads,
            REGISTERS // (self.threads * min(used, self.register_limit)),
            (self.device.shared_bytes + 1024) // (self.shared_bytes + 1024),
        )
        groups = max(1, self.device.cores // (_NEIGHBOURS + 1))
        cores = groups * (_NEIGHBOURS // self.cluster) * self.cluster
        each = -(-self.blocks // (cores if self.cluster > 1 else self.device.cores))
        return -(-each // resident) * (latency + (min(each, resident) - 1) * load * 0.7)

    def _tile(self, stages: Sequence[Stage], threads: int) -> None:
        for stage in walk(stages):
            if stage in self.accesses:
                continue
            found = []
            match stage:
                case Map():
                    tiling, self._costs[stage] = tile_map(stage, threads)
                    found += [Access(view, tiling) for view in stage.loads()]
                    found += [Access(view, tiling, writes=True) for view in stage.writes()]
                    self.tilings[stage] = tiling
                case Reduce():
                    self.tilings[stage] = both = tile_reduce(stage, threads)
                    self._costs[stage] = both.cost
                    found += [Access(view, both.terms) for view in stage.loads()]
                    found.append(Access(stage.target, both.target, writes=True))
                case Product():
                    product, self._costs[stage] = tile_product(stage, threads, self.cluster)
                    self.tilings[stage], target = product, target_tiling(stage, product)
                    found += [Access(term.vector, None) for term in stage.terms]
                    found += [Access(stage.addend, target)] if stage.addend else []
                    found.append(Access(stage.target, None if product.ranks > 1 else target, True))
                case Region():
                    found += [Access(view, EVERY_THREAD) for view in stage.reads() if view is MASK]
                    found += [Access(view, None) for view in stage.reads() if view is not MASK]
            tables = (o.table for o in getattr(stage, "operations", ()))
            found += [Access(table, None) for table in tables if table]
            indices = {index for a in found for index in a.view.indices if index is not PART}
            self.accesses[stage] = found + [Access(View.dense(i, ()), None) for i in indices]

    def _with_inputs_spread(self, step: list[Stage], threads: int) -> list[Stage]:
        """Copies to the scratch each input of which every thread would have to fetch much."""
        copies: dict[View, View] = {}

        def through_scratch(view: View) -> View:
            axes = [
                i
                for i, (n, s) in enumerate(zip(view.shape, view.strides, strict=True))
                if s and n > 1
            ]
            source = view.transposed(axes)
            copy = copies.setdefault(source, View.new("scratch", source.shape, view.dtype))
            return copy.broadcast(view.shape, axes)

        def is_repeated(access: Access) -> bool:
            view, _, writes = access
            if writes or view.buffer.kind != "step" or any(i is not PART for i in view.indices):
                return False
            size = math.prod(
                n for n, stride in zip(view.shape, view.strides, strict=True) if stride
            )
            turns = -(-size // threads)
            return turns <= 8 and (not access.is_static or len(access.spots()) > 2 * turns + 1)

        def rewritten(stage: Map | Reduce | Product) -> list[Stage]:
            views = {access.view for access in self.accesses[stage] if is_repeated(access)}
            if not views:
                return [stage]
            return [
                with_views(stage, lambda view: through_scratch(view) if view in views else view)
            ]

        step = replaced(step, rewritten)
        maps = [Map(source.shape, [], [(copy, source)]) for source, copy in copies.items()]
        return [*map(with_fewest_axes, maps), *step]

    def _share_registers(self, products: Sequence[Product]) -> None:
        """First to the next step's inputs, then to weights, and then to other constants."""
        self.register_limit = min(MOST_REGISTERS, REGISTERS // (-(-self.threads // 128) * 128) & ~7)
        accesses = [a for stage in walk(self.step) for a in self.accesses[stage]]
        streams = {a.view.buffer for a in accesses if a.view.buffer.kind == "step"}
        sums = max((self.tilings[stage].width for stage in products), default=0)
        left = self.register_limit - _WORKING_REGISTERS - sums - 2 * min(len(streams), 16)

        def spots(kinds: Sequence[str], most: int) -> tuple[dict[Spot, None], bool]:
            found: dict[Spot, None] = {}
            wanted = [a for a in accesses if a.view.buffer.kind in kinds and not a.writes]
            for access in wanted:
                if access.is_static and access.view.dtype.itemsize <= 4:
                    more = found | dict.fromkeys(access.spots())
                    found = more if len(more) <= most else found
            return found, {a.view.buffer for a in wanted} != {spot.buffer for spot in found}

        self.fetched, self._is_late = spots(["step"], left // 3)
        left -= 2 * len(self.fetched)
        # For each matrix, how many of a thread's quads are in registers. The rest are shared.
        self.weights: dict[Weights, int] = {}
        for stage in products:
            for weights in (Weights.of(term, self.tilings[stage]) for term in stage.terms):
                if weights not in self.weights:
                    self.weights[weights] = min(weights.quads, max(0, left) // 4)
                    left -= 4 * self.weights[weights]
        self.held, _ = spots(["shared", "row"], min(left // 2, 32) + 4)
        left -= len(self.held)
        wanted = math.ceil(1.5 * cost.FETCH / max(1, self._cost_of(self.step).latency))
        room = 1 + min(max(0, left) // 2, 48) // max(1, 2 * len(self.fetched))
        # The inputs of so many steps are fetched at once, while the steps before them run.
        self.ahead = min(wanted, room, _MOST_AHEAD)
        self.spare_registers = left - 2 * (self.ahead - 1) * len(self.fetched)

    def _cost_of(self, stages: Sequence[Stage]) -> Cost:
        def of(stage: Stage) -> Cost:
            if isinstance(stage, Region):
                bodies = [*map(self._cost_of, stage.bodies)]
                if isinstance(stage, Branch):
                    return max(bodies)
                return cost.total(bodies, stage.count if isinstance(stage, Repeat) else 1)
            if not isinstance(stage, Product):
                return self._costs[stage]
            matrices = (Weights.of(term, self.tilings[stage]) for term in stage.terms)
            reading = stage.target.shape[1] * sum(map(self.bytes_in_shared_memory, matrices)) / 128
            return cost.total([self._costs[stage], Cost(0.8 * reading, reading)])

        return cost.total(map(of, stages))


EVERY_THREAD = Tiling((), 1024)


def target_tiling(stage: Product, tiling: ProductTiling) -> Tiling:
    return tiling.target(sum(Weights.of(term, tiling).quads for term in stage.terms))


def in_quads(size: int) -> int:
    """Rounded up to whole quads."""
    return -(-size // QUAD) * QUAD
