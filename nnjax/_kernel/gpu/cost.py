"""Estimates of time, in a multiprocessor's cycles. They only choose between plans."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnjax._kernel.gpu.device import Device
from nnjax._kernel.program.stages import Branch, Map, Operation, Product, Reduce, Repeat, Stage

SCHEDULERS = 4  # each starts one instruction of one warp in a cycle
ARITHMETIC = 4  # cycles until a result can be used
SHUFFLE = 30
PASS = 70  # through shared memory and a barrier
EXCHANGE = 450  # between the blocks of a cluster
FETCH = 1000  # from the device's memory
IN_THE_WAY = 0.7  # the share of another block's load by which a block is delayed

_LAUNCH = 3000  # of one of the scan's kernels


class Cost(NamedTuple):
    latency: float  # for a block that has its multiprocessor to itself
    load: float  # for which it keeps others from the multiprocessor


def total(costs: Iterable[Cost], times: float = 1) -> Cost:
    costs = list(costs)
    return Cost(times * sum(c.latency for c in costs), times * sum(c.load for c in costs))


def chain(operations: Sequence[Operation]) -> int:
    """The cycles on the longest path through the operations."""
    ends: dict[Operation, int] = {}
    for operation in operations:
        start = max((ends[o] for o in operation.operands if isinstance(o, Operation)), default=0)
        ends[operation] = start + ARITHMETIC * operation.length
    return max(ends.values(), default=0)


def of_pass(warps: int, issued: float, wavefronts: float, waited: float) -> Cost:
    """Each warp issues so many instructions, and has so many turns at the shared memory."""
    busy = max(issued * -(-warps // SCHEDULERS), wavefronts * warps)
    return Cost(PASS + waited + busy, max(issued / SCHEDULERS, wavefronts) * warps)


def of_reading(size: int) -> Cost:
    """So many bytes of weights from shared memory. Some arithmetic goes on meanwhile."""
    return Cost(0.8 * size / 128, size / 128)


def of_scan(stages: Sequence[Stage], rows: int, device: Device) -> float:
    """A step of the scan, at the least: XLA fuses what it can, and uses the tensor cores."""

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
