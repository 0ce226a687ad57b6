"""Loop fusion: collects operations and stores into as few stages as their dependencies allow.

Each element-wise operation joins the earliest `Map` of its shape that comes after its inputs. An
operation's result is stored only if another stage reads it.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nnjax._jaxpr.dead_code import live_nodes
from nnjax._kernel.program.memory import Buffer, Shape, View, squeezed
from nnjax._kernel.program.stages import Map, Operand, Operation, Reduce, Stage, walk

# Work on more elements than this is not moved ahead of earlier work that is as large. Its result
# would occupy the scratch for longer.
LARGE = 4096
# An operation on fewer elements than this is not moved to its reader's map, since storing its
# result costs next to nothing.
_WORTH_MOVING = 256
# A compiler's time for one loop grows faster than the number of operations in it.
_MOST_OPERATIONS = 256


class Builder:
    """Builds one list of stages. Each piece of work goes in the earliest stage that can take it."""

    def __init__(self, large: int = LARGE) -> None:
        self._large = large
        self._stages: list[Stage] = []
        # The position of the map that computes each operation.
        self._maps: dict[Operation, int] = {}
        self._homes: dict[Operation, View] = {}  # where each stored operation is stored
        self._reused: set[Operation] = set()  # operations that must not be moved or recomputed
        self._ready: dict[Buffer, int] = defaultdict(int)  # the first stage that may read it
        # For each buffer, the position of each stage that reads it. A map that reads it element by
        # element also records the view.
        self._readers: dict[Buffer, list[tuple[int, View | None]]] = defaultdict(list)
        self._latest_large = 0  # the position of the last stage with large work

    def compute(self, operation: Operation, shape: Shape) -> Operation:
        """Adds the operation to a map of this shape, and returns the copy that is in the map."""
        tables = [operation.table] if operation.table else []
        operands = operation.operands
        earliest = max(self._after(tables), self._in_order(shape))
        position, stage = self._join(shape, operands, earliest)
        if math.prod(shape) >= _WORTH_MOVING:
            given = dict.fromkeys(o for o in operands if isinstance(o, Operation))
            pulled = {
                id(o): self._pulled(o, position, stage) for o in given if self._maps[o] < position
            }
            operands = [pulled.get(id(o), o) for o in operands]
        operands = [self._loaded(operand, position) for operand in operands]
        self._note_readers(position, tables)
        stage.operations.append(operation := dataclasses.replace(operation, operands=operands))
        self._maps[operation] = position
        return operation

    def mark_reused(self, operation: Operation) -> None:
        """Records that the operation has several readers, so that none of them recomputes it."""
        self._reused.add(operation)

    def forget(self, buffer: Buffer) -> None:
        """Records that the buffer is about to be overwritten.

        It stops counting as the stored copy of any operation, and operations that read it are not
        recomputed in a later stage, where they would see the new contents.
        """
        self._homes = {o: home for o, home in self._homes.items() if home.buffer is not buffer}
        for operation in self._maps:
            views = (v for v in (*operation.operands, operation.table) if isinstance(v, View))
            if any(view.buffer is buffer for view in views):
                self.mark_reused(operation)

    def store(self, value: Operand, target: View, *, overwrite: bool = False) -> None:
        """Stores a value. With `overwrite`, the store follows all earlier uses of the buffer."""
        target = target.squeezed()
        earliest = [self._ready[index] for index in target.indices]
        if overwrite:
            self.forget(target.buffer)
            # A map may replace the very elements that it has just loaded.
            readers = self._readers[target.buffer]
            earliest += [self._ready[target.buffer], *(i + (view != target) for i, view in readers)]
        # An operation is stored as early as possible, or it would need a temporary buffer.
        if not isinstance(value, Operation):
            earliest.append(self._in_order(target.shape))
        position, stage = self._join(target.shape, [value], max(earliest, default=0))
        stage.stores.append((target, self._loaded(value, position)))
        self._ready[target.buffer] = max(self._ready[target.buffer], position + 1)
        for index in target.indices:
            self._readers[index].append((position, None))

    def copy(self, operand: Operand, shape: Sequence[int]) -> View:
        """Stores the operand in a new scratch buffer, and returns a view of that."""
        self.store(operand, copy := View.new("scratch", shape, operand.dtype))
        return copy

    def in_memory(self, operation: Operation) -> View:
        """Returns a view of the operation's result, adding a store to its map the first time."""
        if operation not in self._homes:
            stage = self._map_of(operation)
            self._homes[operation] = home = View.new("scratch", stage.shape, operation.dtype)
            stage.stores.append((home, operation))
            self._ready[home.buffer] = self._maps[operation] + 1
        return self._homes[operation]

    def reduce(self, name: str, term: Operand, shape: Shape, axes: Sequence[int]) -> View:
        """Adds a reduction of `term` over `axes`, and returns a view of its result.

        The operations that only the reduction needs are computed inside its loop.
        """
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        order = [*kept, *axes]
        long_axes = [axis for axis, n in enumerate(shape) if n != 1]
        copies: dict[Operation, Operation] = {}

        def arranged(operand: Operand) -> Operand:
            if isinstance(operand, Operation):
                if operand in copies:
                    return copies[operand]
                operand = self.in_memory(operand)
            if isinstance(operand, View):
                return operand.squeezed().broadcast(shape, long_axes).transposed(order)
            return operand

        if isinstance(term, Operation):
            for o in self._used_only_for(term):
                copies[o] = dataclasses.replace(o, operands=[*map(arranged, o.operands)])
        target = View.new("scratch", [shape[axis] for axis in kept], term.dtype)
        whole = tuple(shape[axis] for axis in order)
        self.append(Reduce(name, whole, [*copies.values()], arranged(term), target))
        return target

    def append(self, stage: Stage) -> None:
        """Adds a complete stage after all the others. No later work is fused into it."""
        position = len(self._stages)
        self._stages.append(stage)
        for inner in walk([stage]):
            self._note_readers(position, inner.reads())
            for view in inner.writes():
                self._ready[view.buffer] = position + 1
                if view.buffer.size > self._large:
                    self._latest_large = position

    def finished(self) -> list[Stage]:
        """Returns the stages, without dead operations and empty maps.

        An operation is left dead when a reduction or a later map has taken over a copy of it.
        """

        def operations(operands: Iterable[Operand]) -> set[Operation]:
            return {operand for operand in operands if isinstance(operand, Operation)}

        for stage in self._stages:
            if isinstance(stage, Map):
                stored = operations(value for _, value in stage.stores)
                stage.operations = live_nodes(
                    stage.operations, stored, lambda o: [o], lambda o: operations(o.operands)
                )
        return [
            s for s in self._stages if not isinstance(s, Map) or (s.stores and 0 not in s.shape)
        ]

    def _used_only_for(self, last: Operation) -> list[Operation]:
        """Returns `last` and the operations of its map that only it needs, in order.

        The list is empty if `last` itself has several readers.
        """

        def single(operands: Iterable[Operand]) -> set[Operation]:
            return {o for o in operands if isinstance(o, Operation) and o not in self._reused}

        among = self._map_of(last).operations
        return live_nodes(among, single([last]), lambda o: [o], lambda o: single(o.operands))

    def _pulled(self, last: Operation, position: int, stage: Map) -> Operand:
        """Moves `last` from an earlier map into `stage`, if that saves a store.

        Returns the operation to read: the copy in `stage`, or `last` if it has not moved.
        """
        moving = self._used_only_for(last)
        read = (o for operation in moving for o in operation.operands if isinstance(o, Operation))
        is_free = all(o in moving or o in self._homes for o in read)
        fits = len(stage.operations) + len(moving) < _MOST_OPERATIONS
        if not (moving and is_free and fits) or any(o in self._homes or o.table for o in moving):
            return last
        copies: dict[Operation, Operation] = {}
        for operation in moving:
            operands = (
                copies.get(o, o) if isinstance(o, Operation) else o for o in operation.operands
            )
            copy = dataclasses.replace(
                operation, operands=[self._loaded(o, position) for o in operands]
            )
            copies[operation], self._maps[copy] = copy, position
            stage.operations.append(copy)
        return copies[last]

    def _loaded(self, operand: Operand, position: int) -> Operand:
        """Returns the operand as the map at `position` reads it, and records the read.

        An operation of another map is read through memory.
        """
        if isinstance(operand, Operation) and self._maps[operand] != position:
            operand = self.in_memory(operand)
        if isinstance(operand, View):
            self._note_readers(position, [operand := operand.squeezed()], walks=True)
        return operand

    def _map_of(self, operation: Operation) -> Map:
        stage = self._stages[self._maps[operation]]
        assert isinstance(stage, Map)
        return stage

    def _after(self, views: Iterable[View]) -> int:
        """Returns the position of the first stage that may read all these views."""
        buffers = (buffer for view in views for buffer in (view.buffer, *view.indices))
        return max(map(self._ready.__getitem__, buffers), default=0)

    def _note_readers(self, position: int, views: Iterable[View], *, walks: bool = False) -> None:
        for view in views:
            self._readers[view.buffer].append((position, view if walks else None))
            for index in view.indices:
                self._readers[index].append((position, None))

    def _join(self, shape: Shape, operands: Sequence[Operand], earliest: int) -> tuple[int, Map]:
        """Returns the position of the first map that can take this work, and the map.

        The map has this shape, is no earlier than `earliest`, and can read the operands. A new one
        is added if there is none.
        """
        shape = squeezed(shape)
        position = max(
            earliest,
            self._after(operand for operand in operands if isinstance(operand, View)),
            *(self._maps[operand] for operand in operands if isinstance(operand, Operation)),
        )
        while True:
            if position == len(self._stages):
                self._stages.append(Map(shape))
            stage = self._stages[position]
            if isinstance(stage, Map) and _can_take(stage, shape):
                break
            position += 1
        if math.prod(shape) > self._large:
            self._latest_large = max(self._latest_large, position)
        return position, stage

    def _in_order(self, shape: Shape) -> int:
        """Returns the first position that work of this shape may take: see `LARGE`."""
        return self._latest_large if math.prod(shape) > self._large else 0


def _can_take(stage: Map, shape: Shape) -> bool:
    return stage.shape == shape and len(stage.operations) < _MOST_OPERATIONS
