"""Maps and reductions for one row, as loops over vectors."""

from collections.abc import Callable, Iterator, Sequence

from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.llvm.operations import write_operations
from nnjax._kernel.program.memory import Shape, View, merged_axes
from nnjax._kernel.program.stages import Map, Operand, Operation, Reduce

Axis = tuple[int, Shape]  # a size, and a stride for each of several views

# A long reduction of few operations keeps so many vectors of totals, since each addition must
# wait for the one before it.
_TOTALS = 4


def write_map(block: Block, stage: Map, row: Index) -> None:
    w, views = block.w, list(dict.fromkeys(stage.loads() + stage.writes()))
    *outer, inner = merged_axes(stage.shape, [view.strides for view in views]) or [_single(views)]
    for pointers in _walk(w, views, [block.start(view, row) for view in views], outer):
        for first, count in w.chunks(inner[0], block.layout.schedule.machine.lanes):
            lanes, places = Lanes(w, count), _places(w, views, pointers, inner, first)
            read = _computed(block, row, lanes, stage.operations, places)
            for target, value in [(target, read(operand)) for target, operand in stage.stores]:
                lanes.store(value, *places[target])


def write_reduce(block: Block, stage: Reduce, row: Index) -> None:
    """The lanes run along the kept axes or along the reduced ones, whichever needs fewer loads."""
    if 0 in stage.target.shape:
        return
    w, loads, dtype, rank = block.w, stage.loads(), stage.target.dtype, len(stage.target.shape)
    views, size = [*loads, stage.target], block.layout.schedule.machine.lanes
    kept = merged_axes(stage.target.shape, [view.strides[:rank] for view in views])
    *outer, inner = kept or [_single(views)]
    reduced = merged_axes(stage.shape[rank:], [view.strides[rank:] for view in loads])
    length, strides = reduced[-1]
    across = bool(kept) and (
        length <= 4 or _cost(inner[1][:-1], inner[0], size) <= _cost(strides, length, size)
    )
    extent = inner[0] if across else length // 2
    if len(stage.operations) <= 4 < length and extent >= _TOTALS * size:
        size *= _TOTALS

    def term(lanes: Lanes, places: dict[View, tuple[str, int]]) -> Vector:
        return _computed(block, row, lanes, stage.operations, places)(stage.term)

    def fold(lanes: Lanes, terms: Iterator[Vector]) -> Vector:
        total = w.slot(lanes.type(dtype), lanes.constant(stage.identity, dtype).name)
        for term in terms:
            total.set(lanes.apply(stage.name, dtype, Vector(total.get(), dtype), term).name)
        return Vector(total.get(), dtype)

    def side_by_side(lanes: Lanes, starts: list[str]) -> Iterator[Vector]:
        for pointers in _walk(w, loads, starts, reduced):
            yield term(lanes, dict(zip(loads, zip(pointers, inner[1], strict=False), strict=True)))

    def padded_chunks(starts: list[str], width: int) -> Iterator[Vector]:
        for pointers in _walk(w, loads, starts, reduced[:-1]):
            for first, count in w.chunks(length, width):
                lanes = Lanes(w, count)
                part = term(lanes, _places(w, loads, pointers, reduced[-1], first))
                order = [min(i, count) for i in range(width)]
                yield lanes.shuffle(part, order, lanes.constant(stage.identity, dtype))

    for pointers in _walk(w, views, [block.start(view, row) for view in views], outer):
        for first, count in w.chunks(inner[0], size if across else 1):
            *starts, target = _advanced(w, views, pointers, inner, first)
            lanes = Lanes(w, count)
            if across:
                result = fold(lanes, side_by_side(lanes, starts))
            else:
                width = min(size, 1 << (length - 1).bit_length())
                result = fold(Lanes(w, width), padded_chunks(starts, width))
                while width := width // 2:
                    whole = Lanes(w, 2 * width)
                    halves = (whole.shuffle(result, range(i, i + width)) for i in (0, width))
                    result = Lanes(w, width).apply(stage.name, dtype, *halves)
            lanes.store(result, target, inner[1][-1])


def _cost(strides: Shape, length: int, lanes: int) -> float:
    """Loads for each element, if the lanes run along an axis with these strides and this length."""
    vectors = -(-length // lanes) / length
    return sum(vectors if stride in (0, 1) else 1 for stride in strides)


def _computed(
    block: Block,
    row: Index,
    lanes: Lanes,
    operations: Sequence[Operation],
    places: dict[View, tuple[str, int]],
) -> Callable[[Operand], Vector]:
    """Writes the operations. Returns a function that gives any operand as a vector."""

    def load(view: View) -> Vector:
        pointer, stride = places[view]
        return lanes.load(pointer, view.dtype, stride)

    return write_operations(lanes, operations, load, lambda table: block.start(table, row))


def _single(views: Sequence[View]) -> Axis:
    return 1, (1,) * len(views)


def _walk(
    w: Writer, views: Sequence[View], pointers: list[str], axes: Sequence[Axis]
) -> Iterator[list[str]]:
    """Nested loops over the axes, with a pointer into each view."""
    if not axes:
        yield pointers
        return
    for index in w.range(axes[0][0]):
        yield from _walk(w, views, _advanced(w, views, pointers, axes[0], index), axes[1:])


def _advanced(
    w: Writer, views: Sequence[View], pointers: Sequence[str], axis: Axis, index: Index
) -> list[str]:
    steps = zip(views, pointers, axis[1], strict=True)
    return [w.at(pointer, (index, stride * view.dtype.itemsize)) for view, pointer, stride in steps]


def _places(
    w: Writer, views: Sequence[View], pointers: Sequence[str], axis: Axis, index: Index
) -> dict[View, tuple[str, int]]:
    """For each view, where a vector along the axis starts, and its stride."""
    starts = _advanced(w, views, pointers, axis, index)
    return dict(zip(views, zip(starts, axis[1], strict=True), strict=True))
