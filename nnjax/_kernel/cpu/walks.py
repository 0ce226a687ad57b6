"""Writes the loops that walk several views at once, for maps and reductions, and their loads."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.llvm.operations import write_operations
from nnjax._kernel.program.memory import Shape, View, merged_axes
from nnjax._kernel.program.stages import Operand, Operation

Places = dict[View, str]  # an address in each view

# A stage of fewer elements than this gains too little from unrolling to be worth the code.
WORTH_UNROLLING = 256


class Axis(NamedTuple):
    """One loop of a walk: its length, and each view's stride along it."""

    size: int
    strides: dict[View, int]  # a view that is missing stays where it is

    def cost(self, lanes: int, instructions: int) -> float:
        """Estimates the instructions for each element, if this is the vectorized axis.

        `instructions` counts the arithmetic for one vector. A strided access goes lane by lane.
        """
        vectors = -(-self.size // lanes) / self.size
        moves = (vectors if stride in (0, 1) else 1.5 for stride in self.strides.values())
        return sum(moves) + instructions * vectors

    @property
    def is_dense(self) -> bool:
        return all(stride in (0, 1) for stride in self.strides.values())


NO_AXIS = Axis(1, {})


def axes_of(shape: Shape, views: Sequence[View], first: int = 0) -> list[Axis]:
    """Returns the fewest loops that cover `shape`, which is the views' axes from `first` on."""
    merged = merged_axes(shape, [view.strides[first:] for view in views])
    return [Axis(size, dict(zip(views, strides, strict=True))) for size, strides in merged]


def without(axes: Sequence[Axis], *chosen: Axis) -> list[Axis]:
    return [axis for axis in axes if not any(axis is other for other in chosen)]


def moved(w: Writer, places: Places, *steps: tuple[Axis, Index]) -> Places:
    """Returns the addresses advanced by each `(axis, count)` of `steps`."""

    def place(view: View) -> str:
        size = view.dtype.itemsize
        return w.at(places[view], *((i, axis.strides.get(view, 0) * size) for axis, i in steps))

    return {view: place(view) for view in places}


def walk(w: Writer, places: Places, axes: Sequence[Axis]) -> Iterator[Places]:
    """Writes nested loops over the axes, and yields the addresses inside the innermost."""
    if not axes:
        yield places
        return
    for index in w.range(axes[0].size):
        yield from walk(w, moved(w, places, (axes[0], index)), axes[1:])


class Reader:
    """Computes vectors of `count` lanes along one axis, at or near `places`.

    It loads each vector only once, so the results in a tile share their loads.
    """

    def __init__(self, block: Block, row: Index, places: Places, along: Axis, count: int) -> None:
        self._block, self._row, self._places, self._along = block, row, places, along
        self.lanes = Lanes(block.w, count)
        self._loaded: dict[tuple[View, int], Vector] = {}

    def computed(
        self, operations: Sequence[Operation], *steps: tuple[Axis, int]
    ) -> Callable[[Operand], Vector]:
        """Writes the operations, and returns a function that gives any operand as a vector.

        Their views are read at `places`, advanced by each `(axis, count)` of `steps`.
        """

        def load(view: View) -> Vector:
            offset = sum(i * axis.strides.get(view, 0) for axis, i in steps)
            if (view, offset) not in self._loaded:
                place = self.lanes.w.at(self._places[view], (offset, view.dtype.itemsize))
                stride = self._along.strides.get(view, 1)
                self._loaded[view, offset] = self.lanes.load(place, view.dtype, stride)
            return self._loaded[view, offset]

        def start(table: View) -> str:
            return self._block.start(table, self._row)

        return write_operations(self.lanes, operations, load, start)
