"""Derivatives of a loop that stops. They are those of a masked loop over the steps that ran.

Each rule here takes such a loop, and hands a masked one to the general rule that it wraps.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal
from jax.interpreters import ad

from nnjax._jaxpr.equations import holds
from nnjax._loop import derivative, stopping, transposition  # noqa: F401 (the general rules)
from nnjax._loop.checkpoints import with_checkpoints
from nnjax._loop.linear.tangents import is_inexact
from nnjax._loop.linearized import find_moving_results
from nnjax._loop.loop import Loop, for_each_member
from nnjax._loop.primitive import row_scan_p


def _jvp(general: Callable[..., Any], primals: Any, tangents: Any, *, body: Any, loop: Loop) -> Any:
    if not loop.stops:
        return general(primals, tangents, body=body, loop=loop)
    steps = loop.counts(primals[0])[0]
    if not loop.is_chunk and isinstance(steps, int) and steps > 2 * stopping.CHUNK:
        return _jvp_in_chunks(max(stopping.CHUNK, math.isqrt(steps)), primals, tangents, body, loop)
    # A second derivative in forward mode cannot go through a `custom_vjp`. The general rule's
    # results come from its forward function, so they allow one.
    has_rule = holds(body.eqns, {"custom_vjp_call"})
    *results, ran = _with_steps_that_ran(
        lax.stop_gradient(primals) if has_rule else primals, body, loop
    )
    ran = checkpoint_name(ran, stopping.RAN)
    masked, d_results = general([ran, *primals[1:]], tangents, body=body, loop=_masked(loop))
    return masked if has_rule else results, d_results


def _jvp_in_chunks(size: int, primals: Any, tangents: Any, body: Any, loop: Loop) -> Any:
    """A masked loop's derivative has records and products for all steps, excluded or not.

    Chunks that no row reaches are left out whole, at the price of computing the others again.
    """
    moves = [
        is_inexact(jax.typeof(a)) and not isinstance(t, ad.Zero)
        for a, t in zip(primals, tangents, strict=True)
    ]
    moving_results = find_moving_results(body, loop, moves[1:])

    @for_each_member
    def chunked(body: Any, loop: Loop, operands: Any) -> list[Array]:
        return with_checkpoints(size, body, loop, operands)

    def run(*moved: Array) -> tuple[list[Array], list[Array]]:
        given = iter(moved)
        operands = [next(given) if m else a for a, m in zip(primals, moves, strict=True)]
        results = chunked(body, loop, loop.split(operands))
        return [*itertools.compress(results, moving_results)], results

    at, d_at = ([*itertools.compress(side, moves)] for side in (primals, tangents))
    _, found, results = jax.jvp(run, at, d_at, has_aux=True)
    found = iter(found)
    return results, [
        next(found) if m else ad.Zero(jax.typeof(a).to_tangent_aval())
        for a, m in zip(results, moving_results, strict=True)
    ]


def _transpose(
    general: Callable[..., Any], cotangents: Any, *operands: Any, body: Any, loop: Loop
) -> Any:
    if not loop.stops:
        return general(cotangents, *operands, body=body, loop=loop)
    # The loop is linear in the unknown operands, so they have no say in where it stops.
    known = [ad.zeros_like_aval(a.aval) if ad.is_undefined_primal(a) else a for a in operands]
    ran = _with_steps_that_ran(known, body, loop)[-1]
    return general(cotangents, ran, *operands[1:], body=body, loop=_masked(loop))


def _with_steps_that_ran(operands: Sequence[Array], body: Any, loop: Loop) -> list[Array]:
    """The loop's results, and then one more y that is True at each step that is taken."""
    true = Literal(np.True_, body.outvars[0].aval)
    return row_scan_p.bind(*operands, body=body.replace(outvars=[*body.outvars, true]), loop=loop)


def _masked(loop: Loop) -> Loop:
    return dataclasses.replace(loop, masked=True, stops=False)


ad.primitive_jvps[row_scan_p] = functools.partial(_jvp, ad.primitive_jvps[row_scan_p])
ad.primitive_transposes[row_scan_p] = functools.partial(
    _transpose, ad.primitive_transposes[row_scan_p]
)
