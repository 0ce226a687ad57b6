"""The batching rule of `row_scan`, which `vmap` calls.

The mapped axis can go one of three ways:

- It joins the batch axes, as more rows. That is best, since rows share each pass over the weights.
- It becomes a member axis, with a loop for each index, if joining would copy large consts.
- If a `row_scan` would copy too much either way, the loop runs in chunks, or as JAX's own scan.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr
from jax.interpreters import batching

from nnjax._jaxpr.equations import bytes_in, holds, variables
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.support import Obstacle
from nnjax._loop import ahead
from nnjax._loop.checkpoints import bind_chunks
from nnjax._loop.loop import Loop, Operands, Run
from nnjax._loop.lowering import fall_back
from nnjax._loop.primitive import row_scan_p
from nnjax._loop.rows import over_rows

Axes = Sequence[int | None]

_SMALL = 1024  # elements; an array of this size is cheap to copy for each row
# Row consts may be copied if they are at most this many times the carry, as a bias's tangent is.
_COPIED_CARRIES = 8
# Any gradient, ours or JAX's, stores at least about this many times the carry at each step.
_STORED_CARRIES = 2


def _batch(
    operands: Sequence[Array], axes: Axes, *, body: Jaxpr, loop: Loop
) -> tuple[list[Array], list[Any]]:
    mapped = loop.split(axes)
    has_axis = [axis is not None for axis in mapped.consts + mapped.row_consts]
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    shape = [n for i, n in enumerate(operands[0].shape) if i != mapped.mask]
    mask = jax.ShapeDtypeStruct(shape, bool)
    if run := _without_large_copies(loop.read(body), loop, mapped, size, mask):
        results = jax.vmap(lambda *a: run(body, loop, loop.split(a)), tuple(axes))(*operands)
        return results, [0] * len(results)
    if _can_join(body, loop, has_axis, loop.counts(mask)[1]):
        body, loop, moved, targets = _as_rows(operands, axes, body, loop, has_axis, mask)
    else:
        targets = loop.axes_of_members(has_axis)
        moved = jax.vmap(lambda *a: loop.split(a), tuple(axes), targets)(*operands)
        loop = dataclasses.replace(loop, members=(tuple(has_axis), *loop.members))
    results = row_scan_p.bind(*moved.flat(), body=body, loop=loop)
    return results, [targets.carry] * loop.carry + [targets.xs] * (len(results) - loop.carry)


def _without_large_copies(
    step: Step, loop: Loop, axes: Operands, size: int, mask: jax.ShapeDtypeStruct
) -> Run | None:
    """Returns another way to run the loop if a batched `row_scan` would copy too much, or None.

    `size` is the length of the mapped axis. A `row_scan` holds every value once for each index
    along it, even a value that is the same for all of them. JAX's own scan holds such a value once.
    """
    if loop.is_chunk or jax.export.is_symbolic_dim(size * mask.size):
        return None
    mapped = {v for v, axis in zip(step.inputs, axes.inputs(), strict=True) if axis is not None}
    x_bytes = size * bytes_in(x for x in step.xs if x not in mapped)
    if loop.implementation != "kernel" and mask.size:
        same_steps = axes.mask is None and not (
            loop.stops and step.carry[0] in step.reached(mapped)
        )
        same = step.per_row() - step.reached(mapped if same_steps else step.inputs)
        y_bytes = size * bytes_in(y for y in variables(step.ys) if y in same)
        rows = size * mask.size // loop.counts(mask)[0]
        # Chunks do not help a gradient, which keeps the copies of the xs.
        wide = not ahead.fits(x_bytes, mask) and x_bytes > _STORED_CARRIES * size * bytes_in(
            step.carry
        )
        large = any(ahead.exceeds(rows * bytes_in([v])) for v in same.difference(step.inputs))
        if wide or large or not ahead.fits(y_bytes, mask):
            return fall_back(Obstacle("under vmap it would need much more memory than the scan"))
    if ahead.fits(x_bytes, mask):
        return None
    most = ahead.steps_at_a_time(x_bytes, step, loop, mask)
    return functools.partial(bind_chunks, most=most, recomputed=False)


def _can_join(body: Jaxpr, loop: Loop, has_axis: list[bool], rows: int) -> bool:
    """Whether the mapped axis can become more rows. If not, it becomes a member axis.

    `has_axis` tells which of the consts and row consts are mapped.
    """
    invars: list[Any] = body.invars
    sizes = loop.split([0, *(v.aval.size for v in invars)])
    flags = loop.split([False, *has_axis])
    mapped = sum(itertools.compress(sizes.consts, flags.consts))
    if loop.members and any(flags.consts):
        return False
    if any(map(jax.export.is_symbolic_dim, [rows, *sizes.inputs()])):
        return not any(flags.consts)
    if rows == 1 and not loop.members:
        # Nothing is copied. Rows share the weights, but each member would read them all.
        return mapped <= sum(sizes.consts) - mapped + _SMALL
    if mapped and holds(body.eqns, {"custom_vjp_call"}):
        return False  # a rule on a weight must see the cotangent summed over the rows
    # A mapped const is copied for each row, and an unmapped row const for each mapped index.
    unmapped = sum(sizes.row_consts) - sum(itertools.compress(sizes.row_consts, flags.row_consts))
    carry = sum(sizes.carry)
    return mapped <= carry and unmapped <= max(_COPIED_CARRIES * carry, _SMALL)


def _as_rows(
    operands: Sequence[Array],
    axes: Axes,
    body: Jaxpr,
    loop: Loop,
    has_axis: list[bool],
    mask: jax.ShapeDtypeStruct,
) -> tuple[Jaxpr, Loop, Operands, Operands]:
    """Makes the mapped axis one more batch axis.

    Returns the new body, the new loop, the new operands, and the position of the new axis in each
    group of operands.
    """
    members, time_axis = len(loop.members), loop.time_axis(mask)
    # A mapped const becomes a row const. If there was only one row, its unmapped row consts become
    # consts, which all the new rows share.
    alone = not members and loop.counts(mask)[1] == 1
    own = [has or (i >= loop.consts and not alone) for i, has in enumerate(has_axis)]

    def sorted_by_kind(operands: Operands) -> Operands:
        fixed = operands.consts + operands.row_consts
        shared = [a for a, is_own in zip(fixed, own, strict=True) if not is_own]
        return operands._replace(consts=shared, row_consts=[*itertools.compress(fixed, own)])

    def reshaped(*operands: Array) -> Operands:
        """Adds batch axes to a const that becomes a row const, and drops them in the other case."""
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

    # With no batch axis, both layouts are the same. Choose the one in which the xs already lie.
    time_major = members + 1 in loop.split(axes).xs if mask.ndim == members + 1 else loop.time_major
    after_members = [sum(flags[i] for flags in loop.members) for i in range(len(own))]
    in_row_consts, in_xs = [*itertools.compress(after_members, own)], members + time_major
    targets = Operands(in_xs, None, in_row_consts, members, in_xs)  # type: ignore[arg-type]
    moved = jax.vmap(reshaped, tuple(axes), targets)(*operands)
    body = body.replace(invars=sorted_by_kind(loop.split([None, *body.invars])).inputs())
    return body, dataclasses.replace(loop.fitted_to(moved), time_major=time_major), moved, targets


batching.primitive_batchers[row_scan_p] = _batch
