"""From a step's equations to a program: buffers, and stages that read and write them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.step import Known, Step, Unsupported
from nnjax._kernel.cpu.schedule import Schedule
from nnjax._kernel.llvm import instructions
from nnjax._kernel.program import simplify
from nnjax._kernel.program.memory import Buffer, Kind, Shape, View, squeezed
from nnjax._kernel.program.stages import CACHE_LINE, Operand, Pack, Reduce, Stage, Stages
from nnjax._kernel.program.sums import Sums
from nnjax._kernel.program.values import Sum, Values, type_of

# These change no value, and no value's place in row-major order.
_SAME = {
    *("copy", "stop_gradient", "name", "pvary", "reshard", "sharding_constraint"),
    *("reshape", "squeeze"),
}
_VIEWS = {"broadcast_in_dim", "transpose", "slice", "rev"}
_REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
# The parameters that the translation honours. `obstacle` limits those of gather and reshape.
_PARAMETERS = {
    **instructions.PARAMETERS,
    **{name: {"axes"} for name in _REDUCTIONS},
    "broadcast_in_dim": {"broadcast_dimensions"},
    "concatenate": {"dimension"},
    "dot_general": {"dimension_numbers"},
    "gather": {"dimension_numbers", "fill_value", "mode", "slice_sizes"},
    "pad": {"padding_config"},
    "reshape": {"dimensions"},
    "rev": {"dimensions"},
    "slice": {"start_indices", "strides"},
    "split": {"axis", "sizes"},
    "transpose": {"permutation"},
}


class Program(NamedTuple):
    """The kernel's buffers are its operands, then its results."""

    operands: list[Callable[[Known], Array]]  # each makes one from the step's inputs
    results: int
    packs: list[Pack]
    first: list[Stage]  # before the loop over time
    stages: list[Stage]
    excluded: list[Stage]  # for a row at a step that the mask excludes
    last: list[Stage]
    row_bytes: int  # of scratch
    packed_bytes: int
    step_bytes: dict[int, int]  # for a row at a step, by the buffer of each of the ys


def obstacle(equation: Equation) -> str | None:
    """What keeps an equation out of the kernel, if anything."""
    original, name, params = equation.original, equation.name, equation.original.params
    given, made = ([v.aval.dtype for v in side] for side in (original.invars, original.outvars))
    for dtype in (*given, *made):
        if dtype not in instructions.TYPES:
            return f"it has no {dtype}, which {name} uses"
    if name == "dot_general":
        floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (*given, *made))
        known = floats or (given, made) == ([np.int8, np.int8], [np.int32])
    elif name == "gather":  # only a look-up of single entries in a vector
        axes = params["dimension_numbers"]
        known = params["slice_sizes"] == (
            1,
        ) and axes.collapsed_slice_dims == axes.start_index_map == (0,)
        if known and params["mode"].name not in ("CLIP", "PROMISE_IN_BOUNDS"):
            return f"it has no gather with mode={params['mode'].name}"
    elif name == "reshape" and params["dimensions"] is not None:
        return f"it has no reshape with dimensions={params['dimensions']}"
    elif name in {*_SAME, *_VIEWS, *_REDUCTIONS, "split", "concatenate", "pad"}:
        known = True
    else:
        known = instructions.has(name, given, made)
    lost = unhandled(original, _PARAMETERS.get(name, ())) if known else simplify.unhandled(equation)
    if lost:
        return f"it has no {name} with {lost}"
    return None if known else f"it has no {name} of {' and '.join(dict.fromkeys(map(str, given)))}"


