"""Translating the primitives that move elements. Most become views, and cost nothing."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from nnjax._kernel.program.memory import Shape, View, squeezed
from nnjax._kernel.program.stages import Params
from nnjax._kernel.program.values import Form, Value, Values

# These primitives keep every element, in the same row-major order.
SAME = {
    *("copy", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint"),
    *("reshape", "squeeze"),
}
VIEWS = SAME | {"broadcast_in_dim", "transpose", "slice", "rev", "sliding_windows"}


def rearranged(values: Values, name: str, params: Params, value: Value, shape: Shape) -> Form:
    """Translates one of the `VIEWS`, whose result has this `shape`."""
    in_order = name in SAME or name == "broadcast_in_dim"
    if isinstance(value.form, np.ndarray) or (
        in_order and squeezed(value.shape) == squeezed(shape)
    ):
        return value.form
    view = values.view(value)
    if name in SAME:
        return values.reshaped(view, shape)
    if name == "broadcast_in_dim":
        return view.broadcast(shape, params["broadcast_dimensions"])
    if name == "transpose":
        return view.transposed(params["permutation"])
    if name == "slice":
        return view.sliced(params["start_indices"], shape, params["strides"] or [1] * len(shape))
    if name == "sliding_windows":
        starts, taps = (
            view.sliced([0] * len(value.shape), value.shape, params[steps]).strides
            for steps in ("strides", "gaps")
        )
        return view.with_axes(zip(shape, starts + taps, strict=True))
    flipped = [axis in params["dimensions"] for axis in range(len(shape))]
    firsts = [flip * (size - 1) for flip, size in zip(flipped, shape, strict=True)]
    return view.sliced(firsts, shape, [-1 if flip else 1 for flip in flipped])


def window(values: Values, whole: View, starts: Sequence[Value], shape: Shape) -> View:
    """Returns the view that a `dynamic_slice` reads. As in JAX, the starts are clamped to fit."""
    rooms = [size - part for size, part in zip(whole.shape, shape, strict=True)]
    forms = [values.operand(start.form) for start in starts]
    known = [
        min(max(int(form), 0), room) if isinstance(form, np.ndarray) else 0
        for form, room in zip(forms, rooms, strict=True)
    ]
    view = whole.sliced(known, shape, [1] * len(shape))
    for axis, (form, room) in enumerate(zip(forms, rooms, strict=True)):
        if room and not isinstance(form, np.ndarray):
            view = view.shifted(axis, values.clamped(form, room))
    return view


def updated(values: Values, whole: View, update: Value, starts: Sequence[Value]) -> View:
    """Translates a `dynamic_update_slice` in place. The old contents of `whole` must be dead."""
    target = window(values, whole, starts, update.shape)
    values.store(values.operand(update.form), target, overwrite=True)
    return whole


def concatenated(values: Values, parts: Sequence[Value], axis: int, aval: ShapedArray) -> View:
    whole = View.new("scratch", aval.shape, aval.dtype)
    for part, piece in zip(parts, pieces(whole, axis, [p.shape[axis] for p in parts]), strict=True):
        values.store(values.operand(part.form), piece)
    return whole


def padded(
    values: Values,
    value: Value,
    filler: Value,
    config: Sequence[tuple[int, int, int]],
    aval: ShapedArray,
) -> View:
    """Translates a `pad`. Positive padding is applied first, and negative padding then slices."""
    lows, highs, gaps = ([axis[i] for axis in config] for i in range(3))
    cuts = [max(-low, 0) for low in lows]
    shape = tuple(
        n + cut + max(-high, 0) for n, cut, high in zip(aval.shape, cuts, highs, strict=True)
    )
    if all(width <= 0 for width in (*lows, *highs, *gaps)):
        return values.view(value).sliced(cuts, aval.shape, [1] * len(shape))
    whole = values.copy(values.spread(filler, shape), shape)
    starts, steps = [max(low, 0) for low in lows], [gap + 1 for gap in gaps]
    inside = whole.sliced(starts, value.shape, steps)
    values.store(values.operand(value.form), inside, overwrite=True)
    return whole.sliced(cuts, aval.shape, [1] * len(shape))


def pieces(whole: View, axis: int, sizes: Sequence[int]) -> list[View]:
    """Splits a view along an axis into views of these sizes."""
    rank, found = len(whole.shape), []
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        shape = *whole.shape[:axis], int(size), *whole.shape[axis + 1 :]
        starts = [int(start) * (i == axis) for i in range(rank)]
        found.append(whole.sliced(starts, shape, [1] * rank))
    return found
