"""The JVP rule of `row_scan`, for any step.

Differentiating a scan in the ordinary way adds up a full-size weight gradient at every step. The
rule here avoids that. Take the step `h' = tanh(W @ h + x)`, whose tangent is
`dh' = (1 - h'^2) * (dW @ h + W @ dh + dx)`. The rule computes it in three parts:

1. The primal loop runs once, and stores some residuals, such as `h`, as extra ys.
2. `dW @ h` does not depend on the carry's tangent `dh`. So it is hoisted: computed for all steps as
   one large product, outside any loop.
3. The linear loop carries `dh` through the recurrence that is left, with the hoisted tangents among
   its xs.

Reverse mode is JAX's transpose of parts 2 and 3. The linear loop becomes a backward loop, which
puts out a cotangent for each step's `dW @ h`. The large product becomes another, of those
cotangents with the stored `h`, and that is the gradient of W.

Both loops are `row_scan`s, and so is the transpose of the second. One rule therefore serves both
modes and every order, and the kernel runs them all.

Two terms recur here and in `linear/`. A value is *moving* if it has a tangent that is not a
symbolic zero. A *record* is a primal value that is stored at every step. Each residual is either a
record, or is recomputed from the records and the loop's inputs. A name that starts with `d_` is a
tangent, or in a transpose a cotangent.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.interpreters import ad, partial_eval

from nnjax._base.placement import varying_axes
from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import type_of
from nnjax._jaxpr.interpreter import assign
from nnjax._kernel.program.support import Obstacle
from nnjax._loop import ahead, chunks, large_products
from nnjax._loop.checkpoints import bind_chunks, with_checkpoints
from nnjax._loop.linear.tangents import is_inexact
from nnjax._loop.linearized import Linearized, find_moving_results
from nnjax._loop.loop import CarryAndYs, Loop, MaybeZero, Operands, Run, for_each_member
from nnjax._loop.lowering import fall_back
from nnjax._loop.primitive import row_scan_p
from nnjax._loop.roles import as_tangent
from nnjax._loop.row_consts import has_work_on_row_consts, with_row_consts_prepared
from nnjax._loop.rows import over_rows, over_steps, where_rows
from nnjax._loop.tracing import Rows, row_scan

_CACHED = 30 * 10**6  # bytes of records, which a CPU writes and reads back at little cost
_FEWEST_STEPS = 16  # in a checkpointed chunk, since each chunk copies the state several times
_TOO_LARGE = Obstacle("its derivative would need much more memory than the scan's")


# A loop's primal results, and the tangents of only the moving ones.
_Jvp: TypeAlias = tuple[list[Array], list[Array]]


def _jvp(
    body: Jaxpr, loop: Loop, primals: Operands, tangents: Operands, moving_results: Sequence[bool]
) -> _Jvp:
    """Chooses how to differentiate the loop, and does so. In `tangents`, None stands for zero.

    It takes the three parts over the whole sequence, unless they would be wrong or need too much
    memory. Then it uses chunks of steps, checkpoints, or JAX's own derivative of a `lax.scan`.
    """
    # Reverse mode passes its tangents as `JaxprTracer`s, and has to keep the residuals of all
    # steps anyway. Any other caller may be forward mode, where a `lax.scan` would keep none.
    is_reverse = any(isinstance(t, partial_eval.JaxprTracer) for t in tangents.inputs())
    mask = primals.mask
    steps = loop.counts(mask)[0]
    stored_steps = steps if isinstance(steps, int) and (is_reverse or loop.is_chunk) else 0
    parts = Linearized(body, loop, _moving(tangents), moving_results, stored_steps)
    by_jax = functools.partial(_jvp_by_jax, body, loop, primals, tangents, moving_results)
    if found := [*parts.obstacles()]:
        return by_jax(fall_back(*found))
    may_fall_back = loop.implementation != "kernel"
    axis = loop.time_axis(mask)
    rows = math.prod(mask.shape[:axis] + mask.shape[axis + 1 :])
    if may_fall_back and ahead.exceeds(rows * parts.copied_bytes):
        return by_jax(fall_back(_TOO_LARGE))
    if loop.masked and has_work_on_row_consts(loop.read(body)):
        return by_jax(with_row_consts_prepared)

    # Wasteful means that reverse mode would store much more than it does for a `lax.scan`.
    is_wasteful = ahead.exceeds(mask.size * parts.excess_bytes)
    if is_reverse and not is_wasteful and (size := _steps_between_records(parts, loop, mask)):
        return by_jax(_checkpointed(size))
    fits = not is_wasteful and (is_reverse or ahead.fits(parts.forward_bytes, mask))
    if loop.is_chunk or fits:
        return _in_three_parts(parts, loop, primals, tangents)
    most = ahead.steps_at_a_time(parts.forward_bytes, parts.step, loop, mask)
    if not is_wasteful:
        return _for_each_chunk(parts, loop, primals, tangents, most=most)
    if may_fall_back and most < ahead.SHORTEST_CHUNK:
        return by_jax(fall_back(_TOO_LARGE))
    return by_jax(functools.partial(bind_chunks, most=most, recomputed=True))


def _steps_between_records(parts: Linearized, loop: Loop, mask: Array) -> int | None:
    """Returns the steps between checkpoints if recomputing beats storing all records, else None.

    That happens on a CPU once the records outgrow the caches, and the allocator has to fetch fresh
    pages for them. An accelerator has the bandwidth, and would pay for more launches. The platform
    is not known while tracing, so this goes by the default backend.
    """
    steps = loop.counts(mask)[0]
    total = mask.size * parts.recorded_bytes
    if loop.is_chunk or not ahead.exceeds(total, _CACHED) or jax.default_backend() != "cpu":
        return None
    fitting = steps * _CACHED // total
    most = max(fitting // 4, _FEWEST_STEPS)
    if 2 * most > min(steps, fitting) or not parts.is_quicker_to_repeat:
        return None
    even = math.ceil(steps / math.ceil(steps / most))
    # A size that divides the steps needs no padding.
    return next((size for size in range(most, most // 2, -1) if steps % size == 0), even)


@for_each_member
def _for_each_chunk(
    parts: Linearized, loop: Loop, primals: Operands, tangents: Operands, *, most: int
) -> _Jvp:
    """Runs the three parts on at most `most` steps at a time, to bound forward mode's records."""

    def chunk(loop: Loop, mask: Array, carry: PyTree, xs: PyTree) -> tuple[PyTree, list[Array]]:
        """The carry and the xs are each a pair of primals and tangents."""
        results, d_results = _in_three_parts(
            parts,
            loop,
            primals._replace(mask=mask, carry=carry[0], xs=xs[0]),
            tangents._replace(carry=carry[1], xs=xs[1]),
        )
        found = iter(d_results)
        d_carry = [None if t is None else next(found) for t in carry[1]]
        return (results[: loop.carry], d_carry), [*results[loop.carry :], *found]

    given = (primals.carry, tangents.carry), (primals.xs, tangents.xs)
    y_types = [*map(type_of, parts.step.ys + parts.d_results[len(parts.d_carry) :])]
    (last, d_last), ys = chunks.in_either_way(chunk, most, loop, primals.mask, *given, y_types)
    count = len(parts.step.ys)
    return last + ys[:count], jax.tree.leaves(d_last) + ys[count:]


