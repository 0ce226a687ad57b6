"""Finds which updates can be made in place, so that `x.at[i].set(y)` need not copy x."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from nnjax._jaxpr.equations import Equation, JaxEquation, Variable, scan_layout, variables


def overwritten(equation: Equation) -> Sequence[int]:
    """Returns the positions of the operands that the equation would like to update in place.

    Only a `dynamic_update_slice` has any, or a loop or a branch that contains one.
    """
    original = equation.original
    if not _has_update(equation):
        return []
    if equation.name == "cond":
        return [*handed_on(equation).values()]
    if equation.name == "scan":
        start, carried = consts_and_carries(original)
        return range(start, start + carried)
    if equation.name == "while":
        return range(len(original.invars) - len(original.outvars), len(original.invars))
    return range(1)


def consts_and_carries(scan: JaxEquation) -> tuple[int, int]:
    """Returns how many of a `scan`'s operands are consts, and how many are carried."""
    operands, results = ([v.aval for v in side] for side in (scan.invars, scan.outvars))
    return scan_layout(scan.params["jaxpr"], operands, results)


def handed_on(cond: Equation) -> dict[int, int]:
    """Finds the operands that some branch returns unchanged, as {result index: operand index}."""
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
    """Sorts the equations topologically, with each in-place update as late as possible.

    The other readers of an array then come first where they can, and the update needs no copy.
    """
    makers = {v: i for i, e in enumerate(equations) for v in variables(e.outputs)}
    awaited = [{makers[v] for v in variables(e.inputs) if v in makers} for e in equations]
    readers = defaultdict(list)
    for i, earlier in enumerate(awaited):
        for j in earlier:
            readers[j].append(i)
    keys = [(bool(overwritten(equation)), i) for i, equation in enumerate(equations)]
    ready = sorted(key for key in keys if not awaited[key[1]])
    found = []
    while ready:
        _, i = heapq.heappop(ready)
        found.append(equations[i])
        for reader in readers[i]:
            awaited[reader].remove(i)
            if not awaited[reader]:
                heapq.heappush(ready, keys[reader])
    return found


def _has_update(equation: Equation) -> bool:
    inner = (e for body in equation.bodies for e in body.equations)
    return equation.name == "dynamic_update_slice" or any(map(_has_update, inner))
