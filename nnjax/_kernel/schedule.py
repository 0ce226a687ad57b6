"""The choice of threads, blocks of rows and register tiles, from the sizes and the CPU."""

import dataclasses
import math
from collections.abc import Sequence

from nnjax._base.equations import Equation
from nnjax._kernel.machine import Machine, cores
from nnjax._kernel.step import Step, variables

# Vector instructions that take about as long as waking a thread, ten times over.
_WORTH_A_THREAD = 2**18
# A block's rows share each pass over the weights. More than this gain nothing, and their
# sums would leave the cache.
_MOST_ROWS = 48
_TALLEST = 8  # a tile needs a general register for each of its rows
_IN_FLIGHT = 8  # sums that keep two multipliers of four cycles' latency busy


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each thread takes a block of rows through all the steps, then takes another."""

    machine: Machine
    threads: int
    block: int  # rows
    height: int  # rows in a product's tile of sums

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
    threads = max(1, min(cores(), rows, work // _WORTH_A_THREAD))
    blocks = threads * max(1, -(-rows // (threads * _MOST_ROWS)))
    block = max(1, -(-rows // blocks))

    def cost(height: int) -> float:
        vectors = _widest(height, machine)
        return -(-block // height) * _tile_cycles(height, vectors) / vectors

    return Schedule(machine, threads, block, min(range(1, _TALLEST + 1), key=cost))


def is_worth_hoisting(equation: Equation, rows: int) -> bool:
    """Whether to take a product of the inputs for all steps at once, before the loop.

    A few rows use each weight too seldom to keep the multipliers busy, unless the weights stay
    in the first cache. For more, writing the results and reading them back costs more.
    """
    sizes = (v.aval.size * v.aval.dtype.itemsize for v in equation.original.invars)
    return equation.name == "dot_general" and rows < 4 and max(sizes) > 2**14


def _widest(height: int, machine: Machine) -> int:
    """The most vectors for which the sums, the weights and one factor all stay in registers."""
    return min(_IN_FLIGHT, (machine.registers - 1) // (height + (height > 1)))


def _tile_cycles(height: int, vectors: int) -> float:
    """For one depth: the limits of the multipliers, of loads, and of the second cache."""
    return max(height * vectors / 2, (height + vectors) / 2, 2 * vectors) + 0.25


def _instructions(equation: Equation, machine: Machine) -> int:
    """Roughly how many vector instructions a row spends on an equation."""
    count = sum(v.aval.size for v in variables(equation.outputs))
    if equation.name == "dot_general":
        summed: Sequence[int] = equation.original.params["dimension_numbers"][0][0]
        count *= math.prod(equation.original.invars[0].aval.shape[axis] for axis in summed)
    return (1 if equation.name == "dot_general" else 4) * -(-count // machine.lanes)
