"""Vectorizes a program across a group of rows, which become an extra axis of each stage.

A row of a few numbers cannot fill a vector register, but a group of rows can. The rows of a group
must run the same stages, so control flow becomes predication: every row runs every branch, and
keeps only the results of the branch that it would have taken.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnjax._kernel.program.memory import Buffer, Shift, View
from nnjax._kernel.program.stages import (
    Branch,
    Map,
    Operand,
    Operation,
    Product,
    Program,
    Reduce,
    Region,
    Stage,
    While,
    touches,
    walk,
    with_views,
)
from nnjax._kernel.program.values import Values

_BOOL = np.dtype(bool)


def in_lockstep(program: Program, mask: View | None) -> Program | None:
    """Returns an equivalent program with no mask, branch or product, for `for_group`.

    Returns None if a product cannot become a reduction, or if the rows would read at different
    addresses, through a per-row shift or a per-row table.
    """
    program = program.with_stages(_as_reductions)
    everywhere = touches(program.whole())
    program = program._replace(step=_guarded(program.step, mask, everywhere), excluded=[])
    stages = list(walk(program.whole()))
    if any(isinstance(stage, Product) for stage in stages):
        return None
    differing = _differing(stages)
    indices = {b for s in stages for view in s.reads() + s.writes() for b in view.indices}
    tables = (o.table for s in stages if isinstance(s, Map | Reduce) for o in s.operations)
    is_same = all(table.buffer.kind == "shared" for table in tables if table)
    return program if is_same and differing.isdisjoint(indices) else None


def for_group(program: Program, size: int, row_stride: int) -> Program:
    """Returns the program for `size` rows at once, given one that `in_lockstep` returned.

    In the scratch the rows are interleaved, so they are contiguous. In a "step" buffer, one row of
    the group is `row_stride` times the buffer's size after the one before.
    """
    wider = functools.cache(lambda buffer: dataclasses.replace(buffer, size=buffer.size * size))

    def widened(view: View, axis: int) -> View:
        buffer = view.buffer
        scale = size if buffer.kind == "scratch" else 1
        apart = {"scratch": 1, "shared": 0, "row": buffer.size, "step": buffer.size * row_stride}
        axes = [(n, stride * scale) for n, stride in zip(view.shape, view.strides, strict=True)]
        axes.insert(axis, (size, apart[buffer.kind]))
        shifts = tuple(Shift(wider(steps), stride * scale) for steps, stride in view.shifts)
        buffer = wider(buffer) if buffer.kind == "scratch" else buffer
        return View(buffer, (), (), view.offset * scale, shifts).with_axes(axes)

    def grouped(stage: Stage) -> Stage:
        if isinstance(stage, Map | Reduce):
            axis = len(stage.shape if isinstance(stage, Map) else stage.target.shape)
            shape = *stage.shape[:axis], size, *stage.shape[axis:]
            copy = with_views(stage, lambda view: widened(view, axis), shape)
            for operation in copy.operations:
                if table := operation.table:
                    shifts = tuple(Shift(wider(steps), n) for steps, n in table.shifts)
                    operation.table = dataclasses.replace(table, shifts=shifts)
            return copy
        assert isinstance(stage, Region)
        bodies = [[*map(grouped, body)] for body in stage.bodies]
        if not isinstance(stage, While):
            return dataclasses.replace(stage, bodies=bodies)
        flag = View.new("scratch", (), _BOOL)  # the group loops for as long as any row does
        bodies[0].append(Reduce("or", (size,), [], widened(stage.flag, 0), flag))
        return While(bodies, flag)

    return Program(program.inputs, program.results, *([*map(grouped, b)] for b in program[2:]))


def _as_reductions(stage: Stage) -> list[Stage]:
    """Rewrites a `Product` as multiplications and reductions. Other stages are kept.

    So is a product that has a `layer`, mixes dtypes, or has a matrix that would need a copy.
    """
    if not isinstance(stage, Product) or stage.layer:
        return [stage]
    values = Values()
    dtype = stage.target.dtype
    groups, _, columns = stage.target.shape
    total: Operand | None = stage.addend
    for vector, matrix, (batch, summed, free) in stage.terms:
        shape = *stage.target.shape, vector.shape[2]
        arranged = matrix.transposed([*batch, *free, *summed]).reshaped((groups, columns, shape[3]))
        if arranged is None or not vector.dtype == matrix.dtype == dtype:
            return [stage]
        factors = vector.broadcast(shape, (0, 1, 3)), arranged.broadcast(shape, (0, 2, 3))
        sums = values.reduce("add", values.apply("mul", shape, dtype, *factors), shape, [3])
        total = sums if total is None else values.apply("add", sums.shape, dtype, total, sums)
    assert total is not None
    values.store(total, stage.target)
    return values.finished()


def _guarded(
    stages: Sequence[Stage], flag: View | None, everywhere: Counter[Buffer]
) -> list[Stage]:
    """Predicates the stages: where `flag` is False, they change nothing that others read.

    `everywhere` counts the uses of each buffer in the whole program. That tells which buffers are
    private to these stages, and so need no guard.
    """
    inside = touches(stages)
    seen = {b for b in inside if b.kind != "scratch" or inside[b] < everywhere[b]}

    def guarded(stage: Stage) -> list[Stage]:
        match stage:
            case Map() if flag:
                return [_blended(stage, flag, seen)]
            case Branch():
                found: list[Stage] = []
                for i, body in enumerate(stage.bodies):
                    taken = _is_taken(stage, i, flag)
                    found += [taken, *_guarded(body, taken.stores[0][0], everywhere)]
                return found
            case While():
                going = View.new("scratch", (), _BOOL)
                start = Map((), [], [(going, flag or np.array(True))])
                still = Operation("and", {}, _BOOL, [going, stage.flag.squeezed()])
                test, body = (_guarded(body, going, everywhere) for body in stage.bodies)
                return [start, While([[*test, Map((), [still], [(going, still)])], body], going)]
            case Region():
                bodies = [[new for old in body for new in guarded(old)] for body in stage.bodies]
                return [dataclasses.replace(stage, bodies=bodies)]
        return [stage]

    return [new for stage in stages for new in guarded(stage)]


def _is_taken(branch: Branch, number: int, flag: View | None) -> Map:
    """Returns a map that stores whether a row runs the body `number` of the branch.

    The last body also takes any index that is out of range.
    """
    index = branch.index.squeezed()
    last = len(branch.bodies) - 1
    unsigned = Operation("convert_element_type", {}, np.dtype(np.uint32), [index])
    name = "ge" if number == last else "eq"
    chosen = Operation(name, {}, _BOOL, [unsigned, np.array(number, np.uint32)])
    taken = Operation("and", {}, _BOOL, [chosen, flag or np.array(True)])
    return Map((), [unsigned, chosen, taken], [(View.new("scratch", (), _BOOL), taken)])


def _blended(stage: Map, flag: View, seen: set[Buffer]) -> Map:
    """Returns the map with its stores to the `seen` buffers guarded by `flag`.

    Where the flag is False, a scratch buffer keeps its value, and a y becomes zero.
    """
    operations, stores = list(stage.operations), []
    for target, value in stage.stores:
        if target.buffer in seen:
            old = target if target.buffer.kind == "scratch" else np.zeros((), target.dtype)
            operands = [flag.broadcast(stage.shape, ()), old, value]
            operations.append(value := Operation("select_n", {}, target.dtype, operands))
        stores.append((target, value))
    return Map(stage.shape, operations, stores)


def _differing(stages: Sequence[Stage]) -> set[Buffer]:
    """Returns the buffers that the stages fill with values that may differ between rows."""
    found: set[Buffer] = set()
    computed: set[Operation] = set()

    def differs(o: Operand | None) -> bool:
        if isinstance(o, View):
            return o.buffer in found or o.buffer.kind in ("row", "step")
        return isinstance(o, Operation) and o in computed

    size = -1
    while size < len(found):  # to a fixed point, since a loop feeds values back to earlier stages
        size = len(found)
        for stage in (stage for stage in stages if isinstance(stage, Map | Reduce)):
            computed.update(o for o in stage.operations if any(map(differs, o.operands)))
            stores = stage.stores if isinstance(stage, Map) else [(stage.target, stage.term)]
            found.update(target.buffer for target, value in stores if differs(value))
    return found
