"""The parts of a program: element-wise operations, stages, and regions that hold stages.

A stage is one pass over memory: a `Map`, a `Reduce` or a `Product`. A region is a loop or a branch.
`docs/architecture.md` has an example.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._jaxpr.equations import Atom, Variable
from nnjax._jaxpr.interpreter import Known
from nnjax._jaxpr.products import Axes
from nnjax._kernel.program.memory import Buffer, Shape, View

# The parameters of a JAX primitive, by name.
Params: TypeAlias = Mapping[str, Any]

# The primitives that take about one instruction.
_SHORT = {"add", "add_any", "sub", "mul", "neg", "abs", "max", "min", "select_n", "and", "or"}
_SHORT |= {"not", "xor", "eq", "ne", "lt", "le", "gt", "ge", "convert_element_type", "square"}
_SHORT |= {"clamp", "bitcast_convert_type", "shift_left", "shift_right_logical"}


@dataclasses.dataclass(eq=False)
class Operation:
    """An element-wise primitive, under JAX's name for it. Its result stays in registers."""

    name: str
    params: Params
    dtype: np.dtype
    # Left out of the repr, which would repeat shared operands and could be huge.
    operands: list["Operand"] = dataclasses.field(repr=False)
    table: View | None = None  # the vector in which a "gather" looks up its operand

    @property
    def length(self) -> int:
        """A rough count of the instructions that the operation takes."""
        return 1 if self.name in _SHORT else 24


Operand = Operation | View | np.ndarray  # a NumPy operand is a scalar, broadcast to any shape


@dataclasses.dataclass(eq=False)
class Map:
    """One loop of element-wise operations. At each index, it loads before it stores."""

    shape: Shape
    operations: list[Operation] = dataclasses.field(default_factory=list)
    stores: list[tuple[View, Operand]] = dataclasses.field(default_factory=list)

    def loads(self) -> list[View]:
        """Returns the views that are read element by element. Each has the map's shape."""
        return _views_in(self.operations, [value for _, value in self.stores])

    def reads(self) -> list[View]:
        return self.loads() + _tables_in(self.operations)

    def writes(self) -> list[View]:
        return [target for target, _ in self.stores]


@dataclasses.dataclass(eq=False)
class Reduce:
    """Reduces `term` over the trailing axes of `shape`, which `target` does not have.

    The `operations` compute `term` inside the reduction's loop, so it is never stored.
    """

    name: str  # the binary primitive that combines two terms, such as "add" or "max"
    shape: Shape
    operations: list[Operation]
    term: Operand
    target: View

    @property
    def identity(self) -> np.ndarray:
        """The value that the reduction starts from."""
        dtype, highest = self.target.dtype, self.name == "min"
        if self.name not in ("max", "min"):
            return np.array({"mul": 1, "and": -1}.get(self.name, 0)).astype(dtype)
        if dtype.kind in "iu":
            return np.array(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)
        if dtype.kind == "b":
            return np.array(highest)
        return np.array(np.inf if highest else -np.inf, dtype)

    def loads(self) -> list[View]:
        return _views_in(self.operations, [self.term])

    def reads(self) -> list[View]:
        return self.loads() + _tables_in(self.operations)

    def writes(self) -> list[View]:
        return [self.target]


class Term(NamedTuple):
    """One term of a `Product`: a row's vectors times a matrix that all rows share.

    The depth is the contracted axis, and the groups are the batch axes of a `dot_general`.
    """

    vector: View  # [groups, vectors, depth], of float32, float64 or integers
    matrix: View  # all of a shared buffer, in its own shape
    axes: tuple[Axes, Axes, Axes]  # the matrix's group axes, depth axes and column axes


@dataclasses.dataclass(eq=False)
class Product:
    """target = addend + the sum of the terms, in float32, float64 or int32.

    Target and addend are `[groups, vectors, columns]`, and each group has its own matrix. With a
    `layer`, the weights are a stack, and each row uses the entry `weights[layer]`.
    """

    terms: list[Term]
    addend: View | None
    target: View
    layer: View | None = None  # one int32, which is in range

    def reads(self) -> list[View]:
        factors = [view for term in self.terms for view in (term.vector, term.matrix)]
        return factors + [view for view in (self.addend, self.layer) if view]

    def writes(self) -> list[View]:
        return [self.target]


@dataclasses.dataclass(eq=False)
class Region:
    """A stage that holds lists of stages, which use the same buffers as the stages around it."""

    bodies: list[list["Stage"]]

    def reads(self) -> list[View]:
        """Returns the views that decide which stages run, but not those that the bodies read."""
        return []

    def writes(self) -> list[View]:
        return []


@dataclasses.dataclass(eq=False)
class Repeat(Region):
    """Runs its one body `count` times, for every row."""

    count: int


