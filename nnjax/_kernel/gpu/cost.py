"""Estimates of time, in a multiprocessor's cycles. They serve only to choose between plans."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnjax._kernel.gpu.device import Device
from nnjax._kernel.program.stages import Branch, Map, Operation, Product, Reduce, Repeat, Stage

SCHEDULERS = 4  # warp schedulers in a multiprocessor; each issues one instruction in a cycle
ARITHMETIC = 4  # the latency of an arithmetic instruction
SHUFFLE = 30
PASS = 70  # the latency of handing values on through shared memory and a barrier
EXCHANGE = 450  # the latency of sending values between the blocks of a cluster
FETCH = 1000  # the latency of a load from global memory
IN_THE_WAY = 0.7  # a block is delayed by this share of each other resident block's `load`

_LAUNCH = 3000  # the cost of launching one of the scan's kernels


class Cost(NamedTuple):
    latency: float  # the cycles that a block takes if it has its multiprocessor to itself
    load: float  # the cycles for which it keeps other blocks from using the multiprocessor


def total(costs: Iterable[Cost], times: float = 1) -> Cost:
    costs = list(costs)
    return Cost(times * sum(c.latency for c in costs), times * sum(c.load for c in costs))


def chain(operations: Sequence[Operation]) -> int:
    """Returns the cycles on the critical path through the operations."""
    ends: dict[Operation, int] = {}
    for operation in operations:
        start = max((ends[o] for o in operation.operands if isinstance(o, Operation)), default=0)
        ends[operation] = start + ARITHMETIC * operation.length
    return max(ends.values(), default=0)


def of_pass(warps: int, issued: float, wavefronts: float, waited: float) -> Cost:
    """Returns the cost of one stage.

    Each warp issues `issued` instructions, uses shared memory for `wavefronts` cycles, and stalls
    for `waited` cycles.
    """
    busy = max(issued * -(-warps // SCHEDULERS), wavefronts * warps)
    return Cost(PASS + waited + busy, max(issued / SCHEDULERS, wavefronts) * warps)


def of_reading(size: int) -> Cost:
    """Returns the cost of reading `size` bytes of weights from shared memory.

    The latency is below the load, since some arithmetic overlaps with the reading.
    """
    return Cost(0.8 * size / 128, size / 128)


def of_scan(stages: Sequence[Stage], rows: int, device: Device) -> float:
    """Returns a low estimate of the scan's cycles for one step.

    It assumes that XLA fuses what it can, and uses the tensor cores.
    """

    def work(stage: Stage) -> float:
        match stage:
            case Map() | Reduce():
                launches = 0.5 if isinstance(stage, Reduce) else 0
                return launches * _LAUNCH + rows * math.prod(stage.shape) / (8 * device.cores)
            case Product():
                depth = sum(term.vector.shape[2] for term in stage.terms)
                terms = rows * math.prod(stage.target.shape) * depth
                return 2 * _LAUNCH + terms / (512 * device.cores)
        times = stage.count if isinstance(stage, Repeat) else 1
        bodies = [of_scan(body, rows, device) for body in stage.bodies]
        return times * (max(bodies) if isinstance(stage, Branch) else sum(bodies))

    return _LAUNCH + sum(map(work, stages))
