"""Gives each buffer a place: in registers, in shared memory, or among the kernel's arguments."""

import itertools

from nnjax._kernel.gpu.accesses import private_buffers
from nnjax._kernel.gpu.products import QUAD, Weights, exchange_bytes, in_quads
from nnjax._kernel.gpu.schedule import Schedule
from nnjax._kernel.program.memory import Buffer

# Buffers do not share memory in a scratch of up to this many bytes, since reuse may need a barrier.
_SMALL_SCRATCH = 2**14
# Private buffers may take this many registers beyond the spare ones, since most of their values
# live only from one stage to the next.
_ALWAYS_SPARE = 6


class Layout:
    """The places of a schedule's buffers.

    A `private` buffer lives in registers, since each of its elements is touched by only one thread.
    Shared memory holds the other scratch buffers, then the results that a cluster exchanges, and
    then the weights that do not fit in registers. An *inbox* is the `mbarrier` on which a block
    waits for an exchanged result.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        accesses = [a for stage in schedule.stages for a in schedule.work(stage).accesses]
        self.private: set[Buffer] = set()
        left = schedule.registers.spare + _ALWAYS_SPARE
        for buffer, count in private_buffers(accesses):
            if count <= left:
                self.private.add(buffer)
                left -= count

        exchanged = [stage.target.buffer for stage in schedule.exchanged]
        apart = {*self.private, *exchanged}
        others = [buffer for buffer in schedule.scratch.offsets if buffer not in apart]
        *starts, size = itertools.accumulate((in_quads(b.bytes) for b in others), initial=0)
        room = schedule.device.shared_bytes - schedule.reserved_bytes
        if size > min(room, max(_SMALL_SCRATCH, schedule.scratch.size)):
            starts, size = [schedule.scratch.offsets[b] for b in others], schedule.scratch.size

        # These are offsets in shared memory, in bytes.
        self.scratch = dict(zip(others, starts, strict=True))
        self.inboxes: dict[Buffer, int] = {}
        for buffer in exchanged:
            self.inboxes[buffer], self.scratch[buffer] = size, size + QUAD
            size += exchange_bytes(buffer.bytes)
        self.scratch_bytes = size
        self.weights: dict[Weights, int] = {}
        for weights in schedule.registers.weights:
            self.weights[weights] = size
            size += schedule.overflow(weights)
        self.shared_bytes = size

        results = schedule.parts.program.results
        buffers = (a.view.buffer for a in accesses if a.view.buffer.kind != "scratch")
        self.operands: list[Buffer | Weights] = [
            *dict.fromkeys(buffer for buffer in buffers if buffer not in results),
            *schedule.registers.weights,
        ]
        self.results = [buffer for buffer in results if buffer.size]
