"""Arranging a program's stages for one processor with little memory.

A product is computed one tile at a time, inside the map that reads it. So the int32 sums of a
layer are never stored in full, and only their narrower results are.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnjax._kernel.c.constants import Constants
from nnjax._kernel.c.types import INT32
from nnjax._kernel.program.memory import Buffer, View
from nnjax._kernel.program.stages import (
    Map,
    Operand,
    Operation,
    Product,
    Reduce,
    Region,
    Stage,
    Term,
    buffers_of,
    replaced,
    touches,
    walk,
    with_views,
)

# The columns of a tile. This many floats keep a desktop's vector units busy.
TILE_COLUMNS = 64
# The rows of a tile of floats, which share each load of a weight.
TILE_ROWS = 4


class Factor(NamedTuple):
    """One term of a product."""

    vector: View  # [groups, vectors, depth], with a stride of 1 along the depth
    weights: View  # flat, in the order that `_packed` gives
    # Only an integer product has these two.
    spare: View | None = None  # room for a copy of the vector in int16
    # Per column, the sums of the positive and of the negative weights.
    totals: tuple[np.ndarray, ...] = ()


class Sums(NamedTuple):
    """One product inside a `Tiled` map: its terms, and where their sums go."""

    factors: list[Factor]
    target: View  # [groups, vectors, columns]
    is_tile: bool  # whether the target's buffer has room for only one tile


@dataclasses.dataclass(eq=False)
class Tiled(Map):
    """A map over `[groups, vectors, columns]` that first computes each tile of its `products`."""

    products: list[Sums] = dataclasses.field(default_factory=list)

    @property
    def tile_rows(self) -> int:
        has_floats = any(sums.target.dtype.kind == "f" for sums in self.products)
        return min(self.shape[1], TILE_ROWS if has_floats else 1)

    def reads(self) -> list[View]:
        return super().reads() + [f.vector for sums in self.products for f in sums.factors]

    def writes(self) -> list[View]:
        spare = (f.spare for sums in self.products for f in sums.factors if f.spare)
        return [*super().writes(), *(sums.target for sums in self.products), *spare]


def padded_depth(depth: int) -> int:
    """Rounds a depth up to whole vector registers.

    Code with SIMD pads its copy of an integer vector with zeros to this length. The columns of
    weights stay dense, so the extra elements that are read from them are multiplied by zero.
    """
    return -(-depth // 16) * 16


def scheduled(stages: Sequence[Stage], constants: Constants) -> list[Stage]:
    """Returns the stages with products as `Tiled` maps, no empty loops, and compact constants."""

    def prepared(stage: Map | Reduce | Product) -> list[Stage]:
        if isinstance(stage, Product):
            return _as_tiled(stage, constants)
        if isinstance(stage, Reduce) and 0 in stage.shape:
            return _map(stage.target, stage.identity)
        return [stage]

    stages = replaced(stages, prepared)
    stages = _fused(stages, touches(stages))

    return replaced(stages, lambda stage: [constants.compacted(stage)])


def written_in_place(
    stages: Sequence[Stage], kept: Sequence[Buffer]
) -> tuple[list[Stage], dict[Buffer, Buffer]]:
    """Drops each copy of a whole scratch buffer to an output, so that it is computed there.

    Returns the remaining stages, and the output that each such buffer is to lie in. The `kept`
    buffers hold the state, so they cannot move.
    """
    homes: dict[Buffer, Buffer] = {}

    def moves(target: View, value: Operand) -> bool:
        if not isinstance(value, View) or value.buffer in homes or value.buffer in kept:
            return False
        is_copy = dataclasses.replace(value, buffer=target.buffer) == target and value.is_whole
        if found := is_copy and value.buffer.kind == "scratch" and target.buffer.kind == "step":
            homes[value.buffer] = target.buffer
        return found

    found: list[Stage] = []
    for stage in stages:
        if type(stage) is Map:
            stage = dataclasses.replace(stage, stores=[s for s in stage.stores if not moves(*s)])
        if type(stage) is not Map or stage.stores:
            found.append(stage)
    return found, homes


def _map(target: View, value: Operand) -> list[Stage]:
    return [] if 0 in target.shape else [Map(target.shape, [], [(target, value)])]


def _as_tiled(product: Product, constants: Constants) -> list[Stage]:
    """Returns stages that compute the whole product. The last also adds the addend, in place."""
    target, addend = product.target, product.addend
    if 0 in target.shape or not any(term.vector.shape[2] for term in product.terms):
        return _map(target, addend or np.zeros((), target.dtype))
    before: list[Stage] = []
    factors = []
    for term in (term for term in product.terms if term.vector.shape[2]):
        vector, depth = term.vector, term.vector.shape[2]
        if (vector.strides[2] != 1 and depth > 1) or vector.buffer in constants:
            vector = View.new("scratch", vector.shape, vector.dtype)
            before += _map(vector, term.vector)
        factors.append(_factor(vector, _matrix(term, constants), target.dtype, constants))
    tiled = Tiled(target.shape, products=[Sums(factors, target, is_tile=False)])
    if addend:
        tiled.operations = [total := Operation("add", {}, target.dtype, [target, addend])]
        tiled.stores = [(target, total)]
    return [*before, tiled]


def _factor(vector: View, matrix: np.ndarray, dtype: np.dtype, constants: Constants) -> Factor:
    weights = constants.add(_packed(matrix, dtype))
    if dtype != INT32:
        return Factor(vector, weights)
    spare = View.new("scratch", [padded_depth(vector.shape[2]) // 2], INT32)
    totals = tuple(f(matrix, 0).sum(1, np.int64) for f in (np.maximum, np.minimum))
    return Factor(vector, weights, spare, totals)


def _matrix(term: Term, constants: Constants) -> np.ndarray:
    """Returns a term's weights as `[groups, depth, columns]`."""
    order = [axis for axes in term.axes for axis in axes]
    ordered = constants.elements(term.matrix).transpose(order)
    return ordered.reshape(term.vector.shape[0], term.vector.shape[2], -1)


