"""Chooses a product's tiling, and packs its matrices in the order in which threads hold them.

The weights stay on the chip for the whole loop, and each thread always uses the same ones. They are
moved in *quads* of four 32-bit words.
"""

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
_MOST_UNROLLED = 64  # the most quads to unroll; beyond this, the product's vectors take a loop


class ProductTiling(NamedTuple):
    """How a product is shared among threads.

    A *team* of `lanes` threads computes `width` columns, and each of its threads takes a share of
    the depth. Shuffles add up the team's sums, `together` columns at a time, and leave each of
    those totals with a different thread. `ranks` blocks of a cluster divide the columns among them.
    """

    shape: Shape  # [groups, vectors, columns]
    lanes: int
    width: int
    teams: int  # teams that work side by side along the columns
    groups: int  # groups that are computed side by side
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
        """The number of threads that hold weights, rounded up since shuffles need whole warps."""
        return -(-self.span // WARP) * WARP

    def chunks(self, depth: int, dtype: np.dtype) -> int:
        """How many quads of one column a thread holds."""
        return -(-depth * dtype.itemsize // (QUAD * self.lanes))

    def quads(self, depth: int, dtype: np.dtype) -> int:
        return self.group_turns * self.chunks(depth, dtype) * self.width

    def target(self, quads: int) -> Tiling:
        """Returns the tiling that says which thread ends up with each sum.

        `quads` is how many a thread holds for all terms. It decides whether to unroll the vectors.
        """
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
    """A matrix that is packed for a tiling, as `[parts, ranks, quads, threads]` of quads."""

    matrix: View
    axes: tuple[tuple[int, ...], ...]
    tiling: ProductTiling

    @classmethod
    def of(cls, term: Term, tiling: ProductTiling) -> "Weights":
        return cls(term.matrix, term.axes, tiling)

    @property
    def sizes(self) -> Shape:
        """The matrix's number of groups over all parts, its depth, and its number of columns."""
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
        """Gathers the matrix into its packed order, with zeros as padding.

        A thread's quads are ordered by group, then by chunk of the depth, and then by column.
        """
        t, dtype = self.tiling, self.matrix.dtype
        _, depth, _ = self.sizes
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
    """Rounds a number of bytes up to whole quads."""
    return -(-size // QUAD) * QUAD


def exchange_bytes(size: int) -> int:
    """Returns the shared memory for a result of `size` bytes that a cluster exchanges.

    One quad holds its two inboxes. Two copies of the result follow, which are used alternately, so
    that a fast block cannot overwrite what a slow one still reads.
    """
    return QUAD + 2 * in_quads(size)


def run_length(matrix: np.dtype) -> int:
    """Returns how many of the vector's elements fill a quad, given the matrix's dtype.

    The vector is int8 for an int8 matrix, and float32 for any other.
    """
    return QUAD if matrix == np.int8 else QUAD // 4


def tile_product(stage: Product, threads: int, ranks: int) -> tuple[ProductTiling, Cost]:
    """Returns the cheapest tiling, and its cost if all the weights are in registers.

    A small product is not divided among the `ranks` blocks. Each of them computes all of it.
    """
    terms = tuple((term.vector.shape[2], term.matrix.dtype) for term in stage.terms)
    alone = _best(stage.target.shape, terms, threads, 1)
    shared = _best(stage.target.shape, terms, threads, ranks)
    assert alone is not None
    return shared if shared and sum(alone[0].quads(*term) for term in terms) > 4 else alone


@functools.lru_cache(4096)
def _best(
    shape: Shape, terms: tuple[tuple[int, np.dtype], ...], threads: int, ranks: int
) -> tuple[ProductTiling, Cost] | None:
    """Returns the cheapest tiling over exactly `ranks` blocks, and its cost, if there is one.

    `terms` has the depth and the matrix's dtype for each term.
    """
    groups, _, columns = shape
    own, found = -(-columns // ranks), []
    for lanes in (1, 2, 4, 8, 16, WARP):
        room = threads // lanes
        for most in sorted({room, max(1, room // groups)}):
            width = -(-own // most)
            teams = -(-own // width)
            # Every block must have a column to send. Otherwise the others would not wait for it,
            # and could overwrite a result that it still reads.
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
        halves = dtype.itemsize == 2  # 16-bit weights, each of which must be widened
        loads += t.group_turns * t.chunks(depth, dtype) * (1 + halves)
        arithmetic += t.quads(depth, dtype) * (16 if halves else 4)
    issued = arithmetic + loads + 2 * shuffles + rounds * (2 + t.ranks)
    wavefronts = loads * (2 if t.lanes <= 2 else 4) + shuffles + rounds
    waited = levels * cost.SHUFFLE + (cost.EXCHANGE if t.ranks > 1 else 0)
    vectors = t.shape[1]
    return cost.of_pass(t.threads // WARP, vectors * issued, vectors * wavefronts, waited)
