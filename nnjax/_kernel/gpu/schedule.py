"""Lists the ways to run a program on a GPU, estimates the time of each, and picks the fastest."""

import functools
from collections.abc import Iterator, Sequence

from nnjax._kernel.gpu import cost
from nnjax._kernel.gpu.cost import Cost
from nnjax._kernel.gpu.device import REGISTERS, WARP, Device
from nnjax._kernel.gpu.padding import with_padded_rows
from nnjax._kernel.gpu.parts import Parts, ways_to_cut
from nnjax._kernel.gpu.products import QUAD, Weights, exchange_bytes
from nnjax._kernel.gpu.registers import share_registers
from nnjax._kernel.gpu.reshaping import ready_to_tile
from nnjax._kernel.gpu.work import EVERY_THREAD, MASK, share_out, with_inputs_copied
from nnjax._kernel.program import scratch
from nnjax._kernel.program.stages import (
    Branch,
    Product,
    Program,
    Region,
    Repeat,
    Stage,
    walk,
)
from nnjax._kernel.program.support import Unsupported

_THREADS = (WARP, 64, 128, 256, 512)
_FEW_WEIGHTS = 2**15  # no larger cluster is tried once a block's weights fit in this many bytes

# The limits of one multiprocessor, on the GPUs where they are lowest.
_MOST_BLOCKS = 16
_MOST_WARPS = 48
_DRIVERS_BYTES = 1024  # of shared memory, which the driver reserves for each block
_NEIGHBOURS = 16  # multiprocessors in one hardware group; a cluster must lie within a group


class Schedule:
    """One way to run a program: a cut into parts, a number of threads and a size of cluster.

    A block runs one part of one row through all the steps. In a cluster, every block does all of
    that work, except for the large products. Those are divided, and their results `exchanged`.
    """

    def __init__(
        self, parts: Parts, threads: int, cluster: int, rows: int, device: Device, *, masked: bool
    ) -> None:
        self.parts, self.cluster, self.device = parts, cluster, device
        self.blocks = rows * parts.number * cluster
        self.work = functools.cache(functools.partial(share_out, threads=threads, cluster=cluster))

        program = parts.program
        self.first, self.last = program.first, program.last
        self.step = with_inputs_copied(program.step, threads, self.work)
        if masked:
            self.step = [Branch([program.excluded, self.step], MASK)]
        self.stages = [*walk([*self.first, *self.step, *self.last])]
        tilings = (self.work(stage).reading for stage in self.stages)
        self.threads = WARP * max((t.warps for t in tilings if t is not EVERY_THREAD), default=1)

        products = [stage for stage in self.stages if isinstance(stage, Product)]
        self.exchanged = [stage for stage in products if self.matrices(stage)[0].tiling.ranks > 1]
        self.registers = share_registers(
            [access for stage in walk(self.step) for access in self.work(stage).accesses],
            [*dict.fromkeys(weights for stage in products for weights in self.matrices(stage))],
            self.threads,
            self._cost_of(self.step, with_weights=False).latency,
        )
        self.scratch = scratch.place([*self.first, Repeat([self.step], 2), *self.last], QUAD)
        places = (exchange_bytes(stage.target.buffer.bytes) for stage in self.exchanged)
        self.reserved_bytes = sum(places) + sum(map(self.overflow, self.registers.weights))
        self.shared_bytes = self.reserved_bytes + self.scratch.size

    def matrices(self, stage: Product) -> list[Weights]:
        tiling = self.work(stage).product
        assert tiling
        return [Weights.of(term, tiling) for term in stage.terms]

    def overflow(self, weights: Weights) -> int:
        """The bytes of a matrix that a block keeps in shared memory."""
        return (weights.quads - self.registers.weights[weights]) * weights.tiling.threads * QUAD

    @functools.cached_property
    def cycles(self) -> float:
        """The estimated time of one step for all rows."""
        registers, device = self.registers, self.device
        latency, load = self._cost_of(self.step, with_weights=True)
        latency = max(latency, cost.FETCH / registers.ahead) + cost.FETCH * registers.is_late
        resident = min(
            _MOST_BLOCKS,
            _MOST_WARPS * WARP // self.threads,
            REGISTERS // (self.threads * registers.used),
            (device.shared_bytes + _DRIVERS_BYTES) // (self.shared_bytes + _DRIVERS_BYTES),
        )
        cores = device.cores
        if self.cluster > 1:
            # The hardware's groups of cores vary in size, so this estimate of their number is low.
            groups = max(1, cores // (_NEIGHBOURS + 1))
            cores = min(cores, groups * (_NEIGHBOURS // self.cluster) * self.cluster)
        each = -(-self.blocks // cores)
        return -(-each // resident) * (latency + (min(each, resident) - 1) * load * cost.IN_THE_WAY)

    def _cost_of(self, stages: Sequence[Stage], *, with_weights: bool) -> Cost:
        """Returns the stages' cost. `with_weights` adds reading the weights in shared memory."""
        costs = []
        for stage in stages:
            costs.append(self.work(stage).cost)
            if isinstance(stage, Region):
                bodies = [self._cost_of(body, with_weights=with_weights) for body in stage.bodies]
                times = stage.count if isinstance(stage, Repeat) else 1
                costs.append(
                    max(bodies) if isinstance(stage, Branch) else cost.total(bodies, times)
                )
            elif isinstance(stage, Product) and with_weights:
                size = stage.target.shape[1] * sum(map(self.overflow, self.matrices(stage)))
                costs.append(cost.of_reading(size))
        return cost.total(costs)


def choose(program: Program, rows: int, device: Device, *, masked: bool) -> Schedule:
    """Returns the schedule that fits and has the lowest estimated time.

    `rows` is the total over all the members of a `vmap` over weights.
    """
    found = [
        schedule
        for parts in ways_to_cut(program)
        for schedule in _candidates(parts, rows, device, masked)
        if schedule.shared_bytes <= device.shared_bytes
    ]
    if not found:
        raise Unsupported("a row's weights and values do not fit in the GPU's on-chip memory")
    return min(found, key=lambda schedule: schedule.cycles)


def _candidates(parts: Parts, rows: int, device: Device, masked: bool) -> Iterator[Schedule]:
    parts = parts._replace(program=with_padded_rows(parts.program).with_stages(ready_to_tile))
    for cluster in range(1, device.largest_cluster + 1):
        for threads in _THREADS:
            schedule = Schedule(parts, threads, cluster, rows, device, masked=masked)
            if cluster == 1 or schedule.exchanged:
                yield schedule
            if 2 * schedule.threads <= threads:
                break
        if sum(weights.block_bytes for weights in schedule.registers.weights) <= _FEW_WEIGHTS:
            break
