"""Derivatives of a loop that stops early, as a loop with `until` does.

They equal those of a masked loop whose mask holds the steps that ran. So each rule here first runs
the loop to find that mask, and then hands the masked loop to the general rule, which it wraps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Literal
from jax.interpreters import ad

from nnjax._jaxpr.equations import holds
from nnjax._loop import derivative, stopping, transposition  # noqa: F401 (the general rules)
from nnjax._loop.loop import Loop, MaybeZero
from nnjax._loop.primitive import row_scan_p


def _jvp(
    general: Callable[..., Any],
    primals: Sequence[Array],
    tangents: Sequence[MaybeZero],
    *,
    body: Jaxpr,
    loop: Loop,
) -> tuple[list[Array], list[MaybeZero]]:
    if not loop.stops:
        return general(primals, tangents, body=body, loop=loop)
    steps = loop.counts(primals[0])[0]
    if not loop.is_chunk and isinstance(steps, int) and steps > 2 * stopping.CHUNK:
        # A masked loop's derivative has residuals and products for all steps, excluded or not.
        # With checkpoints, it skips the chunks that no row reaches, but recomputes the others.
        size = max(stopping.CHUNK, math.isqrt(steps))
        return derivative.jvp_with_checkpoints(size, primals, tangents, body, loop)
    # Forward mode cannot go through a `custom_vjp`, so a Hessian would fail on the loop that finds
    # the mask. The general rule computes its primal results with the rule's `fwd` function, which
    # can be differentiated again. So if there is such a rule, those results are returned.
    has_rule = holds(body.eqns, {"custom_vjp_call"})
    *results, ran = _with_steps_that_ran(
        lax.stop_gradient(primals) if has_rule else primals, body, loop
    )
    ran = checkpoint_name(ran, stopping.RAN)
    masked, d_results = general([ran, *primals[1:]], tangents, body=body, loop=_masked(loop))
    return masked if has_rule else results, d_results


def _transpose(
    general: Callable[..., Any],
    cotangents: Sequence[MaybeZero],
    *operands: Any,
    body: Jaxpr,
    loop: Loop,
) -> list[Array | None]:
    if not loop.stops:
        return general(cotangents, *operands, body=body, loop=loop)
    # The loop is linear in its undefined primals, so zeros in their place stop it at the same step.
    known = [ad.zeros_like_aval(a.aval) if ad.is_undefined_primal(a) else a for a in operands]
    ran = _with_steps_that_ran(known, body, loop)[-1]
    return general(cotangents, ran, *operands[1:], body=body, loop=_masked(loop))


def _with_steps_that_ran(operands: Sequence[Array], body: Jaxpr, loop: Loop) -> list[Array]:
    """Runs the loop. Returns its results, and last an extra y that is True at each step taken."""
    true = Literal(np.True_, body.outvars[0].aval)
    return row_scan_p.bind(*operands, body=body.replace(outvars=[*body.outvars, true]), loop=loop)


def _masked(loop: Loop) -> Loop:
    return dataclasses.replace(loop, masked=True, stops=False)


ad.primitive_jvps[row_scan_p] = functools.partial(_jvp, ad.primitive_jvps[row_scan_p])
ad.primitive_transposes[row_scan_p] = functools.partial(
    _transpose, ad.primitive_transposes[row_scan_p]
)
