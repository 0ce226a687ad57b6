"""A program as LLVM IR: the whole loop over time, for a block of rows."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from nnjax._kernel.cpu import runtime
from nnjax._kernel.cpu.addressing import Block
from nnjax._kernel.cpu.panels import write_packing
from nnjax._kernel.cpu.product import write_product
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.cpu.team import Team, share_function
from nnjax._kernel.llvm.instructions import Lanes, Vector
from nnjax._kernel.llvm.ir import Index, Writer
from nnjax._kernel.program.memory import Shape, View, merged_axes
from nnjax._kernel.program.stages import Map, Operand, Operation, Product, Reduce, Stage
from nnjax._kernel.program.translation import Program

Axis = tuple[int, Shape]  # a size, and a stride for each of several views


def generate(program: Program, schedule: Schedule) -> str:
    """The text holds no number of steps or of rows, no direction and no layout."""
    w = Writer()
    if not schedule.team:
        block = Block(w, program, "%thread", "%block", schedule.masked)
        _write_start(block, program, schedule)
        _write_loop(block, program, schedule, {})
        return w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()
    shared = [
        s for s in program.stages if isinstance(s, Product) and schedule.is_shared(s.weight_bytes)
    ]
    share = share_function(w, shared, program, schedule)
    team = Team(Block(w, program, 0, 0, schedule.masked), schedule)
    _write_start(team.block, program, schedule)
    with w.only_if(w("icmp eq i64 %block, 0")):
        leads = {stage: functools.partial(team.lead, i) for i, stage in enumerate(shared)}
        _write_loop(team.block, program, schedule, leads)
        team.finish()
    with w.only_if(w("icmp ne i64 %block, 0")):
        team.help()
    return share + w.function(runtime.BLOCK) + runtime.TEXT + w.declarations()


def _write_start(block: Block, program: Program, schedule: Schedule) -> None:
    w = block.w
    with w.only_if(w("icmp eq i64 %block, 0")):
        positions = w.linear((block.sizes.rows, block.sizes.steps))
        for index, size in program.step_bytes.items():
            runtime.ask_for_huge_pages(w, block.pointers[index], w.linear((positions, size)))
    write_packing(block, program.packs, schedule.machine)


def _write_loop(
    block: Block,
    program: Program,
    schedule: Schedule,
    leads: Mapping[Product, Callable[[], None]],
) -> None:
    """`leads` writes the products that a team shares."""
    w = block.w

    def write(stages: Sequence[Stage]) -> None:
        for stage in stages:
            if isinstance(stage, Map | Reduce):
                for row in block.each_row():
                    _write_row(block, stage, row, schedule.machine.lanes)
            elif stage in leads:
                leads[stage]()
            else:
                write_product(block, stage, schedule, 0, stage.panels)

    write(program.first)
    for step in w.range(block.sizes.steps):
        block.time = w.linear((block.sizes.first_step, 1), (step, block.sizes.direction))
        if schedule.masked:
            block.included = _list_included_rows(block, program, schedule)
        write(program.stages)
    block.included = None
    write(program.last)


def _list_included_rows(block: Block, program: Program, schedule: Schedule) -> Index:
    """Also writes the ys of the others. Returns the list's length."""
    w = block.w
    assert block.mask is not None
    count = w.slot("i64", 0)
    for row in w.range(block.rows):
        flag = w(f"load i8, ptr {w.at(block.mask, (block.position(row), 1))}")
        with w.only_if(w(f"icmp ne i8 {flag}, 0")):
            w.do(f"store i64 {row}, ptr {block.own(count.get())}")
            count.set(w.linear((count.get(), 1), (1, 1)))
        with w.only_if(w(f"icmp eq i8 {flag}, 0")):
            for stage in program.excluded:
                assert isinstance(stage, Map)
                _write_row(block, stage, row, schedule.machine.lanes)
    return count.get()


def _write_row(block: Block, stage: Map | Reduce, row: Index, size: int) -> None:
    if isinstance(stage, Map):
        _write_map(block, stage, row, size)
    else:
        _write_reduce(block, stage, row, size)


