"""`vmap` of a `row_scan`. The new axis joins the batch axes, unless that would copy too much."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import batching

from nnjax._jaxpr.equations import bytes_in, variables
from nnjax._loop import ahead
from nnjax._loop.chunks import even_size, in_pieces
from nnjax._loop.definition import differentiable_definition
from nnjax._loop.loop import Loop, Operands, Run
from nnjax._loop.primitive import row_scan_p
from nnjax._loop.rows import over_rows

Axes = Sequence[int | None]

_SMALL = 1024  # elements, of which a copy for each row costs little


def _batch(operands: Sequence[Array], axes: Axes, *, body: Any, loop: Loop) -> tuple[Any, Any]:
    mapped = loop.split(axes)
    has_axis = [axis is not None for axis in mapped.consts + mapped.row_consts]
    shape = [n for i, n in enumerate(operands[0].shape) if i != mapped.mask]
    mask: Any = jax.ShapeDtypeStruct(shape, bool)
    if run := _thriftier_way(operands, axes, body, loop, mask):
        results = jax.vmap(lambda *a: run(body, loop, loop.split(a)), tuple(axes))(*operands)
        return results, [0] * len(results)
    if _can_join(body, loop, has_axis, loop.counts(mask)[1]):
        body, loop, moved, targets = _as_rows(operands, axes, body, loop, has_axis, mask)
    else:
        fixed = [0 if has else None for has in has_axis]
        targets = Operands(0, fixed[: loop.consts], fixed[loop.consts :], 0, 0)  # type: ignore[arg-type]
        moved = jax.vmap(lambda *a: loop.split(a), tuple(axes), targets)(*operands)
        loop = dataclasses.replace(loop, members=(tuple(has_axis), *loop.members))
    results = row_scan_p.bind(*moved.flat(), body=body, loop=loop)
    return results, [targets.carry] * loop.carry + [targets.xs] * (len(results) - loop.carry)


def _thriftier_way(
    operands: Sequence[Array], axes: Axes, body: Any, loop: Loop, mask: Array
) -> Run | None:
    """How to run a loop whose xs or ys are too large to copy for each position along the axis."""
    if loop.is_chunk:
        return None
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    step = loop.read(body)
    mapped = {v for v, axis in zip(step.inputs, axes[1:], strict=True) if axis is not None}
    xs = size * bytes_in(x for x in step.xs if x not in mapped)
    if loop.implementation != "kernel":
        # JAX's own scan holds once what is the same all along the axis.
        same = step.per_row() - step.reached(mapped if axes[0] is None else step.inputs)
        ys = size * bytes_in(y for y in variables(step.ys) if y in same)
        rows = mask.size // (loop.counts(mask)[0] or 1) if isinstance(mask.size, int) else 0
        intermediates = (bytes_in([v]) for v in same.difference(step.inputs))
        # A gradient would keep our copies of the xs, even of those that come in chunks.
        has_wide_xs = not ahead.fits(xs, mask) and xs > 2 * size * bytes_in(step.carry)
        if (
            has_wide_xs
            or not ahead.fits(ys, mask)
            or any(ahead.exceeds(size * rows * n) for n in intermediates)
        ):
            return differentiable_definition
    if ahead.fits(xs, mask):
        return None
    count = ahead.steps_at_a_time(xs, step, loop, mask)
    return functools.partial(in_pieces, even_size(count, loop.counts(mask)[0]))


def _can_join(body: Any, loop: Loop, has_axis: list[bool], rows: int) -> bool:
    """If not, each position along the axis becomes a member, which is a loop of its own."""
    sizes = loop.split([0, *(v.aval.size for v in body.invars)])
    flags = loop.split([False, *has_axis])
    mapped = sum(itertools.compress(sizes.consts, flags.consts))
    if loop.members and any(flags.consts):
        return False
    if any(map(jax.export.is_symbolic_dim, [rows, *sizes.inputs()])):
        return not any(flags.consts)
    if rows == 1 and not loop.members:
        # Nothing is copied. Rows share the weights, but each member would read them all.
        return mapped <= sum(sizes.consts) - mapped + _SMALL
    # A mapped const is copied for each row, and an unmapped row const for each position.
    unmapped = sum(sizes.row_consts) - sum(itertools.compress(sizes.row_consts, flags.row_consts))
    carry = sum(sizes.carry)
    return mapped <= carry and unmapped <= max(8 * carry, _SMALL)


def _as_rows(
    operands: Sequence[Array], axes: Axes, body: Any, loop: Loop, has_axis: list[bool], mask: Any
) -> tuple[Any, Loop, Operands, Operands]:
    """Returns the new body and loop, the operands, and where each kind of them has the new axis."""
    members, time_axis = len(loop.members), loop.time_axis(mask)
    # A const that differs along the axis becomes a row's own. A lone row's other consts are shared.
    alone = not members and loop.counts(mask)[1] == 1
    own = [has or (i >= loop.consts and not alone) for i, has in enumerate(has_axis)]

    def sorted_by_kind(operands: Operands) -> Operands:
        fixed = operands.consts + operands.row_consts
        shared = [a for a, is_own in zip(fixed, own, strict=True) if not is_own]
        return operands._replace(consts=shared, row_consts=[*itertools.compress(fixed, own)])

    def reshaped(*operands: Array) -> Operands:
        """Gives the batch axes to a const that changes its kind, or takes them away."""
        given = loop.split(operands)
        consts = [
            over_rows(lambda a=a: a, given.mask.any(time_axis)) if is_own else a
            for a, is_own in zip(given.consts, own, strict=False)
        ]
        row_consts = [
            a if is_own else a.reshape(a.shape[mask.ndim - 1 :])
            for a, is_own in zip(given.row_consts, own[loop.consts :], strict=True)
        ]
        return sorted_by_kind(given._replace(consts=consts, row_consts=row_consts))

    # A single row has no layout yet, so it takes the one that moves no data.
    time_major = members + 1 in loop.split(axes).xs if mask.ndim == members + 1 else loop.time_major
    after_members = [sum(flags[i] for flags in loop.members) for i in range(len(own))]
    in_row_consts, in_xs = [*itertools.compress(after_members, own)], members + time_major
    targets = Operands(in_xs, None, in_row_consts, members, in_xs)  # type: ignore[arg-type]
    moved = jax.vmap(reshaped, tuple(axes), targets)(*operands)
    body = body.replace(invars=sorted_by_kind(loop.split([None, *body.invars])).inputs())
    return body, dataclasses.replace(loop.fitted_to(moved), time_major=time_major), moved, targets


batching.primitive_batchers[row_scan_p] = _batch