@dataclasses.dataclass(eq=False)
class While(Region):
    """A loop whose bodies are the test, which sets `flag`, and the loop's body.

    A row runs the test, and then the body and the test again for as long as its flag is true.
    """

    flag: View

    def reads(self) -> list[View]:
        return [self.flag]


@dataclasses.dataclass(eq=False)
class Branch(Region):
    """Each row runs the body that its `index` picks, or the last if that is out of range."""

    index: View

    def reads(self) -> list[View]:
        return [self.index]


Stage = Map | Reduce | Product | Region
Pass = TypeVar("Pass", bound=Map | Reduce | Product)  # a stage that is not a region


class Program(NamedTuple):
    """One row's loop over time. The carry lives in the scratch from `first` to `last`."""

    inputs: dict[Buffer, Atom]  # each input buffer, with the variable or constant that it holds
    results: list[Buffer]  # the last carry, then the ys
    first: list[Stage]  # before the first step
    step: list[Stage]
    excluded: list[Stage]  # in place of `step`, where the mask is False
    last: list[Stage]  # after the last step

    def input(self, buffer: Buffer, known: Known) -> Array:
        """Returns the contents of an input buffer, given the values of the step's variables."""
        source = self.inputs[buffer]
        return known[source] if isinstance(source, Variable) else jnp.asarray(source)

    def carried(self, i: int) -> View:
        """Returns the view of the scratch that holds the i-th carry between steps."""
        stores = (store for stage in self.last if isinstance(stage, Map) for store in stage.stores)
        (view,) = (value for target, value in stores if target.buffer is self.results[i])
        assert isinstance(view, View)
        return view

    def with_stages(self, f: Callable[[Any], Sequence[Stage]]) -> "Program":
        """Returns the program with `f(stage)` in place of each stage that is not a region."""
        return Program(self.inputs, self.results, *(replaced(body, f) for body in self[2:]))

    def whole(self) -> list[Stage]:
        """Returns all the stages as one list, with the step inside a `Repeat`.

        This is for analyses, such as of lifetimes, that must know that the step runs more than
        once. The count of the `Repeat` is arbitrary.
        """
        return [*self.first, Repeat([self.step + self.excluded], count=2), *self.last]


def instructions(operations: Sequence[Operation]) -> int:
    """Returns a rough count of the instructions that the operations take."""
    return sum(operation.length for operation in operations)


def walk(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages in order, each region followed by the stages inside it."""
    for stage in stages:
        yield stage
        if isinstance(stage, Region):
            for body in stage.bodies:
                yield from walk(body)


def replaced(stages: Sequence[Stage], f: Callable[[Any], Sequence[Stage]]) -> list[Stage]:
    """Returns the stages with `f(stage)` in place of each that is not a region, at every depth."""
    found: list[Stage] = []
    for stage in stages:
        if isinstance(stage, Region):
            found.append(dataclasses.replace(stage, bodies=[replaced(b, f) for b in stage.bodies]))
        else:
            found += f(stage)
    return found


def with_views(stage: Pass, f: Callable[[View], View], shape: Shape | None = None) -> Pass:
    """Returns a copy of the stage with `f(view)` in place of each view that it iterates over.

    Look-up tables, and a product's matrices and layer, are kept. `shape`, if given, replaces the
    shape of a map or a reduction.
    """
    copies: dict[Operation, Operation] = {}

    def new(o: Operand) -> Operand:
        return f(o) if isinstance(o, View) else copies[o] if isinstance(o, Operation) else o

    if isinstance(stage, Product):
        terms = [term._replace(vector=f(term.vector)) for term in stage.terms]
        return Product(terms, stage.addend and f(stage.addend), f(stage.target), stage.layer)  # type: ignore[return-value]
    for o in stage.operations:
        copies[o] = dataclasses.replace(o, operands=[*map(new, o.operands)])
    shape = stage.shape if shape is None else shape
    operations = [*copies.values()]
    if isinstance(stage, Map):
        return Map(shape, operations, [(f(target), new(value)) for target, value in stage.stores])  # type: ignore[return-value]
    return Reduce(stage.name, shape, operations, new(stage.term), f(stage.target))  # type: ignore[return-value]


def buffers_of(stage: Stage) -> list[Buffer]:
    """Returns the buffers that the stage reads or writes, leaving out the bodies of a region."""
    views = stage.reads() + stage.writes()
    return [buffer for view in views for buffer in (view.buffer, *view.indices)]


def touches(stages: Sequence[Stage]) -> Counter[Buffer]:
    """Counts the reads and writes of each buffer, including those inside regions."""
    return Counter(buffer for stage in walk(stages) for buffer in buffers_of(stage))


def _views_in(operations: Sequence[Operation], others: Sequence[Operand]) -> list[View]:
    operands = [*(operand for operation in operations for operand in operation.operands), *others]
    return list(dict.fromkeys(operand for operand in operands if isinstance(operand, View)))


def _tables_in(operations: Sequence[Operation]) -> list[View]:
    return [operation.table for operation in operations if operation.table]
