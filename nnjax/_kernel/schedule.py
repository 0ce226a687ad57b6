"""The choice of threads, blocks of rows and register tiles, from the sizes and the CPU."""

import dataclasses

from nnjax._base.equations import Equation
from nnjax._kernel.machine import Machine, cores
from nnjax._kernel.step import Step, multiplications, variables

# Vector instructions that take about as long as waking a thread, ten times over.
_WORTH_A_THREAD = 2**17
# Bytes of weights that take several times as long to read as threads take to meet.
_WORTH_A_SHARE = 2**17
# With fewer rows than this, a product's time goes on reading the weights.
_FEW_ROWS = 4
# A block's rows share each pass over the weights. More than this gain nothing, and their
# sums would leave the cache.
_MOST_ROWS = 48
_TALLEST = 8  # a tile needs a general register for each of its rows
_IN_FLIGHT = 8  # sums that keep two multipliers of four cycles' latency busy


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each thread takes a block of rows through all the steps, then takes another.

    In a `team`, all the threads work on one block.
    """

    machine: Machine
    threads: int
    block: int  # rows
    height: int  # rows in a product's tile of sums
    team: bool

    def is_shared(self, weight_bytes: int) -> bool:
        """Whether a product is shared out between the team."""
        return self.team and weight_bytes >= 2 * _WORTH_A_SHARE

    def panel_width(self, columns: int) -> int:
        """The columns in a product's tile."""
        lanes, height = self.machine.lanes, self.height
        needed = max(1, -(-columns // lanes))

        def cost(vectors: int) -> float:
            padded = vectors * lanes * (panels := -(-needed // vectors)) != columns
            return panels * _tile_cycles(height, vectors) * (1.1 if padded else 1)

        return lanes * min(range(_widest(height, self.machine), 0, -1), key=cost)

    def sets(self, vectors: int) -> int:
        """A small tile splits the depth between several sets of sums, to keep enough in flight."""
        return max(1, min(4, _IN_FLIGHT // (self.height * vectors)))


def choose(step: Step, time: int, rows: int, machine: Machine) -> Schedule:
    work = time * rows * sum(_instructions(e, machine) for e in step.equations)
    threads = max(1, min(cores(), work // _WORTH_A_THREAD))
    members = min(threads, max(map(_weight_bytes, step.equations), default=0) // _WORTH_A_SHARE)
    team = 0 < rows < _FEW_ROWS and members > 1
    threads = members if team else max(1, min(threads, rows))
    blocks = 1 if team else threads * max(1, -(-rows // (threads * _MOST_ROWS)))
    block = max(1, -(-rows // blocks))

    def cost(height: int) -> float:
        vectors = _widest(height, machine)
        return -(-block // height) * _tile_cycles(height, vectors) / vectors

    return Schedule(machine, threads, block, min(range(1, _TALLEST + 1), key=cost), team)


def repays_packing(step: Step, time: int, rows: int) -> bool:
    """Packing costs several passes over the weights, which matters unless they are tiny."""
    weight_bytes = sum(map(_weight_bytes, step.equations))
    return (time >= 4 and time * rows >= 32) or weight_bytes < 2**16


def is_worth_hoisting(equation: Equation, rows: int) -> bool:
    """Whether to take a product of the inputs for all steps at once, before the loop.

    A few rows use each weight too seldom to keep the multipliers busy, unless the weights stay
    in the first cache. For more, writing the results and reading them back costs more.
    """
    return rows < _FEW_ROWS and _weight_bytes(equation) > 2**14


def _weight_bytes(equation: Equation) -> int:
    sizes = (v.aval.size * v.aval.dtype.itemsize for v in equation.original.invars)
    return max(sizes) if equation.name == "dot_general" else 0


def _widest(height: int, machine: Machine) -> int:
    """The most vectors for which the sums, the weights and one factor all stay in registers."""
    return min(_IN_FLIGHT, (machine.registers - 1) // (height + (height > 1)))


def _tile_cycles(height: int, vectors: int) -> float:
    """For one depth: the limits of the multipliers, of loads, and of the second cache."""
    return max(height * vectors / 2, (height + vectors) / 2, 2 * vectors) + 0.25


def _instructions(equation: Equation, machine: Machine) -> int:
    """Roughly how many vector instructions a row spends on an equation."""
    if equation.name == "dot_general":
        return -(-multiplications(equation) // machine.lanes)
    return 4 * -(-sum(v.aval.size for v in variables(equation.outputs)) // machine.lanes)
