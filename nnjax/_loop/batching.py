"""`vmap` of a `row_scan`. The new axis joins the batch axes, unless that would copy too much."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import batching

from nnjax._jaxpr.equations import bytes_in
from nnjax._loop import ahead
from nnjax._loop.chunks import even_size, over_chunks
from nnjax._loop.loop import Loop, Operands, for_each_member
from nnjax._loop.primitive import bind_loop, row_scan_p
from nnjax._loop.rows import over_rows

Axes = Sequence[int | None]

_SMALL = 1024  # elements, of which a copy for each row costs little


def _batch(operands: Sequence[Array], axes: Axes, *, body: Any, loop: Loop) -> tuple[Any, Any]:
    mapped = loop.split(axes)
    has_axis = [axis is not None for axis in mapped.consts + mapped.row_consts]
    shape = [n for i, n in enumerate(operands[0].shape) if i != mapped.mask]
    mask: Any = jax.ShapeDtypeStruct(shape, bool)
    # The xs that lack the axis are copied for each position along it.
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    xs = zip(loop.split([None, *body.invars]).xs, mapped.xs, strict=True)
    copied = size * bytes_in(v.aval for v, axis in xs if axis is None)
    if not loop.is_chunk and not ahead.fits(copied, mask):
        count = ahead.steps_at_a_time(copied, loop.read(body), loop, mask)
        results = jax.vmap(
            lambda *a: _in_chunks(body, loop, loop.split(a), size=count), tuple(axes)
        )(*operands)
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


@for_each_member
def _in_chunks(body: Any, loop: Loop, operands: Operands, *, size: int) -> list[Array]:
    def chunk(loop: Loop, mask: Array, carry: Any, xs: Any) -> tuple[Any, Any]:
        results = bind_loop(body, loop, operands._replace(mask=mask, carry=carry, xs=xs))
        return results[: loop.carry], results[loop.carry :]

    size = even_size(size, loop.counts(operands.mask)[0])
    carry, ys = over_chunks(chunk, size, loop, operands.mask, operands.carry, operands.xs)
    return [*carry, *ys]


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
