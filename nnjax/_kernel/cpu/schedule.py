"""Chooses the threads, the blocks of rows and the register tiles, from the sizes and the CPU."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.step import Step
from nnjax._kernel.cpu.machine import Machine, cores
from nnjax._kernel.program.stages import (
    Branch,
    Map,
    Product,
    Program,
    Reduce,
    Region,
    Repeat,
    Stage,
    While,
    walk,
)

# A thread needs at least this much work, in vector instructions: ten times the cost of waking it.
_WORTH_A_THREAD = 2**17
# A member of a team needs at least this many bytes of weights. Reading them takes several times as
# long as synchronizing the threads.
_WORTH_A_SHARE = 2**17
# With fewer rows than this, a product is limited by reading the weights, and not by arithmetic.
FEW_ROWS = 4
# A block's rows share each pass over the weights. More rows than this gain nothing, and their sums
# would leave the cache.
_MOST_ROWS = 48
_MOST_SCRATCH = 2**23  # bytes for all threads, unless one row for each takes more
# The lines of IR that LLVM compiles in a second, and in the time that XLA compiles two operations.
_A_SECOND, _AN_OPERATION = 18_000, 20
_TALLEST = 8  # rows in a tile, each of which needs a general-purpose register
_LIKELY_TURNS = 8  # the iterations that a while loop is assumed to take
_IN_FLIGHT = 8  # independent sums that keep two multipliers busy, at four cycles' latency


class Tiles(NamedTuple):
    """How a product's sums are cut into tiles that stay in registers."""

    # The tiles' heights. A mask leaves any number of rows, so a second, lower tile takes the last
    # few.
    heights: list[int]
    width: int  # columns
    sets: int  # a small tile splits the depth among this many sets of sums, to hide latency


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How a loop's rows are shared among threads.

    Each thread takes a block of rows through all the steps, and then takes another block. In a
    `team`, all the threads work on a single block, and share its large products.
    """

    machine: Machine
    threads: int
    block: int  # rows
    team: bool
    masked: bool

    def is_shared(self, weight_bytes: int) -> bool:
        """Whether a team's threads share a product that has this many bytes of weights."""
        return self.team and weight_bytes >= 2 * _WORTH_A_SHARE

    def tiles(self, stage: Product) -> Tiles:
        """Chooses the tile that covers a product for one block in the fewest estimated cycles."""
        machine = self.machine
        _, count, columns = stage.target.shape
        lanes = machine.lanes_of(stage.target.dtype)
        needed = max(1, -(-columns // lanes))

        def cost(height: int, vectors: int) -> float:
            padded = vectors * lanes * (panels := -(-needed // vectors)) != columns
            return panels * _tile_cycles(height, vectors) * (1.1 if padded else 1)

        def cost_of_block(height: int) -> float:
            vectors = min(needed, _widest(height, machine))
            return -(-self.block * count // height) * _tile_cycles(height, vectors) / vectors

        height = min(range(1, _TALLEST + 1), key=cost_of_block)
        vectors = min(range(_widest(height, machine), 0, -1), key=functools.partial(cost, height))
        heights = [height, height // 2] if self.masked and height > 1 else [height]
        return Tiles(heights, lanes * vectors, max(1, min(4, _IN_FLIGHT // (height * vectors))))


def choose(
    stages: Sequence[Stage],
    row_bytes: int,
    time: int,
    rows: int,
    machine: Machine,
    *,
    masked: bool,
    alone: bool,
) -> Schedule:
    """Chooses the schedule for `time` steps of `rows` rows, each with `row_bytes` of scratch.

    With `alone`, each row gets a block of its own, unless the stages have weights to share.
    """
    threads = max(1, min(cores(), time * rows * work(stages, machine) // _WORTH_A_THREAD))
    terms = (term for s in walk(stages) if isinstance(s, Product) for term in s.terms)
    weights = [term.matrix.buffer.bytes for term in terms]
    members = min(threads, max(weights, default=0) // _WORTH_A_SHARE)
    # A thread with rows of its own reads all the weights, which is slow if they exceed the L2
    # cache.
    few = FEW_ROWS * (members if sum(weights) > machine.second_cache else 1)
    team = 0 < rows < few and members > 1
    threads = members if team else max(1, min(threads, rows))
    most_rows = max(1, min(_MOST_ROWS, _MOST_SCRATCH // (threads * row_bytes)))
    if not weights:  # the rows share nothing, so keep the block within half of the L1 cache
        most_rows = max(1, min(1 if alone else most_rows, machine.first_cache // 2 // row_bytes))
    blocks = 1 if team else threads * max(1, -(-rows // (threads * most_rows)))
    block = max(1, -(-rows // blocks))
    return Schedule(machine, threads, block, team, masked)


class OuterSumSchedule(NamedTuple):
    threads: int
    tile: tuple[int, int]  # of the result, in registers
    block: tuple[int, int]  # of the result, for one thread at a time; a multiple of the tile
    chunk: int  # rows of the operands that are copied at a time


def choose_for_outer_sum(depth: int, height: int, width: int, machine: Machine) -> OuterSumSchedule:
    """Chooses the schedule for `a.T @ b`, where a is `[depth, height]` and b `[depth, width]`.

    A block's sums fill a quarter of the L2 cache, and a tile's factors a quarter of the L1 cache.
    """
    lanes = machine.lanes

    def cost(tile: tuple[int, int]) -> float:
        return (
            -(-height // tile[0]) * -(-width // tile[1]) * _tile_cycles(tile[0], tile[1] // lanes)
        )

    tiles = (
        (h, lanes * v) for h in range(1, _TALLEST + 1) for v in range(1, _widest(h, machine) + 1)
    )
    tile = min(tiles, key=cost)
    side = math.isqrt(machine.second_cache // 16)
    threads = max(1, min(cores(), depth * height * width // lanes // _WORTH_A_THREAD))
    across = -(-width // side)
    down = -(-height // side)
    while across * down % threads and down * tile[0] < height:
        down += 1
    block = tile[0] * -(-height // (down * tile[0])), tile[1] * -(-width // (across * tile[1]))
    return OuterSumSchedule(threads, tile, block, min(depth, machine.first_cache // 256))


def runs_row_by_row(region: Region) -> bool:
    """Whether each row runs the whole region alone, with its counters and indices in registers.

    Otherwise the rows take each stage together. They then share the weights of its products, and
    one row's slow operations overlap with another's.
    """
    stages = list(walk([region]))
    operations = (o for s in stages if isinstance(s, Map | Reduce) for o in s.operations)
    has_product = any(isinstance(stage, Product) for stage in stages)
    return not has_product and all(operation.length == 1 for operation in operations)


def repays_packing(step: Step, time: int, rows: int) -> bool:
    """Whether a loop uses its weights often enough to repay packing them.

    Packing costs as much as a few rows' products, which matters unless the weights are tiny.
    """
    weight_bytes = sum(map(_weight_bytes, step.equations))
    return (time >= 2 and time * rows >= 4) or weight_bytes < 2**16


def wastes_lanes(program: Program, rows: int) -> bool:
    """Whether many rows of a few numbers each would go one by one through a while loop or branch.

    The scan is faster then, since XLA vectorizes across the rows.
    """
    stages = list(walk(program.step))
    sizes = (math.prod(s.shape) for s in stages if isinstance(s, Map | Reduce))
    is_tiny = max(sizes, default=0) < 4 and not any(isinstance(s, Product) for s in stages)
    return is_tiny and rows >= 16 and any(isinstance(stage, Branch | While) for stage in stages)


def repays_compiling(text: str, program: Program) -> bool:
    """Whether LLVM would compile `text` within a second plus twice XLA's time for the same step.

    LLVM's time grows with a module's lines and, more so, with its basic blocks. XLA's grows with
    the number of operations.
    """
    passes = (stage for stage in walk(program.step) if isinstance(stage, Map | Reduce | Product))
    count = sum(1 if isinstance(s, Product) else len(s.operations) + 1 for s in passes)
    return text.count("\n") + 12 * text.count(":\n") <= _A_SECOND + _AN_OPERATION * count


def is_worth_hoisting(equation: Equation, time: int, rows: int, machine: Machine) -> bool:
    """Whether to compute a product of the inputs for all steps at once, before the loop.

    A few rows use each weight too seldom to keep the multipliers busy, unless the weights stay in
    the L1 cache. With more rows, writing the results and reading them back costs more than it
    saves.
    """
    few = rows < FEW_ROWS and 1 < time < 2**31 // FEW_ROWS
    return few and _weight_bytes(equation) > machine.first_cache // 2


def _weight_bytes(equation: Equation) -> int:
    """Returns the size of a `dot_general`'s larger operand, or 0 for any other equation."""
    sizes = (v.aval.size * v.aval.dtype.itemsize for v in equation.original.invars)
    return max(sizes) if equation.name == "dot_general" else 0


def _widest(height: int, machine: Machine) -> int:
    """Returns a tile's greatest width in vectors: sums, weights and a factor need registers."""
    return min(_IN_FLIGHT, (machine.registers - 1) // (height + (height > 1)))


def _tile_cycles(height: int, vectors: int) -> float:
    """Estimates a tile's cycles for each unit of depth.

    The slowest of three sets the pace: the multipliers, the loads, and the L2 cache's bandwidth.
    """
    return max(height * vectors / 2, (height + vectors) / 2, 2 * vectors) + 0.25


def work(stages: Sequence[Stage], machine: Machine) -> int:
    """Estimates how many vector instructions one row spends on these stages."""

    def of(stage: Stage) -> int:
        if isinstance(stage, Map | Reduce):
            count = len(stage.operations) + len(stage.writes())
            count += 25 * sum(o.name == "threefry" for o in stage.operations)  # it has 20 rounds
            return 4 * count * -(-math.prod(stage.shape) // machine.lanes)
        if isinstance(stage, Product):
            depth = sum(term.vector.shape[2] for term in stage.terms)
            return -(-depth * math.prod(stage.target.shape) // machine.lanes)
        bodies = [work(body, machine) for body in stage.bodies]
        if isinstance(stage, Branch):
            return max(bodies)
        return sum(bodies) * (stage.count if isinstance(stage, Repeat) else _LIKELY_TURNS)

    return sum(map(of, stages))
