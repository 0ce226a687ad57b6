"""Runs a function on the self-test's inputs, to find the outputs that the test should expect.

The inputs may be random, and on such inputs a `while` loop may never end. So this interpreter
counts iterations, and stops every loop at a limit.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from nnjax._jaxpr.equations import ALL_CALLS, Equation, may_not_end, scan_layout
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.parameters import taken_by
from nnjax._jaxpr.rewrites import mapped_while
from nnjax._jaxpr.step import Step
from nnjax._kernel.program.rules import rule_for

MOST_ITERATIONS = 2**18  # in total, for all the `while` loops in one call

Counted = tuple[list[Array], Array]  # some values, and the number of iterations so far


def trial(f: Callable[..., list[Array]], nudge: Array, *arguments: Array) -> Counted:
    """Returns the results of `f(*arguments)`, and the number of iterations of its `while` loops.

    If that number reaches `MOST_ITERATIONS`, the loops were cut short and the results are wrong.

    Each float argument, and each float that f converts from an integer outside its loops and
    branches, is perturbed by a relative error of up to `nudge`. That shows how far rounding errors
    can move the results.
    """

    def nudged(a: Array) -> Array:
        if a.dtype not in (np.float32, np.float64):
            return a
        noise = jnp.sin(jnp.arange(1, a.size + 1, dtype=np.float32) * (1e6 * nudge))
        return a * (1 + nudge * noise).reshape(a.shape).astype(a.dtype)

    return _evaluate(jax.make_jaxpr(f)(*arguments), [*map(nudged, arguments)], jnp.int32(0), nudged)


def _evaluate(
    jaxpr: ClosedJaxpr,
    arguments: Sequence[Array],
    count: Array,
    nudged: Callable[[Array], Array] = lambda a: a,
) -> Counted:
    """Returns the jaxpr's results, and `count` plus the iterations of its `while` loops."""

    def apply(equation: Equation, *operands: Array) -> Sequence[Array]:
        nonlocal count
        if may_not_end(equation):
            results, count = _region(equation, operands, count)
            return results
        if equation.name == "convert_element_type" and operands[0].dtype.kind in "iu":
            return [*map(nudged, bind(equation, *operands))]
        return bind(equation, *operands)

    step = Step.read(jaxpr, calls=ALL_CALLS)
    return interpret(step.equations, step.results, assign(step.xs, arguments), apply), count


def _region(equation: Equation, operands: Sequence[Array], count: Array) -> Counted:
    """Like `_evaluate`, for one equation that is or contains a `while` loop."""
    original, params = equation.original, equation.original.params
    if equation.name == "cond":
        branches = (lambda b=b: _evaluate(b, operands[1:], count) for b in params["branches"])
        return lax.switch(operands[0], [*branches])
    if equation.name == "scan":
        start, carried = scan_layout(params["jaxpr"], operands, [v.aval for v in original.outvars])

        def body(state: Counted, xs: Sequence[Array]) -> tuple[Counted, list[Array]]:
            carry, count = state
            results, count = _evaluate(params["jaxpr"], [*operands[:start], *carry, *xs], count)
            return (results[:carried], count), results[carried:]

        first, xs = [*operands[start : start + carried]], operands[start + carried :]
        (carry, count), ys = lax.scan(body, (first, count), xs, params["length"], params["reverse"])
        return carry + ys, count
    if equation.name == "while" and not mapped_while.is_mapped(original):
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(carry: list[Array], count: Array) -> tuple[Array, Counted]:
            (goes_on,), count = _evaluate(params["cond_jaxpr"], [*operands[:a], *carry], count)
            return goes_on & (count < MOST_ITERATIONS), (carry, count)

        def advance(state: tuple[Array, Counted]) -> tuple[Array, Counted]:
            _, (carry, count) = state
            return tested(*_evaluate(params["body_jaxpr"], [*operands[a:b], *carry], count + 1))

        return lax.while_loop(lambda state: state[0], advance, tested([*operands[b:]], count))[1]
    rule = rule_for(equation.name)
    assert rule, "any other primitive that holds a loop would have been refused"
    jaxpr = jax.make_jaxpr(lambda *a: rule(*a, **taken_by(rule, original)))(*operands)
    return _evaluate(jaxpr, operands, count)
