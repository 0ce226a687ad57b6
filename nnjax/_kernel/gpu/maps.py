"""Chooses the tilings of maps and reductions, and estimates their costs."""

import itertools

import numpy as np

from nnjax._kernel.gpu import cost
from nnjax._kernel.gpu.cost import Cost
from nnjax._kernel.gpu.device import WARP
from nnjax._kernel.gpu.tiling import Axis, Digit, Tiling, looped, spread
from nnjax._kernel.program.memory import View
from nnjax._kernel.program.stages import Map, Reduce, instructions

_MOST_TURNS = 64  # the most turns to unroll
_MOST_UNROLLED = 1000  # the most instructions to unroll
_BANKS = 32  # of shared memory, each of which gives one word in a cycle


def tile_map(stage: Map, threads: int) -> tuple[Tiling, Cost]:
    axes, span = spread(stage.shape, threads)
    tiling = Tiling(looped(axes, _most_turns(stage)), span)
    return tiling, _cost(stage, tiling, stage.loads() + stage.writes(), 0)


def tile_reduce(stage: Reduce, threads: int) -> tuple[Tiling, Tiling, Cost]:
    """Returns the tiling of a reduction's terms, the tiling of its target, and its cost.

    Neighbouring lanes of a warp share a sum, and finish it by shuffles. This tries each number of
    lanes along each of the reduced axes, and takes the cheapest.
    """
    rank = len(stage.target.shape)

    def tiled(along: int, lanes: int) -> tuple[Tiling, Tiling, Cost]:
        kept, span = spread(stage.target.shape, threads, lanes)
        digit = Digit(1, lanes, 1)
        reduced = [
            Axis(n, (digit,), -(-n // lanes), lanes) if axis == along else Axis(n, turns=n)
            for axis, n in enumerate(stage.shape[rank:], rank)
        ]
        terms = Tiling(looped(kept + reduced, _most_turns(stage)), span)
        target = Tiling(terms.axes[:rank], span, spare=digit)
        waited = terms.turns * cost.ARITHMETIC + (lanes.bit_length() - 1) * cost.SHUFFLE
        return terms, target, _cost(stage, terms, stage.loads(), waited)

    choices = itertools.product(range(rank, len(stage.shape)), (2, 4, 8, 16, WARP))
    found = [tiled(axis, lanes) for axis, lanes in choices if lanes < 2 * stage.shape[axis]]
    return min([tiled(-1, 1), *found], key=lambda tilings: tilings[2])


def _most_turns(stage: Map | Reduce) -> int:
    return max(1, min(_MOST_TURNS, _MOST_UNROLLED // (4 + instructions(stage.operations))))


def _cost(stage: Map | Reduce, tiling: Tiling, views: list[View], waited: int) -> Cost:
    issued = tiling.turns * (1 + len(views) + instructions(stage.operations))
    wavefronts = tiling.turns * sum(_wavefronts(view, tiling) for view in views)
    if not tiling.is_unrolled:
        waited += tiling.turns * cost.chain(stage.operations) // 2
    return cost.of_pass(tiling.warps, issued, wavefronts, waited + cost.chain(stage.operations))


def _wavefronts(view: View, tiling: Tiling) -> int:
    """Returns the cycles of one warp's access. Different words in one bank take a cycle each."""
    lanes = np.arange(min(WARP, tiling.span))
    offsets = sum((lanes // d.place % d.size * d.weight for d in tiling.digits(view.strides)), 0)
    words = np.unique(offsets * view.dtype.itemsize // 4)
    return int(np.bincount(words % _BANKS).max())
