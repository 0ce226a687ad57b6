"""Decides what a thread keeps in its registers from one step to the next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnjax._kernel.gpu import cost
from nnjax._kernel.gpu.accesses import Access, Spot
from nnjax._kernel.gpu.device import MOST_REGISTERS, REGISTERS, WARP
from nnjax._kernel.gpu.products import Weights

_WORKING = 52  # registers for counters, and for the values of the stage at hand
_FEWEST = 24  # registers to share out, even if the estimates leave fewer
_MOST_ADDRESSES = 64  # registers that are set aside for addresses
_MOST_HELD = 32  # registers for constants other than weights
_MOST_AHEAD = 16  # steps
_MOST_FOR_LATER_STEPS = 48  # registers for prefetching beyond the next step


class Registers(NamedTuple):
    fetched: list[Spot]  # the inputs that are prefetched
    ahead: int  # they are fetched for this many steps at once, while as many earlier steps run
    is_late: bool  # whether some input is not prefetched, so that the step must wait for it
    weights: dict[Weights, int]  # a thread's quads in registers; the rest are in shared memory
    held: list[Spot]  # the other constants that stay in registers
    used: int
    spare: int


def share_registers(
    accesses: Sequence[Access], matrices: Sequence[Weights], threads: int, cycles: float
) -> Registers:
    """Gives a thread's registers to the next step's inputs, then to weights, then to constants.

    Some of what is left goes to prefetching further ahead. `cycles` is the least time that a step
    takes, which tells how many steps it takes to hide the latency of a fetch.
    """
    # Each of the schedulers has a quarter of the registers, and gives them out by eights.
    warps = -(-threads // WARP // cost.SCHEDULERS)
    limit = min(MOST_REGISTERS, REGISTERS // (cost.SCHEDULERS * warps * WARP) // 8 * 8)
    arrays = {access.view.buffer for access in accesses if access.view.buffer.kind == "step"}
    sums = max((weights.tiling.width for weights in matrices), default=0)
    inboxes = sum(weights.tiling.ranks for weights in matrices if weights.tiling.ranks > 1)
    addresses = min(2 * (len(arrays) + len(matrices)) + len(accesses) // 4, _MOST_ADDRESSES)
    left = max(_FEWEST, limit - _WORKING - sums - inboxes - addresses)

    inputs = [a for a in accesses if a.view.buffer.kind == "step" and not a.writes]
    fetched, is_whole = _spots(inputs, left // 3)
    left -= 2 * len(fetched)
    quads = {}
    for weights in matrices:
        quads[weights] = min(weights.quads, max(0, left) // 4)
        left -= 4 * quads[weights]
    constants = [a for a in accesses if a.view.buffer.kind in ("shared", "row")]
    held, _ = _spots(constants, min(left // 2 + 4, _MOST_HELD))
    left -= len(held)

    room = min(max(0, left) // 2, _MOST_FOR_LATER_STEPS) // max(1, 2 * len(fetched))
    ahead = min(math.ceil(1.5 * cost.FETCH / max(1, cycles)), 1 + room, _MOST_AHEAD)
    left = max(0, left - 2 * (ahead - 1) * len(fetched))
    return Registers(fetched, ahead, not is_whole, quads, held, limit - left, left)


def _spots(accesses: Sequence[Access], most: int) -> tuple[list[Spot], bool]:
    """Returns the spots of the accesses that fit in `most` registers, and whether all do."""
    found: dict[Spot, None] = {}
    taken = 0
    for access in accesses:
        if access.is_static and access.view.dtype.itemsize <= 4:
            more = found | dict.fromkeys(access.spots())
            if len(more) <= most:
                found, taken = more, taken + 1
    return [*found], taken == len(accesses)