def _write_map(block: Block, stage: Map, row: Index, size: int) -> None:
    w, views = block.w, stage.views()
    if 0 in stage.shape or not stage.stores:
        return
    *outer, inner = merged_axes(stage.shape, [view.strides for view in views]) or [_single(views)]
    starts = [block.start(view, row) for view in views]
    for pointers in _walk(w, views, starts, outer):
        for first, count in w.chunks(inner[0], size):
            places = zip(_advanced(w, views, pointers, inner, first), inner[1], strict=True)
            _write_operations(block, Lanes(w, count), stage, dict(zip(views, places, strict=True)))


def _write_operations(
    block: Block, lanes: Lanes, stage: Map, places: dict[View, tuple[str, int]]
) -> None:
    values: dict[Operation | View, Vector] = {}

    def read(operand: Operand) -> Vector:
        if not isinstance(operand, Operation | View):
            return lanes.constant(operand, operand.dtype)
        if isinstance(operand, View) and operand not in values:
            pointer, stride = places[operand]
            values[operand] = lanes.load(pointer, operand.dtype, stride)
        return values[operand]

    for operation in stage.operations:
        name, params, operands = operation.name, operation.params, map(read, operation.operands)
        if name == "gather":
            table = params["table"]
            values[operation] = lanes.look_up(block.start(table, 0), table, *operands)
        else:
            values[operation] = lanes.apply(name, operation.dtype, *operands, params=params)
    for target, value in [(target, read(operand)) for target, operand in stage.stores]:
        lanes.store(value, *places[target])


def _write_reduce(block: Block, stage: Reduce, row: Index, size: int) -> None:
    """The lanes run along the kept axes if those are contiguous, else along the reduced ones."""
    w, source, dtype = block.w, stage.source, stage.source.dtype
    views, rank = [source, stage.target], len(stage.target.shape)
    kept = merged_axes(stage.target.shape, [source.strides[:rank], stage.target.strides])
    *outer, inner = kept or [_single(views)]
    reduced = merged_axes(source.shape[rank:], [source.strides[rank:]])
    length, (stride,) = reduced[-1]
    across = bool(kept) and (inner[1][0] == 1 or length <= 4)

    def fold(lanes: Lanes, terms: Iterator[Vector]) -> Vector:
        total = w.slot(lanes.type(dtype), lanes.constant(stage.identity, dtype).name)
        for term in terms:
            total.set(lanes.apply(stage.name, dtype, Vector(total.get(), dtype), term).name)
        return Vector(total.get(), dtype)

    def padded_chunks(start: str, width: int) -> Iterator[Vector]:
        for pointers in _walk(w, [source], [start], reduced[:-1]):
            for first, count in w.chunks(length, width):
                lanes, (pointer,) = (
                    Lanes(w, count),
                    _advanced(w, [source], pointers, reduced[-1], first),
                )
                order = [min(i, count) for i in range(width)]
                filler = lanes.constant(stage.identity, dtype)
                yield lanes.shuffle(lanes.load(pointer, dtype, stride), order, filler)

    for pointers in _walk(w, views, [block.start(view, row) for view in views], outer):
        for first, count in w.chunks(inner[0], size if across else 1):
            start, target = _advanced(w, views, pointers, inner, first)
            lanes = Lanes(w, count)
            if across:
                places = _walk(w, [source], [start], reduced)
                result = fold(lanes, (lanes.load(p, dtype, inner[1][0]) for (p,) in places))
            else:
                width = min(size, 1 << (length - 1).bit_length())
                result = fold(Lanes(w, width), padded_chunks(start, width))
                while width := width // 2:
                    whole = Lanes(w, 2 * width)
                    halves = (whole.shuffle(result, range(i, i + width)) for i in (0, width))
                    result = Lanes(w, width).apply(stage.name, dtype, *halves)
            lanes.store(result, target, inner[1][1])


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
