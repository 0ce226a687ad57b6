"""`nnjax.explain`, which reports where each loop runs.

It lowers the function while `outcomes.py` records the real decision for each loop. It then walks
the function's jaxpr, and matches each loop that it finds with its outcome.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters import partial_eval

from nnjax._base import checks
from nnjax._base.source import Origin, Source, calling_line, user_line
from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import JaxEquation
from nnjax._loop.explanation import ExplainedLoop, Explanation, Place
from nnjax._loop.loop import Loop
from nnjax._loop.marks import mark_p
from nnjax._loop.outcomes import Outcome, explaining, key_of, reasons
from nnjax._loop.primitive import row_scan_p

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct


def explain(f: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree) -> Explanation:
    """Reports whether each nnjax loop in `f(*args, **kwargs)` runs on a kernel, and if not, why.

    It traces and lowers `f` as `jax.jit` would, under the current `nnjax.implementation`, and
    runs nothing. Under `"kernel"`, a loop that would raise an error is reported instead. To see
    a gradient's loops, pass `jax.grad(f)`. A loop that the results of `f` do not depend on is
    left out, since jit removes it as dead code.

    Args:
        f: Any function that can be jitted. It may be jitted already.
        *args: Its arguments. The arrays among their leaves are traced, and a
            `jax.ShapeDtypeStruct` can stand for one. Other leaves, such as numbers, strings and
            functions, reach `f` as they are.
        **kwargs: Its keyword arguments, which are treated in the same way.

    Returns:
        A report to print. Its `on_kernel` is True if there are loops and all run on a kernel.
            Each of its `loops` has the attributes `on_kernel`, `line`, `role`, `steps`, `rows`,
            `runs_on`, `notes` and `reasons`. Each reason has a `cause` and a `line`.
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
    lengths: tuple[int, ...] = ()  # of the enclosing scans, outermost first


class _Finder(NamedTuple):
    """Finds the loops in a jaxpr, and pairs each with its recorded outcome.

    A loop with no outcome was never lowered, and is skipped. It is either inside another loop's
    kernel, or in a branch for another platform.
    """

    outcomes: Mapping[Hashable, Outcome]
    caller: str | None  # the line to give where `f` is itself one of our operators

    def loops(self, jaxpr: Jaxpr, around: _Around) -> Iterator[ExplainedLoop]:
        marks: dict[Hashable, list[JaxEquation]] = {}
        for equation in jaxpr.eqns:
            fallback: Any = equation.params["fallback"] if equation.primitive is mark_p else None
            if fallback in self.outcomes and _is_a_loop(fallback.loop, fallback.steps):
                # A loop of one step has no scan around it, so its forward and backward marks can
                # be in one jaxpr. They are reported as two loops.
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

    def _row_scan(self, equation: JaxEquation, around: _Around) -> Iterator[ExplainedLoop]:
        body, loop = equation.params["body"], equation.params["loop"]
        types = [v.aval for v in equation.invars]
        if not (outcome := self.outcomes.get(key_of(body, loop, types))):
            return
        steps, rows = loop.counts(types[0])
        rows *= math.prod(types[0].shape[: len(loop.members)])
        notes = _repeats(loop, around.lengths)
        # A scan that stops always runs in chunks, to test for its end, so that needs no note.
        if (outcome.chunk or steps) < steps and (outcome.kernel or not loop.stops):
            notes.append(f"It runs in chunks of at most {outcome.chunk:,} steps.")
        inner = [*self.loops(outcome.jaxpr, around)] if outcome.jaxpr else []
        if outcome.kernel and outcome.jaxpr and not inner:
            notes.append("The loops inside its step are part of the kernel.")
        if _is_a_loop(loop, steps):
            yield self._explained(loop, loop.role, steps, rows, outcome, around.source, notes)
        yield from inner

    def _plain_scan(self, marks: list[JaxEquation], around: _Around) -> ExplainedLoop:
        """Describes a loop that fell back to a `lax.scan`, from the marks in the scan's body."""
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
    """Whether to report the loop. One step under "scan" is only masked code, as in `nnjax.step`."""
    return steps != 1 or loop.implementation != "scan"


def _within(around: _Around, equation: JaxEquation, jaxpr: Jaxpr) -> Source:
    return Origin.of(equation, jaxpr), *around.source


def _order_of_role(role: str) -> tuple[int, bool]:
    return role.count(" of "), role != "forward"


def _repeats(loop: Loop, lengths: tuple[int, ...]) -> list[str]:
    times = math.prod(lengths)
    if times == 1:
        return []
    what = "one chunk of a longer loop" if loop.is_chunk else "inside a lax.scan"
    return [f"It is {what}, and runs up to {times:,} times."]
