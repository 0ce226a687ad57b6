"""An immutable graph of operands (tensors) and the operations that read and write them.

A graph holds no data and no shapes. Constants are passed to it like inputs, and shapes are inferred
from both. So models that declare different shapes can share compiled code.
"""

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjax._jaxpr.dead_code import live_nodes

# A function `operator(outputs, *tensors, **options)`, which gets the `Operand`s that it writes and
# a `Tensor` for each input. It returns an array or a tuple of arrays.
Operator: TypeAlias = Callable[..., Any]


class GraphError(ValueError):
    """A graph is malformed, or cannot run on what it was given."""


class Quantization(NamedTuple):
    """A code q stands for `scale * (q - zero_point)`."""

    # A float, or with an `axis` a tuple of one float for each index along it. A scale that is
    # being learned is a JAX array.
    scale: Any
    zero_point: int = 0
    axis: int | None = None


class Operand(NamedTuple):
    name: str
    dtype: np.dtype
    quantization: Quantization | None = None


class Read(NamedTuple):
    """An option whose value is read from an operand, which must be known while tracing."""

    operand: int
    # Turns the operand's `tolist()` into the option's value. It may raise ValueError.
    convert: Callable[[Any], object] | None = None
    optional: bool = False  # if the operand is omitted, the option is None


class Operation(NamedTuple):
    """One call of `operator(output operands, *input tensors, **options)`.

    `inputs` and `outputs` are indices into the graph's operands, and None is an omitted input. The
    operator returns an array or a tuple of arrays. Results beyond `outputs` are dropped.
    """

    name: str
    operator: Operator
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    options: tuple[tuple[str, Any], ...] = ()
    # Each input's position in the source format, if that differs from its position in `inputs`.
    positions: tuple[int, ...] | None = None
    # Operands to constant-fold if possible, since the operator can do more when it knows them.
    # For example, a WHILE with known counters becomes a scan, which has a gradient.
    wanted: tuple[int, ...] = ()
    shapes_only: bool = False  # whether its results depend only on its inputs' shapes

    def reads(self) -> Iterator[int]:
        """Yields the operands that options are read from."""
        return (value.operand for _, value in self.options if isinstance(value, Read))

    def sources(self) -> list[int]:
        """Returns every operand that the operation reads, as a tensor or as an option."""
        return [*(i for i in self.inputs if i is not None), *self.reads()]


@dataclasses.dataclass(frozen=True)
class Graph:
    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]  # in running order
    outputs: tuple[int, ...]
    relaxed: bool = False  # whether float32 products may round their operands to float16
    # For observers, each operand's identity in the source format, such as a TFLite tensor's key.
    origins: tuple[Any, ...] = dataclasses.field(default=(), compare=False)

    @functools.cached_property
    def static(self) -> frozenset[int]:
        """The operands whose values should be known while tracing.

        These are the operands that options are read from, the `wanted` ones, and all that they are
        computed from.
        """
        found = {i for op in self.operations for i in (*op.reads(), *op.wanted)}
        live_nodes(
            self.operations,
            found,
            lambda operation: operation.outputs,
            lambda operation: () if operation.shapes_only else operation.sources(),
        )
        return frozenset(found)

    def only(self, positions: Iterable[int]) -> "Graph":
        """Returns the graph with only the outputs at these positions, and without dead code."""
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
    """Returns a graph with the operations in topological order, after checking the wiring.

    `given` lists the operands that no operation writes: the inputs and the constants.
    """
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