@for_each_member
def _in_three_parts(parts: Linearized, loop: Loop, primals: Operands, tangents: Operands) -> _Jvp:
    """Runs the primal loop, the hoisted products and the linear loop, as the module describes."""
    mask, consts, row_consts, carry, xs = primals
    _, d_consts, d_row_consts, d_carry, d_xs = map(jax.tree.leaves, tangents)
    step, axis = parts.step, loop.time_axis(mask)
    weights = assign(step.consts, consts)
    runs = mask.any(axis)  # whether each row takes any step
    own_names = step.row_consts + parts.d_row_consts
    own = row_consts + d_row_consts
    if parts.has_padding:  # a row that takes no step may hold NaN in its consts too
        own = where_rows(runs, own)

    # Part 1: the primal loop, with the records as extra ys.
    def forward(row_consts: list[Array], carry: list[Array], xs: list[Array]) -> CarryAndYs:
        known = weights | assign(step.row_consts + step.carry + step.xs, row_consts + carry + xs)
        results = step.evaluate(step.results + parts.records, known)
        return results[: loop.carry], results[loop.carry :]

    last, outputs = row_scan(forward, loop, mask, Rows(row_consts, carry, xs))
    count = len(outputs) - len(parts.records)
    ys = outputs[:count]
    seen_names = step.xs + parts.records  # the primals that parts 2 and 3 read at each step
    seen = xs + outputs[count:]

    # Part 2: the tangents that do not depend on the carry's tangent, for all steps at once.
    recorded = assign(seen_names, seen)
    d_weights = weights | assign(parts.d_consts, d_consts)
    d_weights |= {gate: _anywhere(recorded[taken], mask) for gate, taken in parts.gates.items()}
    shared = weights | assign(
        parts.shared_tangents, step.evaluate(parts.shared_tangents, d_weights)
    )
    by_xla = loop.implementation == "scan" or any(jax.typeof(mask).sharding.spec)
    plain = {} if by_xla else parts.plain_products

    def hoisted_or_vectors(own: list[Array], now: tuple[Array, list[Array]]) -> list[Array]:
        """Returns one step's hoisted tangents, but for a plain product only its vector."""
        included, values = now
        known = d_weights | assign(own_names + seen_names + parts.d_xs, own + values)
        if parts.has_padding:
            # Padding may hold NaN, and 0 * NaN would spoil the weights' gradients. The records
            # are zero there already.
            inputs = parts.inputs_outside
            known |= assign(inputs, where_rows(included, [known[v] for v in inputs]))
        return step.evaluate([plain[v][1] if v in plain else v for v in parts.hoisted], known)

    def fixed_tangents(*own: Array) -> list[Array]:
        return step.evaluate(parts.fixed_tangents, d_weights | assign(own_names, own))

    found = assign(
        parts.hoisted, over_steps(hoisted_or_vectors, mask, axis, own, (mask, seen + d_xs))
    )
    for v, (equation, _, matrix) in plain.items():
        (d_matrix,) = step.evaluate([matrix], d_weights)
        found[v] = large_products.multiply(equation, found[v], d_matrix, loop.implementation)
    fixed = row_consts + over_rows(fixed_tangents, runs, *own)

    # Part 3: the linear loop. It carries the replayed primals, and the carry's tangents.
    is_replayed = [v in parts.replayed for v in step.carry]
    first = [*itertools.compress(carry, is_replayed), *d_carry]

    def linear(fixed: list[Array], before: list[Array], now: list[Array]) -> CarryAndYs:
        known = shared | assign(step.row_consts + parts.fixed_tangents, fixed)
        known |= assign(parts.replayed + parts.d_carry + seen_names + parts.hoisted, before + now)
        wanted = [*itertools.compress(step.results, is_replayed), *parts.d_results]
        results = step.evaluate(wanted, known)
        return results[: len(first)], results[len(first) :]

    d_last, d_ys = row_scan(
        linear,
        as_tangent(loop),
        mask,
        Rows(fixed, first, seen + [found[v] for v in parts.hoisted]),
    )
    return last + ys, d_last[len(parts.replayed) :] + d_ys


