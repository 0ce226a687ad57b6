"""Writes a `Tiled` map: a loop over tiles, which computes the products and then the map."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from nnjax._kernel.c import products
from nnjax._kernel.c.bounds import BufferBounds
from nnjax._kernel.c.loops import write_stores
from nnjax._kernel.c.schedule import TILE_COLUMNS, Factor, Sums, Tiled
from nnjax._kernel.c.types import INT32
from nnjax._kernel.c.writer import Writer
from nnjax._kernel.program.memory import View


class _Tile(NamedTuple):
    """C expressions for the current tile. On an axis with only one tile, the start is empty."""

    start: tuple[str, ...]  # the group, the first row and the first column
    rows: str
    columns: str


def write_tiled(w: Writer, stage: Tiled, bounds: BufferBounds) -> None:
    sizes = 1, stage.tile_rows, min(stage.shape[2], TILE_COLUMNS)
    # A buffer that has room for only one tile is indexed from that tile's corner.
    small = {sums.target.buffer for sums in stage.products if sums.is_tile}
    views = [*stage.loads(), *(target for target, _ in stage.stores)]
    whole = [view for view in views if view.buffer not in small]
    with _each_tile(w, stage, sizes) as tile, contextlib.ExitStack() as stack:
        for sums in stage.products:
            exact = bounds.of_sums(sums)
            for i, factor in enumerate(sums.factors):
                if exact is None:
                    _multiply_floats(w, tile, sums, factor, adds=i > 0)
                else:
                    _multiply_integers(w, tile, sums, factor, adds=i > 0, fits=exact.fit(INT32))
        if not stage.stores:
            return
        for axis, name in enumerate(tile.start):
            stack.enter_context(w.along(name, {view: view.strides[axis] for view in whole}))
        for axis, name, count, pitch in (1, "i", tile.rows, sizes[2]), (2, "j", tile.columns, 1):
            if sizes[axis] > 1:
                if name == "j":
                    w.independent()
                stack.enter_context(w.loop(name, count))
                strides = {v: pitch if v.buffer in small else v.strides[axis] for v in views}
                stack.enter_context(w.along(name, strides))
        write_stores(w, stage, bounds)


@contextlib.contextmanager
def _each_tile(w: Writer, stage: Tiled, sizes: tuple[int, ...]) -> Iterator[_Tile]:
    """Opens the loops over tiles of these `sizes`. The last tile on an axis may be smaller."""
    start, counts = [], []
    with contextlib.ExitStack() as stack:
        for name, whole, size in zip(("group", "row", "column"), stage.shape, sizes, strict=True):
            start.append(name if whole > size else "")
            counts.append(f"{name}s" if whole % size else str(size))
            if whole > size:
                stack.enter_context(w.loop(name, whole, size))
            if whole % size:
                rest = f"{whole} - {name}"
                w.write(f"const int {name}s = {rest} < {size} ? {rest} : {size};")
        yield _Tile(tuple(start), *counts[1:])


def _multiply_floats(w: Writer, tile: _Tile, sums: Sums, factor: Factor, *, adds: bool) -> None:
    out, x, weights = _addresses(w, tile, sums, factor, row="")
    helper = products.of_floats(sums.target.dtype, several_rows=tile.rows != "1")
    given = [out, x]
    if tile.rows != "1":
        given = [out, str(_pitch(sums)), x, str(factor.vector.strides[1]), tile.rows]
    given += [weights, str(factor.vector.shape[2]), tile.columns, str(adds).lower()]
    w.helpers.append(helper)
    w.write(f"{helper.name}({', '.join(given)});")


def _multiply_integers(
    w: Writer, tile: _Tile, sums: Sums, factor: Factor, *, adds: bool, fits: bool
) -> None:
    """Writes the call for one integer term. `fits` says that no sum can overflow int32."""
    assert factor.spare
    row = "i" * (tile.rows != "1")  # a tile has several rows only if floats are multiplied too
    given = [*_addresses(w, tile, sums, factor, row), tile.columns]
    given += [f"&{w.element(factor.spare)}", "column == 0" if tile.start[2] and not row else "true"]
    types = w.stored_type(factor.vector), w.stored_type(factor.weights)
    depth = factor.vector.shape[2]
    has_tail = sums.target.shape[2] % 4 > 0
    helper = products.of_integers(*types, depth, adds=adds, has_tail=has_tail, wraps=not fits)
    w.helpers.append(helper)
    with w.loop(row, tile.rows) if row else contextlib.nullcontext():
        w.write(f"{helper.name}({', '.join(given)});")


def _addresses(w: Writer, tile: _Tile, sums: Sums, factor: Factor, row: str) -> list[str]:
    """Returns C pointers to a row's sums, to its vector, and to the tile's weights."""

    def at(view: View, strides: tuple[int, ...], pitch: int, role: str = "constants") -> str:
        return "&" + w.element(view, [*zip(tile.start, strides, strict=True), (row, pitch)], role)

    target, vector, depth = sums.target, factor.vector, factor.vector.shape[2]
    return [
        at(target, (0, 0, 0) if sums.is_tile else target.strides, _pitch(sums)),
        at(vector, (*vector.strides[:2], 0), vector.strides[1]),
        at(factor.weights, (depth * target.shape[2], 0, depth), 0, "weights"),
    ]


def _pitch(sums: Sums) -> int:
    """Returns the distance between two rows of the sums, in elements."""
    return min(sums.target.shape[2], TILE_COLUMNS) if sums.is_tile else sums.target.strides[1]
