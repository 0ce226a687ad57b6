"""`explain`: it lowers a function, and finds in its jaxpr the loops whose outcomes it observed."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from nnjax._base import checks
from nnjax._base.source import Origin, Source, calling_line, user_line
from nnjax._loop.explanation import ExplainedLoop, Explanation, Place
from nnjax._loop.loop import Loop
from nnjax._loop.marks import mark_p
from nnjax._loop.outcomes import Outcome, explaining, key_of, reasons
from nnjax._loop.primitive import row_scan_p

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Tells where each of nnjax's loops in `f(*args, **kwargs)` runs, and why.

    It traces and lowers `f` as `jax.jit` would, under the `implementation` that is in force, and
    runs nothing. Under `"kernel"` it reports what would raise. To see a gradient's loops, pass
    `jax.grad(f)`. A loop whose results `f` does not return is left out, as jit leaves it out.

    Args:
        f: Any function that can be jitted. It may be jitted already.
        *args: Its arguments. The arrays among their leaves are traced, and a
            `jax.ShapeDtypeStruct` can stand for one. Other leaves, such as numbers, strings and
            functions, reach `f` as they are.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A report to print. Its `on_kernel` is True if there are loops and all run on a kernel.
            Each of its `loops` has an `on_kernel` too, and a `line`, a `role`, `steps`, `rows`,
            `runs_on`, `notes`, and `reasons` with a `cause` and a `line` each.
    """
    if not callable(f):
        raise TypeError(
            f"f must be a function, got {checks.describe(f)}. Pass the function and then its "
            "arguments, as in explain(f, x)."
        )
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}

    def call(arrays: dict[int, Any]) -> list[Any]:
        given = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, given)
        return [a for a in jax.tree.leaves(f(*args, **kwargs)) if isinstance(a, _ARRAYS)]

    with explaining() as outcomes, jax.disable_jit(False):
        traced = jax.jit(call).trace(arrays)
        traced.lower()
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    return Explanation(tuple(_Finder(outcomes, calling_line()).loops(jaxpr, _Around())))


class _Around(NamedTuple):
    """The calls and loops around an equation."""

    source: Source = ()
    lengths: tuple[int, ...] = ()  # of the scans


class _Finder(NamedTuple):
    """A loop with no outcome was not lowered. It is in a kernel, or for another platform."""

    outcomes: Mapping[Hashable, Outcome]
    caller: str | None  # the line to give where `f` is itself one of our operators

    def loops(self, jaxpr: Any, around: _Around) -> Iterator[ExplainedLoop]:
        marks: dict[Hashable, list[Any]] = {}
        for equation in jaxpr.eqns:
            fallback: Any = equation.params["fallback"] if equation.primitive is mark_p else None
            if fallback in self.outcomes and _is_a_loop(fallback.loop, fallback.steps):
                # A scan runs one way. Only a loop of one step has both ways in one jaxpr.
                is_backward = equation.params["role"].count("backward") % 2
                marks.setdefault((fallback, is_backward), []).append(equation)
        for group in marks.values():
            yield self._plain_scan(group, around._replace(source=_within(around, group[0], jaxpr)))
        for equation in jaxpr.eqns:
            here = around._replace(source=_within(around, equation, jaxpr))
            if equation.primitive is row_scan_p:
                yield from self._row_scan(equation, here)
                continue
            if equation.primitive.name == "scan":
                here = here._replace(lengths=(*around.lengths, equation.params["length"]))
            for inner in jaxprs_in_params(equation.params):
                yield from self.loops(inner, here)

    def _row_scan(self, equation: Any, around: _Around) -> Iterator[ExplainedLoop]:
        body, loop = equation.params["body"], equation.params["loop"]
        types = [v.aval for v in equation.invars]
        if not (outcome := self.outcomes.get(key_of(body, loop, types))):
            return
        steps, rows = loop.counts(types[0])
        rows *= math.prod(types[0].shape[: len(loop.members)])
        notes = _repeats(loop, around.lengths)
        # A scan that stops takes every step as a chunk, in order to ask between them.
        if (outcome.chunk or steps) < steps and (outcome.kernel or not loop.stops):
            notes.append(f"It runs in chunks of at most {outcome.chunk:,} steps.")
        inner = [*self.loops(outcome.jaxpr, around)] if outcome.jaxpr else []
        if outcome.kernel and outcome.jaxpr and not inner:
            notes.append("The loops inside its step are part of the kernel.")
        if _is_a_loop(loop, steps):
            yield self._explained(loop, loop.role, steps, rows, outcome, around.source, notes)
        yield from inner

    def _plain_scan(self, marks: list[Any], around: _Around) -> ExplainedLoop:
        fallback = marks[0].params["fallback"]
        role = " and ".join(sorted({mark.params["role"] for mark in marks}, key=_order_of_role))
        rows, outcome = max(mark.params["rows"] for mark in marks), self.outcomes[fallback]
        # The innermost scan is the loop itself.
        notes = _repeats(fallback.loop, around.lengths[: -1 if fallback.steps != 1 else None])
        return self._explained(
            fallback.loop, role, fallback.steps, rows, outcome, around.source, notes
        )

    def _explained(
        self,
        loop: Loop,
        role: str,
        steps: int,
        rows: int,
        outcome: Outcome,
        source: Source,
        notes: list[str],
    ) -> ExplainedLoop:
        place: Place = "refused" if loop.implementation == "kernel" else "scan"
        if outcome.kernel:
            place = "cpu kernel" if outcome.kernel == "cpu" else "gpu kernel"
        if loop.stops:
            notes = ["It ends early, once `until` holds for every row.", *notes]
        return ExplainedLoop(
            line=user_line(source) or self.caller,
            role=role,
            steps=steps,
            rows=rows,
            runs_on=place,
            reasons=tuple(reasons(outcome.obstacles)),
            notes=tuple(notes),
        )


def _is_a_loop(loop: Loop, steps: int) -> bool:
    """One step under "scan" is ordinary code. We use it for its mask, as in `nnjax.step`."""
    return steps != 1 or loop.implementation != "scan"


def _within(around: _Around, equation: Any, jaxpr: Any) -> Source:
    return Origin.of(equation, jaxpr), *around.source


def _order_of_role(role: str) -> tuple[int, bool]:
    return role.count(" of "), role != "forward"


def _repeats(loop: Loop, lengths: tuple[int, ...]) -> list[str]:
    times = math.prod(lengths)
    if times == 1:
        return []
    what = "one chunk of a longer loop" if loop.is_chunk else "inside a lax.scan"
    return [f"It is {what}, and runs up to {times:,} times."]
