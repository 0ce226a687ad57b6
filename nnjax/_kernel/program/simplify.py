"""Rewrites a step into the few primitives that a program has.

One pass applies `rules` recursively and eliminates common subexpressions. It also opens each loop
or branch that remains: the jaxprs become simplified `bodies`, and invariant work is hoisted out.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr

from nnjax._jaxpr.equations import (
    Atom,
    Body,
    Equation,
    Variable,
    flatten,
    inputs_of,
    may_not_end,
    pruned,
    type_of,
    variables,
)
from nnjax._jaxpr.step import Step
from nnjax._kernel.program import algorithms, repeats, rules
from nnjax._kernel.program.in_place import consts_and_carries
from nnjax._kernel.program.numbers import Numbers
from nnjax._kernel.program.padded_sums import with_pads_joined
from nnjax._kernel.program.support import dtypes_in, is_product_in_c

# If an inner loop picks a matrix of more elements than this from a stack, the product stays a
# `Product` stage, so that the rows share each pass over the matrix.
_SMALL_MATRIX = 2**10

_UNREAD = np.zeros((), np.float32)  # stands for a result of a body that nothing reads


def simplify(step: Step, *, any_size: bool, platform: str = "cpu") -> Step:
    """Returns the simplified step. Only work that differs between rows is rewritten.

    XLA computes the rest. Unless `any_size` is set, the sorts, factorizations and convolutions
    that are large enough for XLA to be faster are also left as they are. On a GPU they always are.
    """
    simplifier = _Simplifier(step, any_size, platform)
    equations, results = simplifier.run(step.equations, step.results, in_region=False)
    return dataclasses.replace(step, equations=equations, results=results)


class _Scope(NamedTuple):
    """The output so far for the step, or for one body of a region."""

    equations: list[Equation]
    seen: dict[Hashable, Equation]  # by signature, including those that were rewritten
    in_region: bool


class _Simplifier:
    def __init__(self, step: Step, any_size: bool, platform: str) -> None:
        self._any_size, self._platform = any_size, platform
        self._outside = _outside_the_loop(step, platform)
        self._numbers = Numbers()
        self._replaced: dict[Variable, Atom] = {}
        self._shared = set(step.consts)  # the same for all rows, steps and inner iterations
        self._uniform = set(step.consts)  # the same for all rows, as an inner loop's counter is

    def run(
        self, equations: Sequence[Equation], results: Sequence[Atom], in_region: bool
    ) -> tuple[list[Equation], list[Atom]]:
        found = _Scope([], {}, in_region)
        equations = with_pads_joined(equations)
        for equation in pruned(equations, results):
            self._add(equation, found)
        results = [*map(self._read, results)]
        return pruned(found.equations, results), results

    def _read(self, value: Atom) -> Atom:
        return self._replaced.get(value, value) if isinstance(value, Variable) else value

    def _add(self, equation: Equation, found: _Scope, *, keeps_loops: bool = False) -> None:
        """Adds the equation to `found`, or else the equations that it is rewritten to.

        With `keeps_loops`, a `scan` is not unrolled however short it is.
        """
        equation = self._numbers.in_selects(
            equation._replace(inputs=[*map(self._read, equation.inputs)])
        )
        signature = repeats.signature(equation)
        if signature is not None and self._reuse(equation, found.seen.get(signature)):
            return
        found.seen[signature] = equation
        read, outputs = variables(equation.inputs), variables(equation.outputs)
        if self._uniform.issuperset(read):
            self._uniform.update(outputs)
        if self._shared.issuperset(read) and not (found.in_region and may_not_end(equation)):
            self._shared.update(outputs)
        elif not (
            self._stays_a_product(equation)
            or self._is_for_xla(equation)
            or (keeps_loops and equation.name == "scan")
        ) and (rewritten := rules.rewritten(equation, self._platform, self._shared)):
            for inner in rewritten[0]:
                if not self._outside.isdisjoint(outputs):
                    self._outside.update(variables(inner.outputs))
                self._add(inner, found, keeps_loops=equation.name in algorithms.ALGORITHMS)
            self._replaced.update(zip(equation.outputs, map(self._read, rewritten[1]), strict=True))
            return
        elif _can_be_opened(equation):
            equation = self._opened(equation, found.equations)
        found.equations.append(equation)

    def _reuse(self, equation: Equation, earlier: Equation | None) -> bool:
        """Replaces the equation's outputs by those of an equal `earlier` one, if there is one.

        Returns whether it did. It cannot if `earlier` has dropped an output that is needed.
        """
        if earlier is None:
            return False
        pairs = [(v, old) for v, old in zip(equation.outputs, earlier.outputs, strict=True) if v]
        if any(old is None for _, old in pairs):
            return False
        self._replaced.update((v, self._read(old)) for v, old in pairs)
        return True

    def _is_for_xla(self, equation: Equation) -> bool:
        """Whether to leave one of the `ALGORITHMS` to XLA: it is large, or it can be hoisted."""
        if equation.name not in algorithms.ALGORITHMS:
            return False
        if not self._outside.isdisjoint(equation.outputs):
            return True
        any_size = self._any_size and self._platform != "cuda"
        return not (any_size or algorithms.is_small(equation.original))

    def _stays_a_product(self, equation: Equation) -> bool:
        """Whether the equation is a `dot_general` that becomes a `Product` stage.

        One operand must be a shared matrix. On a CPU it may instead be a large matrix that is the
        same for all rows, such as one that an inner loop picks from a stack.
        """
        if equation.name != "dot_general":
            return False
        given, made = dtypes_in(equation)
        if self._platform == "c" and not is_product_in_c(given, made):
            return False
        sides = zip(equation.inputs, *equation.original.params["dimension_numbers"], strict=True)
        matrices = [v for v, summed, batch in sides if type_of(v).ndim > len(summed) + len(batch)]
        if any(self._shared.issuperset(variables([v])) for v in matrices):
            return True
        if self._platform != "cpu" or any(
            self._shared.issuperset(variables([v])) for v in equation.inputs
        ):
            return False
        dtypes = {*given, *made}
        picked = (v for v in matrices if v in self._uniform and v.aval.size > _SMALL_MATRIX)
        return any(picked) and dtypes in ({np.dtype(np.float32)}, {np.dtype(np.float64)})

    def _opened(self, equation: Equation, before: list[Equation]) -> Equation:
        """Returns a loop or a branch with simplified `bodies`.

        Equations that do not depend on a body's own inputs are hoisted, by appending them to
        `before`.
        """
        bodies = []
        for jaxpr, given, count, wanted in _parts(equation):
            inputs = [Variable(aval) for aval in jaxpr.in_avals[len(given) :]]
            if equation.name == "scan":  # a counter that starts the same for all rows stays so
                starts = equation.inputs[len(given) :]
                for i, (v, start) in enumerate(zip(inputs, starts, strict=True)):
                    counts = i >= count or getattr(v.aval.dtype, "kind", "") in "iu"
                    if counts and self._uniform.issuperset(variables([start])):
                        self._uniform.add(v)
            equations, results = flatten(jaxpr, [*given, *inputs], equation.source)
            results = [r if w else _UNREAD for r, w in zip(results, wanted, strict=True)]
            equations, results = self.run(equations, results, in_region=True)

            inner = set(inputs)
            staying = []
            for e in equations:
                # Per-row work stays inside a branch, since the row may not take the branch.
                in_branch = equation.name == "cond" and self._shared.isdisjoint(e.outputs)
                if in_branch or may_not_end(e) or not inner.isdisjoint(variables(e.inputs)):
                    staying.append(e)
                    inner.update(variables(e.outputs))
                else:
                    before.append(e)
            read = [*inputs_of(staying), *variables(results)]
            known = inner.union(variables(equation.inputs))
            captured = [v for v in variables(read) if v not in known]
            equation = equation._replace(inputs=equation.inputs + captured)
            bodies.append(Body(inputs, staying, results))
        return equation._replace(bodies=tuple(bodies))


def _outside_the_loop(step: Step, platform: str) -> set[Variable]:
    """Returns the variables that XLA can compute outside the loop.

    Those do not change between steps. On a GPU they also include every variable that is not on a
    path from one carry to the next, since XLA computes it for all the steps at once.
    """
    made = {v for equation in step.equations for v in variables(equation.outputs)}
    if platform != "cuda":
        return made - step.per_step()
    to_carry = step.needed(step.results[: len(step.carry)])
    return made - step.dependents(step.carry).intersection(v for e in to_carry for v in e.outputs)


def _can_be_opened(equation: Equation) -> bool:
    # The branches for other platforms may hold primitives that cannot be lowered on this one.
    by_platform = equation.original.params.get("branches_platforms") is not None
    return equation.name in rules.REGIONS and not by_platform and not rules.unhandled(equation)


def _parts(equation: Equation) -> list[tuple[ClosedJaxpr, list[Atom], int, list[bool]]]:
    """Describes each jaxpr of a loop or a branch.

    Each tuple has the jaxpr, the operands that its leading inputs are bound to, the number of
    carried inputs that follow those, and whether each of its results is read.
    """
    original, params, inputs = equation.original, equation.original.params, equation.inputs
    wanted = [v is not None for v in equation.outputs]
    if equation.name == "cond":
        return [(branch, inputs[1:], 0, wanted) for branch in params["branches"]]
    if equation.name == "while":
        a, b = params["cond_nconsts"], params["body_nconsts"]
        count = len(wanted)
        return [
            (params["cond_jaxpr"], inputs[:a], count, [True]),
            (params["body_jaxpr"], inputs[a : a + b], count, [True] * count),
        ]
    start, carried = consts_and_carries(original)
    return [(params["jaxpr"], inputs[:start], carried, [True] * carried + wanted[carried:])]