def translate(step: Step, schedule: Schedule) -> Program:
    for equation in step.equations:
        if cause := obstacle(equation):
            raise Unsupported(cause, equation.source)
    for value in step.carry + step.results:
        if (dtype := type_of(value).dtype) not in instructions.TYPES:
            raise Unsupported(f"it has no {dtype}")

    values = Values(step)
    stages, sums = values.stages, Sums(values, schedule)
    first, excluded, last = Stages(), Stages(), Stages()
    carry = [stages.allocate(v.aval.shape, v.aval.dtype) for v in step.carry]
    for variable, view in zip(step.carry, carry, strict=True):
        first.store(values.given("row", variable), view)
        values.define(variable, view)
    for equation in step.equations:
        forms = _translate_equation(values, sums, equation)
        for output, form in zip(equation.outputs, forms, strict=True):
            if output is not None:
                values.define(output, form)
    results = [*map(values.read, step.results)]

    step_bytes = {}
    for i, aval in enumerate(map(type_of, step.results)):
        kind: Kind = "row" if i < len(carry) else "step"
        target = View.dense(
            Buffer(kind, aval.dtype, aval.size, len(values.operands) + i), aval.shape
        )
        if kind == "row":
            last.store(carry[i], target)
        else:
            stages.store(results[i], target)
            step_bytes[target.buffer.index] = aval.size * aval.dtype.itemsize
            excluded.store(np.zeros((), aval.dtype), target)
    _replace_carry(values, carry, results[: len(carry)])
    # An odd number of cache lines, or the rows would compete for the same cache sets.
    row_bytes = (stages.scratch_bytes // CACHE_LINE | 1) * CACHE_LINE
    parts = first.stages, stages.stages, excluded.stages, last.stages
    return Program(
        values.operands, len(results), sums.packs, *parts, row_bytes, sums.packed_bytes, step_bytes
    )


def _replace_carry(values: Values, carry: list[View], results: list[Operand]) -> None:
    """Does so in place, once all of the old carry has been read."""
    buffers, changes = {view.buffer for view in carry}, []
    for view, result in zip(carry, results, strict=True):
        if isinstance(result, View) and result.buffer in buffers:
            if result.squeezed() == view.squeezed():
                continue
            result = values.copy(result, view.shape)
        changes.append((result, view))
    for result, view in changes:
        values.stages.store(result, view, overwrite=True)


def _translate_equation(values: Values, sums: Sums, equation: Equation) -> Sequence[Operand | Sum]:
    name, params, inputs = equation.name, equation.original.params, equation.inputs
    aval = equation.original.outvars[0].aval
    if name == "split":
        return _pieces(values.view(inputs[0]), params["axis"], params["sizes"])
    if name in _SAME | _VIEWS:
        return [_rearranged(values, name, params, inputs[0], aval.shape)]
    if name in _REDUCTIONS:
        return [_reduced(values, _REDUCTIONS[name], values.view(inputs[0]), params["axes"])]
    if name == "concatenate":
        return [_concatenated(values, inputs, params["dimension"], aval)]
    if name == "pad":
        return [_padded(values, *inputs, config=params["padding_config"], aval=aval)]
    if name == "dot_general":
        if not any(map(values.is_shared, inputs)):
            raise Unsupported("it has no product of two large matrices of a row", equation.source)
        return [sums.product(inputs, params["dimension_numbers"], aval)]
    if name in ("add", "add_any") and (total := sums.joined(inputs, aval.shape)):
        return [total]
    if name == "gather":
        if not values.is_shared(inputs[0]):
            raise Unsupported("it has no gather from a row's own values", equation.source)
        table, indices = values.view(inputs[0]), values.read(inputs[1])
        return [values.stages.compute(name, {"table": table}, aval.shape, aval.dtype, [indices])]
    operands = [values.spread(value, aval.shape) for value in inputs]
    return [values.stages.compute(name, params, aval.shape, aval.dtype, operands)]


def _rearranged(values: Values, name: str, params: Any, value: Any, shape: Shape) -> Operand | Sum:
    form = values.pending(value)
    in_order = name in _SAME or name == "broadcast_in_dim"
    if isinstance(form, np.ndarray) or (
        in_order and squeezed(type_of(value).shape) == squeezed(shape)
    ):
        return form
    view = values.view(value)
    if name in _SAME:
        return values.reshaped(view, shape)
    if name == "broadcast_in_dim":
        return view.broadcast(shape, params["broadcast_dimensions"])
    if name == "transpose":
        return view.transposed(params["permutation"])
    if name == "slice":
        return view.sliced(params["start_indices"], shape, params["strides"] or [1] * len(shape))
    flipped = [axis in params["dimensions"] for axis in range(len(shape))]
    starts = [flip * (size - 1) for flip, size in zip(flipped, shape, strict=True)]
    return view.sliced(starts, shape, [-1 if flip else 1 for flip in flipped])


def _concatenated(values: Values, parts: list[Any], axis: int, aval: Any) -> View:
    whole = values.stages.allocate(aval.shape, aval.dtype)
    pieces = _pieces(whole, axis, [type_of(part).shape[axis] for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        values.stages.store(values.read(part), piece)
    return whole


def _padded(values: Values, value: Any, filler: Any, *, config: Any, aval: Any) -> View:
    """Negative padding cuts the result of the positive."""
    lows, highs, gaps = ([axis[i] for axis in config] for i in range(3))
    cuts = [max(-low, 0) for low in lows]
    shape = tuple(
        n + cut + max(-high, 0) for n, cut, high in zip(aval.shape, cuts, highs, strict=True)
    )
    whole = values.copy(values.spread(filler, shape), shape)
    starts, steps = [max(low, 0) for low in lows], [gap + 1 for gap in gaps]
    inside = whole.sliced(starts, type_of(value).shape, steps)
    values.stages.store(values.read(value), inside, overwrite=True)
    return whole.sliced(cuts, aval.shape, [1] * len(shape))


def _reduced(values: Values, name: str, source: View, axes: Sequence[int]) -> View:
    kept = [axis for axis in range(len(source.shape)) if axis not in axes]
    if all(source.shape[axis] == 1 for axis in axes):
        return source.transposed(kept)
    target = values.stages.allocate([source.shape[axis] for axis in kept], source.dtype)
    identity = instructions.identity(name, source.dtype)
    values.stages.append(Reduce(name, identity, source.transposed([*kept, *axes]), target))
    return target


def _pieces(whole: View, axis: int, sizes: Sequence[int]) -> list[View]:
    rank, pieces = len(whole.shape), []
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        shape = *whole.shape[:axis], int(size), *whole.shape[axis + 1 :]
        starts = [int(start) * (i == axis) for i in range(rank)]
        pieces.append(whole.sliced(starts, shape, [1] * rank))
    return pieces
