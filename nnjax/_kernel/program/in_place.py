"""Arranging a step so that a write to a few elements of an array need not copy the others."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from nnjax._jaxpr.equations import Equation, Variable, flatten, scan_layout, variables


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


def with_sparse_terms_added(
    equations: Sequence[Equation], results: Sequence[Any]
) -> list[Equation]:
    """The transpose of a read by index writes into zeros, which are then added to a cotangent.

    This adds to the elements of that cotangent themselves. It leaves dead equations behind.
    """
    reads = Counter(v for e in equations for v in e.inputs if isinstance(v, Variable))
    reads.update(variables(results))
    makers: dict[Variable, Equation] = {}
    # The sums that hold such writes, each as its other terms and those writes.
    sums: dict[Variable, tuple[list[Any], list[Equation]]] = {}
    found: list[Equation] = []

    def is_zero(value: Any) -> bool:
        if not isinstance(value, Variable):
            return isinstance(value, np.ndarray) and not value.any()
        maker = makers.get(value)
        return maker is not None and maker.name == "broadcast_in_dim" and is_zero(maker.inputs[0])

    def terms(value: Any) -> tuple[list[Any], list[Equation]]:
        is_read_once = isinstance(value, Variable) and reads[value] == 1
        return sums[value] if is_read_once and value in sums else ([value], [])

    for equation in equations:
        made = equation.outputs[0] if len(equation.outputs) == 1 else None
        makers |= dict.fromkeys(variables(equation.outputs), equation)
        replacement = [equation]
        if equation.name in ("dynamic_update_slice", "scatter-add") and made:
            if is_zero(equation.inputs[0]):
                sums[made] = [], [equation]
        elif equation.name == "add_any" and made:
            (a, first), (b, second) = map(terms, equation.inputs)
            if first or second:
                sums[made] = a + b, first + second
                replacement = _sum(equation, *sums[made])
        found += replacement
    return found


def _sum(add: Equation, dense: list[Any], writes: list[Equation]) -> list[Equation]:
    """Equations that define the result of `add`."""
    found: list[Equation] = []
    total, *others = dense or [writes[0].inputs[0]]
    for term in others:
        found.append(add._replace(inputs=[total, term], outputs=[Variable(add.outputs[0].aval)]))
        (total,) = found[-1].outputs
    for write in writes:
        _, *rest = write.inputs
        if write.name == "dynamic_update_slice":
            with write.original.ctx.manager:
                jaxpr = jax.make_jaxpr(_plus_window)(*(v.aval for v in write.original.invars))
            adding, (update,) = flatten(jaxpr, [total, *rest], write.source)
            found += adding
            rest[0] = update
        found.append(write._replace(inputs=[total, *rest], outputs=[Variable(add.outputs[0].aval)]))
        (total,) = found[-1].outputs
    return [*found[:-1], found[-1]._replace(outputs=add.outputs)]


def _plus_window(x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False) + update


def _writes(equation: Equation) -> bool:
    inner = (e for body in equation.bodies for e in body.equations)
    return equation.name == "dynamic_update_slice" or any(map(_writes, inner))
