"""An immutable graph of operands and operations.

A graph holds no data and no shapes. Constants are given to it as inputs are, and shapes
follow from those. So models that declare different shapes can share compiled code.
"""

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjax._jaxpr.dead_code import live_nodes


class GraphError(ValueError):
    """A graph is malformed, or cannot run on what it was given."""


class Quantization(NamedTuple):
    """A code q stands for scale * (q - zero_point). With an axis, scale is a tuple along it."""

    scale: Any
    zero_point: int = 0
    axis: int | None = None


class Operand(NamedTuple):
    name: str
    dtype: np.dtype
    quantization: Quantization | None = None


class Read(NamedTuple):
    """An option that is an operand's value, which must be known when the graph is traced."""

    operand: int
    # Gets a Python number, or nested lists of them. It may raise ValueError.
    convert: Callable[[Any], Any] | None = None
    optional: bool = False  # if the operand is omitted, the option is None


class Operation(NamedTuple):
    """Calls `operator(output operands, *input tensors, **options)`.

    The operator returns an array or a tuple of them. Any beyond `outputs` are dropped.
    """

    name: str
    operator: Callable[..., Any]
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    options: tuple[tuple[str, Any], ...] = ()
    # What the source format calls each input's position, where that differs.
    positions: tuple[int, ...] | None = None
    # Inputs that the operator can do more with if they are known while tracing.
    wanted: tuple[int, ...] = ()
    shapes_only: bool = False  # its results do not depend on its inputs' values

    def reads(self) -> Iterator[int]:
        return (value.operand for _, value in self.options if isinstance(value, Read))

    def sources(self) -> list[int]:
        return [*(i for i in self.inputs if i is not None), *self.reads()]


@dataclasses.dataclass(frozen=True)
class Graph:
    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]  # in running order
    outputs: tuple[int, ...]
    relaxed: bool = False
    # What the source format calls each operand, for an observer.
    origins: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    @functools.cached_property
    def static(self) -> frozenset[int]:
        """The operands that options are read from, and those that they are computed from."""
        found = {i for op in self.operations for i in (*op.reads(), *op.wanted)}
        live_nodes(
            self.operations,
            found,
            lambda operation: operation.outputs,
            lambda operation: () if operation.shapes_only else operation.sources(),
        )
        return frozenset(found)

    def only(self, positions: Iterable[int]) -> "Graph":
        """The part of the graph that the outputs at these positions need."""
        outputs = tuple(self.outputs[position] for position in positions)
        kept = live_nodes(self.operations, set(outputs), lambda op: op.outputs, Operation.sources)
        return dataclasses.replace(self, operations=tuple(kept), outputs=outputs)


def build(
    operands: Sequence[Operand],
    operations: Sequence[Operation],
    given: Iterable[int],
    outputs: Sequence[int],
    *,
    relaxed: bool = False,
) -> Graph:
    """Checks the wiring and sorts the operations. `given` are the inputs and constants."""
    given = set(given)
    writers: dict[int, int] = {}
    for position, operation in enumerate(operations):
        for index in operation.outputs:
            writes = f"{operation.name} writes {operands[index].name}"
            if index in given:
                raise GraphError(f"{writes}, which is a constant or an input.")
            if index in writers:
                raise GraphError(f"{writes}, which {operations[writers[index]].name} also writes.")
            writers[index] = position

    def writer(index: int, reader: str) -> int:
        if index not in writers:
            raise GraphError(f"{operands[index].name}, {reader}, is never written.")
        return writers[index]

    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for position, operation in enumerate(operations):
        computed = (i for i in operation.sources() if i not in given)
        sorter.add(position, *(writer(i, f"which {operation.name} reads") for i in computed))
    for index in set(outputs) - given:
        writer(index, "an output")
    try:
        order = tuple(operations[position] for position in sorter.static_order())
    except graphlib.CycleError as error:
        names = " -> ".join(operations[position].name for position in error.args[1][:8])
        raise GraphError(f"The operations form a cycle: {names}.") from None
    return Graph(tuple(operands), order, tuple(outputs), relaxed)
