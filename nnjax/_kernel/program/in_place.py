"""Arranging a step so that a write to a few elements of an array need not copy the others."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from nnjax._jaxpr.equations import Equation, Variable, scan_layout, variables


def overwritten(equation: Equation) -> Sequence[int]:
    """The operands whose memory it would like to take for its results."""
    original = equation.original
    if not _writes(equation):
        return []
    if equation.name == "cond":
        return [*handed_on(equation).values()]
    if equation.name == "scan":
        types = ([v.aval for v in side] for side in (original.invars, original.outvars))
        start, carried = scan_layout(original.params["jaxpr"], *types)
        return range(start, start + carried)
    if equation.name == "while":
        return range(len(original.invars) - len(original.outvars), len(original.invars))
    return range(1)


def handed_on(cond: Equation) -> dict[int, int]:
    """For each result that some branch leaves as it was, the operand that it is."""
    operands = {
        v: i
        for i, v in enumerate(cond.inputs[: len(cond.original.invars)])
        if i and isinstance(v, Variable)
    }
    found: dict[int, int] = {}
    for body in cond.bodies:
        for number, result in enumerate(body.results):
            if isinstance(result, Variable) and result in operands and number not in found:
                found[number] = operands.pop(result)
    return found


def with_writes_last(equations: Sequence[Equation]) -> list[Equation]:
    """In an order in which an array's other readers come before a write to it, where they can."""
    makers = {v: i for i, e in enumerate(equations) for v in variables(e.outputs)}
    awaited = [{makers[v] for v in variables(e.inputs) if v in makers} for e in equations]
    readers = defaultdict(list)
    for i, earlier in enumerate(awaited):
        for j in earlier:
            readers[j].append(i)
    keys = [(bool(overwritten(equation)), i) for i, equation in enumerate(equations)]
    ready, found = sorted(key for key in keys if not awaited[key[1]]), []
    while ready:
        _, i = heapq.heappop(ready)
        found.append(equations[i])
        for reader in readers[i]:
            awaited[reader].remove(i)
            if not awaited[reader]:
                heapq.heappush(ready, keys[reader])
    return found


def _writes(equation: Equation) -> bool:
    inner = (e for body in equation.bodies for e in body.equations)
    return equation.name == "dynamic_update_slice" or any(map(_writes, inner))
