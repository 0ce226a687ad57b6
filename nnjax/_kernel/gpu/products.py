"""A product's tiling, and its matrices in the order in which the threads hold them."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from nnjax._base.placement import sharded_as
from nnjax._kernel.gpu import cost
from nnjax._kernel.gpu.cost import Cost
from nnjax._kernel.gpu.device import MOST_THREADS, WARP
from nnjax._kernel.gpu.tiling import Axis, Digit, Tiling
from nnjax._kernel.program.memory import Shape, View
from nnjax._kernel.program.stages import Product, Term

QUAD = 16  # bytes, the most that one instruction loads
_MOST_UNROLLED = 64  # quads, beyond which the product's vectors take a loop


class ProductTiling(NamedTuple):
    """A team of `lanes` threads shares the depth of `width` columns.

    Shuffles add up the team's sums, `together` columns at a time, and leave each of those with
    another of its threads. `ranks` blocks of a cluster share the columns.
    """

    shape: Shape  # [groups, vectors, columns]
    lanes: int
    width: int
    teams: int  # side by side along the columns
    groups: int  # side by side
    ranks: int

    @property
    def together(self) -> int:
        return math.gcd(self.width, self.lanes)

    @property
    def group_turns(self) -> int:
        return -(-self.shape[0] // self.groups)

    @property
    def span(self) -> int:
        return self.lanes * self.teams * self.groups

    @property
    def threads(self) -> int:
        """Those that hold weights. Shuffles need whole warps."""
        return -(-self.span // WARP) * WARP

    def chunks(self, depth: int, dtype: np.dtype) -> int:
        """How many quads of one column a thread holds."""
        return -(-depth * dtype.itemsize // (QUAD * self.lanes))

    def quads(self, depth: int, dtype: np.dtype) -> int:
        return self.group_turns * self.chunks(depth, dtype) * self.width

    def target(self, quads: int) -> Tiling:
        """Who ends up with each sum, if a thread holds so many quads for all terms."""
        groups, vectors, columns = self.shape
        together, lanes, teams = self.together, self.lanes, self.teams
        digits = (
            Digit(1, together, 1),
            Digit(lanes, teams, together),
            Digit(MOST_THREADS, self.ranks, teams * self.width),
        )
        axes = (
            Axis(groups, (Digit(lanes * teams, self.groups, 1),), self.group_turns, self.groups),
            Axis(vectors, turns=vectors, is_loop=vectors > 1 and vectors * quads > _MOST_UNROLLED),
            Axis(columns, digits, self.width // together, teams * together),
        )
        return Tiling(axes, self.span, spare=Digit(together, lanes // together, 1))


class Weights(NamedTuple):
    """A matrix as `[parts, ranks, quads, threads]` of quads."""

    matrix: View
    axes: tuple[tuple[int, ...], ...]
    tiling: ProductTiling

    @classmethod
    def of(cls, term: Term, tiling: ProductTiling) -> "Weights":
        return cls(term.matrix, term.axes, tiling)

    @property
    def sizes(self) -> Shape:
        """The numbers of groups in all parts, of depths, and of columns."""
        return tuple(math.prod(self.matrix.shape[axis] for axis in axes) for axes in self.axes)

    @property
    def parts(self) -> int:
        return self.sizes[0] // self.tiling.shape[0]

    @property
    def quads(self) -> int:
        return self.tiling.quads(self.sizes[1], self.matrix.dtype)

    @property
    def block_bytes(self) -> int:
        return self.quads * self.tiling.threads * QUAD

    @property
    def bytes(self) -> int:
        return self.parts * self.tiling.ranks * self.block_bytes

    def packed(self, matrix: Array) -> Array:
        """A thread's quads are in the order of group, chunk and column. The padding is zero."""
        t, (_, depth, _), dtype = self.tiling, self.sizes, self.matrix.dtype
        per_quad, run = QUAD // dtype.itemsize, run_length(dtype)
        shape = self.parts, t.ranks, t.group_turns, t.chunks(depth, dtype), t.width, t.threads
        part, rank, turn, chunk, place, thread, element = (
            lax.broadcasted_iota(np.int32, (*shape, per_quad), axis) for axis in range(7)
        )
        lane, team = thread % t.lanes, thread // t.lanes % t.teams
        group = turn * t.groups + thread // (t.lanes * t.teams) % t.groups
        k = ((chunk * (per_quad // run) + element // run) * t.lanes + lane) * run + element % run
        # Each lane holds the columns in another order, so that the shuffles need no selects.
        column = (place // t.together * t.teams + team) * t.together + (place ^ lane) % t.together
        column += rank * t.teams * t.width
        matrix = sharded_as(matrix, ()).transpose([axis for axes in self.axes for axis in axes])
        matrix = matrix.reshape(self.parts, t.shape[0], *self.sizes[1:])
        return matrix.at[part, group, k, column].get(mode="fill", fill_value=0)


def in_quads(size: int) -> int:
    """So many bytes, rounded up to whole quads."""
    return -(-size // QUAD) * QUAD


def exchange_bytes(size: int) -> int:
    """An exchanged result has two places, which take turns, after a quad for their inboxes."""
    return QUAD + 2 * in_quads(size)


def run_length(matrix: np.dtype) -> int:
    """How many elements of the vector fill a quad. Only int8 matrices take int8 vectors."""
    return QUAD if matrix == np.int8 else QUAD // 4


def tile_product(stage: Product, threads: int, ranks: int) -> tuple[ProductTiling, Cost]:
    """The cost is that of weights in registers. A small product stays whole in each block."""
    terms = tuple((term.vector.shape[2], term.matrix.dtype) for term in stage.terms)
    alone = _best(stage.target.shape, terms, threads, 1)
    shared = _best(stage.target.shape, terms, threads, ranks)
    assert alone is not None
    return shared if shared and sum(alone[0].quads(*term) for term in terms) > 4 else alone


@functools.lru_cache(4096)
def _best(
    shape: Shape, terms: tuple[tuple[int, np.dtype], ...], threads: int, ranks: int
) -> tuple[ProductTiling, Cost] | None:
    groups, _, columns = shape
    own, found = -(-columns // ranks), []
    for lanes in (1, 2, 4, 8, 16, WARP):
        room = threads // lanes
        for most in sorted({room, max(1, room // groups)}):
            width = -(-own // most)
            teams = -(-own // width)
            # A block that sent nothing would not hold the others back.
            if (ranks - 1) * teams * width < columns:
                tiling = ProductTiling(
                    shape, lanes, width, teams, min(groups, room // teams), ranks
                )
                found.append((tiling, _cost(tiling, terms)))
    return min(found, key=lambda pair: pair[1], default=None)


def _cost(t: ProductTiling, terms: tuple[tuple[int, np.dtype], ...]) -> Cost:
    levels, rounds = t.lanes.bit_length() - 1, t.group_turns * t.width // t.together
    shuffles = rounds * (t.together + levels - t.together.bit_length())
    loads = arithmetic = 0
    for depth, dtype in terms:
        halves = dtype.itemsize == 2  # each must be widened
        loads += t.group_turns * t.chunks(depth, dtype) * (1 + halves)
        arithmetic += t.quads(depth, dtype) * (16 if halves else 4)
    issued = arithmetic + loads + 2 * shuffles + rounds * (2 + t.ranks)
    wavefronts = loads * (2 if t.lanes <= 2 else 4) + shuffles + rounds
    waited = levels * cost.SHUFFLE + (cost.EXCHANGE if t.ranks > 1 else 0)
    vectors = t.shape[1]
    return cost.of_pass(t.threads // WARP, vectors * issued, vectors * wavefronts, waited)
