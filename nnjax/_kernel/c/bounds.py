"""Range analysis: finds the lowest and the highest integer that each buffer can hold.

It makes one pass over the stages, in order. The bounds of each stage's results follow from those of
the buffers that it loads.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.c.constants import Constants
from nnjax._kernel.c.instructions import Arithmetic
from nnjax._kernel.c.scalars import Scalar
from nnjax._kernel.c.schedule import Sums, Tiled
from nnjax._kernel.c.types import FLOATS, INT32, INT64, Bounds, as_bits
from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import Map, Operand, Operation, Reduce, Stage, walk


class Entry(NamedTuple):
    """The `Scalar.source` of a table look-up. The source of any other load is its view."""

    table: View


class Body(Arithmetic):
    """The body of one stage's loop, as a graph of scalars."""

    def __init__(
        self, operations: Sequence[Operation], bounds_of: Callable[[Buffer], Bounds | None]
    ) -> None:
        super().__init__()
        self._bounds_of = bounds_of
        self._values: dict[Operation, Scalar] = {}
        for o in operations:
            operands = [*map(self.read, o.operands)]
            if o.table:
                self._values[o] = self._look_up(o.table, o.params.get("first_index", 0), *operands)
            else:
                given = [a.dtype for a in o.operands]
                self._values[o] = self.apply(o.name, given, o.dtype, operands, o.params)

    def read(self, operand: Operand) -> Scalar:
        if isinstance(operand, View):
            bounds = self._bounds_of(operand.buffer)
            return self.given("", (), operand.dtype, bounds, source=operand)
        return self._values[operand] if isinstance(operand, Operation) else self.constant(operand)

    def _look_up(self, table: View, first: int, index: Scalar) -> Scalar:
        """Loads `table[index - first]`, with the position clamped to the table."""
        index = self.extreme("max", INT64, index, self.integer(first))
        index = self.extreme("min", INT64, index, self.integer(first + table.shape[0] - 1))
        index = self.arithmetic("-", INT64, index, self.integer(first))
        index = self.arithmetic("*", INT64, index, self.integer(table.strides[0]))
        bounds = self._bounds_of(table.buffer)
        return self.given("", [index], table.dtype, bounds, source=Entry(table))


class BufferBounds:
    """The bounds of each buffer: those of all the values stored in it, or else of its dtype."""

    def __init__(
        self, stages: Sequence[Stage], constants: Constants, state: Iterable[Buffer]
    ) -> None:
        self._constants = constants
        self._known: dict[Buffer, Bounds] = {}  # final bounds
        self._stored: dict[Buffer, Bounds] = {}  # the bounds of the stores seen so far
        # The number of stores to each buffer that are still to come. Until it is zero, the buffer
        # may hold anything, since a loop can bring a later store back. For the state it never
        # reaches zero.
        self._waiting = Counter(view.buffer for stage in walk(stages) for view in stage.writes())
        self._waiting.update(state)
        for stage in walk(stages):
            if isinstance(stage, Map):
                self._follow_map(stage)
            elif isinstance(stage, Reduce):
                term = Body(stage.operations, self.of).read(stage.term)
                self._store(stage.target.buffer, reduced(stage, term.bounds))

    def of(self, buffer: Buffer) -> Bounds | None:
        """Returns the buffer's bounds, or None if it holds float32 or float64."""
        if buffer.dtype in FLOATS:
            return None
        if buffer in self._constants and buffer not in self._known:
            values = self._constants[buffer].view(as_bits(buffer.dtype))
            self._known[buffer] = Bounds.around(values.min(), values.max())
        return self._known.get(buffer) or Bounds.of(buffer.dtype)

    def of_sums(self, sums: Sums) -> Bounds | None:
        """Returns bounds for a product and all its partial sums, or None for floats.

        These are the bounds of the exact sums, so they may exceed int32.
        """
        if sums.target.dtype in FLOATS:
            return None
        low = high = np.array(0, object)  # Python's integers, which cannot overflow
        for factor in sums.factors:
            ends = self.of(factor.vector.buffer)
            assert ends
            above, below = (total.astype(object) for total in factor.totals)
            least, most = min(ends.low, 0), max(ends.high, 0)
            low, high = low + above * least + below * most, high + above * most + below * least
        return Bounds(low.min(), high.max())

    def body_of(self, stage: Map) -> Body:
        """Returns a map's body, in which loads from its products have the bounds of the sums.

        That holds because a map reads the sums before it stores anything in their buffers.
        """
        sums = self._of_products(stage)
        return Body(stage.operations, lambda buffer: sums.get(buffer) or self.of(buffer))

    def _of_products(self, stage: Map) -> dict[Buffer, Bounds | None]:
        products = stage.products if isinstance(stage, Tiled) else []
        exact = {sums.target.buffer: self.of_sums(sums) for sums in products}
        return {b: Bounds.of(INT32) if e and not e.fit(INT32) else e for b, e in exact.items()}

    def _follow_map(self, stage: Map) -> None:
        body = self.body_of(stage)
        stored = [(target.buffer, body.read(value).bounds) for target, value in stage.stores]
        for buffer, bounds in *self._of_products(stage).items(), *stored:
            self._store(buffer, bounds)

    def _store(self, buffer: Buffer, bounds: Bounds | None) -> None:
        self._waiting[buffer] -= 1
        if bounds:
            self._stored[buffer] = Bounds.around(*bounds, *self._stored.get(buffer, ()))
            if not self._waiting[buffer]:
                self._known[buffer] = self._stored[buffer]


def reduced(stage: Reduce, term: Bounds | None) -> Bounds | None:
    """Returns bounds for a reduction's result and its running total, given those of a term."""
    dtype = stage.target.dtype
    if term is None or (stage.name in ("max", "min") and dtype.kind in "iub"):
        return term
    count = math.prod(stage.shape[len(stage.target.shape) :])
    total = Bounds(min(term.low, 0) * count, max(term.high, 0) * count)
    is_exact_sum = stage.name == "add" and dtype.kind in "iu" and total.fit(dtype)
    return total if is_exact_sum else Bounds.of(dtype)