def _packed(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Flattens a matrix `[groups, depth, columns]` in the order that a `dtype` product reads it.

    A compiler may reorder a sum of integers, so it can vectorize along the depth, and each column
    is contiguous. Floats are vectorized across a tile's columns, so each tile is stored as `[depth,
    columns]`.
    """
    if dtype.kind != "f":
        depth = matrix.shape[1]
        return np.pad(matrix.transpose(0, 2, 1).ravel(), (0, padded_depth(depth) - depth))
    starts = range(0, matrix.shape[2], TILE_COLUMNS)
    tiles = [matrix[..., start : start + TILE_COLUMNS].reshape(len(matrix), -1) for start in starts]
    return np.concatenate(tiles, 1).astype(dtype).ravel()


def _fused(stages: Sequence[Stage], counts: Counter[Buffer]) -> list[Stage]:
    """Moves each product into the map that is its only reader. `counts` is from `touches`."""
    found: dict[Stage, None] = {}
    waiting: dict[Buffer, Tiled] = {}  # the products that could still move, by their targets
    for stage in stages:
        if isinstance(stage, Region):
            bodies = [_fused(body, counts) for body in stage.bodies]
            stage = dataclasses.replace(stage, bodies=bodies)
        written = {view.buffer for inner in walk([stage]) for view in inner.writes()}
        waiting = {b: p for b, p in waiting.items() if written.isdisjoint(buffers_of(p))}
        ready = {b: waiting.pop(b) for b in touches([stage]) if b in waiting}
        if isinstance(stage, Tiled):
            waiting[stage.products[0].target.buffer] = stage
        elif isinstance(stage, Map):
            for buffer, product in ready.items():
                is_only_reader = counts[buffer] == touches([product])[buffer] + 1
                if is_only_reader and (both := _joined(product, stage)):
                    stage = both
                    del found[product]
        found[stage] = None
    return [*map(_with_tiles, found)]


def _joined(product: Tiled, reader: Map) -> Tiled | None:
    """Fuses a product with its reader into one stage.

    Returns None unless the reader takes the product element by element, in the product's order, and
    all its views can take the product's shape.
    """
    (sums,) = product.products
    shape = product.shape
    if math.prod(reader.shape) != math.prod(shape):
        return None
    if isinstance(reader, Tiled) and reader.shape != shape:
        return None
    views = {
        view: view.reshaped(shape) for view in (*reader.loads(), *(v for v, _ in reader.stores))
    }
    own = [
        new and new.squeezed() for view, new in views.items() if view.buffer is sums.target.buffer
    ]
    if None in views.values() or own != [sums.target.squeezed()]:
        return None
    reshaped = with_views(reader, lambda view: views[view] or view, shape)
    value = product.stores[0][1] if product.stores else sums.target

    def new(operand: Operand) -> Operand:
        reads_sums = isinstance(operand, View) and operand.buffer is sums.target.buffer
        return value if reads_sums else operand

    for operation in reshaped.operations:
        operation.operands = [*map(new, operation.operands)]
    stores = [(target, new(stored)) for target, stored in reshaped.stores]
    others = reader.products if isinstance(reader, Tiled) else []
    operations = product.operations + reshaped.operations
    return Tiled(shape, operations, stores, [*others, sums._replace(is_tile=True)])


def _with_tiles(stage: Stage) -> Stage:
    """Shrinks the buffer of each fused product to one tile, in place."""
    if isinstance(stage, Tiled):
        for sums in stage.products:
            if sums.is_tile:
                sums.target.buffer.size = stage.tile_rows * min(stage.shape[2], TILE_COLUMNS)
    return stage