def _anywhere(flags: Array, mask: Array) -> Array:
    """Returns whether a flag is set in any row at any step, and under `shard_map` on any device."""
    found = flags.any(range(mask.ndim))
    axes = tuple(sorted(varying_axes(flags), key=str))
    return lax.psum(found.astype(jnp.int32), axes) > 0 if axes else found


def _jvp_by_jax(
    body: Jaxpr,
    loop: Loop,
    primals: Operands,
    tangents: Operands,
    moving_results: Sequence[bool],
    run: Run,
) -> _Jvp:
    """Applies `jax.jvp` to `run`, which is another way to compute the same loop."""
    moving = {i: t for i, t in enumerate(tangents.flat()) if t is not None}

    def differentiated(moved: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        operands = [moved.get(i, a) for i, a in enumerate(primals.flat())]
        results = run(body, loop, loop.split(operands))
        return [*itertools.compress(results, moving_results)], results

    at = {i: primals.flat()[i] for i in moving}
    _, d_results, results = jax.jvp(differentiated, (at,), (moving,), has_aux=True)
    return results, d_results


def _checkpointed(size: int) -> Run:
    return for_each_member(functools.partial(with_checkpoints, size))


def _moving(tangents: Operands) -> list[bool]:
    return [t is not None for t in tangents.inputs()]


def _nonzero(loop: Loop, primals: Sequence[Array], tangents: Sequence[MaybeZero]) -> Operands:
    """Groups the operands' tangents, with None for each symbolic zero and each non-float."""
    return loop.split(
        [
            t if is_inexact(jax.typeof(a)) and not isinstance(t, ad.Zero) else None
            for a, t in zip(primals, tangents, strict=True)
        ]
    )


def _with_zeros(
    results: list[Array], d_moving: list[Array], moving_results: Sequence[bool]
) -> list[MaybeZero]:
    """Returns a tangent for every result: one of `d_moving`, or else a symbolic zero."""
    found = iter(d_moving)
    return [
        next(found) if moves else ad.Zero(jax.typeof(a).to_tangent_aval())
        for a, moves in zip(results, moving_results, strict=True)
    ]


def jvp_with_checkpoints(
    size: int, primals: Sequence[Array], tangents: Sequence[MaybeZero], body: Jaxpr, loop: Loop
) -> tuple[list[Array], list[MaybeZero]]:
    """Like the JVP rule, but always with a checkpoint every `size` steps."""
    given = _nonzero(loop, primals, tangents)
    moving_results = find_moving_results(body, loop, _moving(given))
    run = _checkpointed(size)
    results, found = _jvp_by_jax(body, loop, loop.split(primals), given, moving_results, run)
    return results, _with_zeros(results, found, moving_results)


def _jvp_rule(
    primals: Sequence[Array], tangents: Sequence[MaybeZero], *, body: Jaxpr, loop: Loop
) -> tuple[list[Array], list[MaybeZero]]:
    operands = loop.split(primals)
    given = _nonzero(loop, primals, tangents)
    moving_results = find_moving_results(body, loop, _moving(given))
    if any(moving_results):
        # A part of the carry that starts to move at a later step needs real zeros at the first.
        d_carry = [
            jnp.zeros_like(a) if t is None and moves else t
            for a, t, moves in zip(operands.carry, given.carry, moving_results, strict=False)
        ]
        results, found = _jvp(body, loop, operands, given._replace(carry=d_carry), moving_results)
    else:
        results, found = row_scan_p.bind(*primals, body=body, loop=loop), []
    return results, _with_zeros(results, found, moving_results)


ad.primitive_jvps[row_scan_p] = _jvp_rule
