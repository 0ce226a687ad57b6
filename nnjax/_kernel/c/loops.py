"""Writes a map or a reduction as nested loops in C."""

from collections.abc import Callable, Sequence

from nnjax._kernel.c.bounds import Body, BufferBounds, reduced
from nnjax._kernel.c.scalars import Scalar
from nnjax._kernel.c.types import NAMES
from nnjax._kernel.c.writer import Writer
from nnjax._kernel.program.memory import Shape, View, merged_axes
from nnjax._kernel.program.stages import Map, Reduce

# A long reduction of floats keeps this many partial results, so that it can be vectorized and has
# less rounding error.
_LANES = 16


def write_map(w: Writer, stage: Map, bounds: BufferBounds) -> None:
    views = [*stage.writes(), *stage.loads()]
    with w.nest(views, _loops(views, views[0].memory_order), "ijklm", independent=True):
        write_stores(w, stage, bounds)


def write_stores(w: Writer, stage: Map, bounds: BufferBounds) -> None:
    """Writes the body of a map's loop: its loads, arithmetic and stores at one index."""
    body = bounds.body_of(stage)
    values = [body.read(value) for _, value in stage.stores]
    earlier = {target.buffer for target, _ in stage.stores[:-1]}
    texts = w.compute(values, loads_first=any(view.buffer in earlier for view in stage.reads()))
    for (target, _), value, text in zip(stage.stores, values, texts, strict=True):
        w.store(target, value.type, text)


def write_reduction(w: Writer, stage: Reduce, bounds: BufferBounds) -> None:
    dtype = stage.target.dtype
    rank = len(stage.target.shape)
    body = Body(stage.operations, bounds.of)
    term, start = body.read(stage.term), body.constant(stage.identity)
    totals = reduced(stage, term.bounds)
    if totals and dtype.kind in "iub" and stage.name in ("max", "min"):
        start = body.integer(totals.low if stage.name == "max" else totals.high)
    working = totals.working_type if totals else dtype

    def accumulate(name: str, value: Scalar = term) -> None:
        operands = body.variable(name, dtype, totals), value
        (text,) = w.compute([body.apply(stage.name, [dtype, dtype], dtype, operands)])
        if text != name:  # the bounds may show that the term changes nothing
            w.write(f"{name} = {text};")

    views = [target := stage.target.broadcast(stage.shape, range(rank)), *stage.loads()]
    inner = _loops(views, range(rank, len(stage.shape)))
    with w.nest(views, _loops(views, stage.target.memory_order), "ijklm"):
        w.write(f"{NAMES[working]} total = {start.template};")
        if not totals and inner and inner[-1][0] >= 2 * _LANES:
            w.write(f"{NAMES[working]} parts[{_LANES}];")
            w.write(f"for (int r = 0; r < {_LANES}; ++r) parts[r] = total;")
            with w.nest(views, inner[:-1], "p"):
                _in_lanes(w, views, *inner[-1], accumulate)
            with w.loop("r", _LANES):
                accumulate("total", body.variable("parts[r]", dtype))
        else:
            with w.nest(views, inner, "pqr"):
                accumulate("total")
        w.store(target, working, "total")


def _in_lanes(
    w: Writer, views: Sequence[View], size: int, strides: Shape, accumulate: Callable[[str], None]
) -> None:
    """Writes a reduction's innermost loop, which accumulates term i into `parts[i % _LANES]`.

    The terms that are left over at the end go straight into `total`.
    """
    steps = dict(zip(views, strides, strict=True))
    whole = size - size % _LANES
    with w.loop("q", whole, _LANES), w.loop("r", _LANES), w.along("(q + r)", steps):
        accumulate("parts[r]")
    if whole < size:
        with w.loop("q", size, start=whole), w.along("q", steps):
            accumulate("total")


def _loops(views: Sequence[View], axes: Sequence[int]) -> list[tuple[int, Shape]]:
    """Returns the fewest loops that iterate over these axes of the views, as `merged_axes` does."""
    ordered = [view.transposed(axes) for view in views]
    return merged_axes(ordered[0].shape, [view.strides for view in ordered])
