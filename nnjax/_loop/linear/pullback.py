"""Transposing the linear equations of a step, from its results' cotangents to its inputs'.

`jax.linear_transpose` handles most equations, but two kinds would be slow with it:

- It transposes a read by index, such as `table[i]`, into a whole array that is mostly zeros. Here
  the cotangent is added in place to the table's accumulated cotangent.
- It splits a `cond` or a `scan` into a primal and a linear one, with copies of the weights between
  them. Here each stays one equation, which recomputes its residuals inside.
"""

import functools
from collections.abc import Sequence, Set

import jax
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from nnjax._base.types import PyTree
from nnjax._jaxpr.equations import Equation, Variable, inputs_of, needed, variables
from nnjax._jaxpr.interpreter import Known, assign, interpret
from nnjax._jaxpr.step import Step
from nnjax._loop.linear import regions
from nnjax._loop.linear.tangents import READS

# These are or have opaque functions, but all their results are linear if any operand is.
_LINEAR_CALLS = ("custom_lin", "custom_linear_solve", "scatter-add", "scatter-sub")


def pull_back(
    step: Step,
    known: Known,
    linear: Sequence[Variable],
    d_results: Sequence[Array | None],
    sums: Known,
) -> list[Array]:
    """Returns the cotangents of the `linear` inputs, given those of the step's results.

    In `d_results`, None stands for zero. `known` has the primal inputs, from which the residuals
    are computed. If an input has an accumulator in `sums`, its cotangent is added to that.
    """
    moving = step.dependents(linear)
    cotangents = dict(sums)
    for result, cotangent in zip(step.results, d_results, strict=True):
        if cotangent is not None and moving.intersection(variables([result])):
            _add(cotangents, result, cotangent)
    equations = [e for e in step.needed(cotangents) if not moving.isdisjoint(e.outputs)]
    residuals = [v for v in inputs_of(equations) if v not in moving]
    known = assign(residuals, step.evaluate(residuals, known))

    # A call may return both primal and linear results, and only JAX can tell which are which.
    # So JAX transposes everything from the first such call onwards.
    count = next((i for i, e in enumerate(equations) if not _is_linear(e, moving)), len(equations))
    groups = regions.grouped(equations[:count], lambda e: e.name in READS or regions.is_region(e))
    _by_jax(equations[count:], known, cotangents)
    for group in reversed(groups):
        equation = group[0]
        if regions.is_region(equation):
            (_cond if equation.name == "cond" else _scan)(equation, known, cotangents)
        elif equation.name in READS and {equation.inputs[0], *equation.outputs} <= {*cotangents}:
            _read(equation, known, cotangents)
        else:
            _by_jax(group, known, cotangents)
    return [cotangents[v] if v in cotangents else _zero(v) for v in linear]


def _add(cotangents: Known, variable: Variable, term: Array) -> None:
    cotangents[variable] = cotangents[variable] + term if variable in cotangents else term


def _zero(variable: Variable) -> Array:
    return regions.zeros(variable.aval)


def _is_linear(equation: Equation, moving: Set[Variable]) -> bool:
    """Whether all the equation's live results are sure to depend on its `moving` operands."""
    if not regions.is_region(equation):
        return equation.name in _LINEAR_CALLS or not any(jaxprs_in_params(equation.original.params))
    unmoved = {i for i, v in enumerate(equation.outputs) if v is not None}
    for body, outer in regions.bodies(equation):
        inside = body.reached(regions.among(outer, moving))
        linear = (e for e in body.equations if not inside.isdisjoint(e.outputs))
        if not inside.issuperset(body.carry) or not all(_is_linear(e, inside) for e in linear):
            return False
        unmoved -= {i for i, r in enumerate(body.results) if inside.intersection(variables([r]))}
        unmoved -= {*range(len(body.carry))}
    return not unmoved


def _by_jax(equations: list[Equation], known: Known, cotangents: Known) -> None:
    """Transposes the equations with JAX, and adds their inputs' cotangents to `cotangents`."""
    made = variables(v for equation in equations for v in equation.outputs)
    if not (outputs := [v for v in made if v in cotangents]):
        return
    equations, others = needed(equations, outputs), {*known, *made}
    inputs = [v for v in inputs_of(equations) if v not in others]

    def f(*moved: Array) -> list[Array]:
        return interpret(equations, outputs, known | assign(inputs, moved))

    found = jax.linear_transpose(f, *(v.aval for v in inputs))([cotangents[v] for v in outputs])
    for variable, term in zip(inputs, found, strict=True):
        _add(cotangents, variable, term)


def _read(equation: Equation, known: Known, cotangents: Known) -> None:
    """Transposes a read by index: adds its result's cotangent into its operand's, in place."""
    operand, params = equation.inputs[0], equation.original.params
    assert isinstance(operand, Variable)
    whole, part = cotangents[operand], cotangents[equation.outputs[0]]
    indices = interpret([], equation.inputs[1:], known)
    if equation.name == "dynamic_slice":
        part += lax.dynamic_slice(whole, indices, part.shape, allow_negative_indices=False)
        whole = lax.dynamic_update_slice(whole, part, indices, allow_negative_indices=False)
    else:
        hints = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
        axes = lax.ScatterDimensionNumbers(*params["dimension_numbers"])
        whole = lax.scatter_add(whole, indices[0], part, axes, **hints)
    cotangents[operand] = whole


def _passed_in(outer: Known, known: Known) -> tuple[Known, Known]:
    """Splits a body's inputs. Returns the primal ones' values, and the linear ones' operands."""
    linear = {v: a for v, a in outer.items() if isinstance(a, Variable) and a not in known}
    others = [v for v in outer if v not in linear]
    return assign(others, interpret([], [outer[v] for v in others], known)), linear


def _taken_sums(linear: Known, cotangents: Known) -> Known:
    """Pops the linear operands' accumulators from `cotangents`, and keys them by body input.

    If an operand is passed twice, only its first input gets the accumulator, so it is counted once.
    """
    return {v: cotangents.pop(a) for v, a in linear.items() if a in cotangents}


def _cond(equation: Equation, known: Known, cotangents: Known) -> None:
    """Transposes a `cond` into one whose branches add to the operands' accumulated cotangents."""
    (index,) = interpret([], equation.inputs[:1], known)
    operands = equation.inputs[1:]
    d_results = [cotangents.get(v) for v in equation.outputs]

    def branch(body: Step, outer: Known) -> list[Array]:
        values, linear = _passed_in(outer, known)
        return pull_back(body, values, [*linear], d_results, _taken_sums(linear, dict(cotangents)))

    found = lax.switch(index, [functools.partial(branch, *b) for b in regions.bodies(equation)])
    linear = [a for a in operands if isinstance(a, Variable) and a not in known]
    for operand in linear:
        cotangents.pop(operand, None)
    for operand, term in zip(linear, found, strict=True):
        _add(cotangents, operand, term)


def _scan(equation: Equation, known: Known, cotangents: Known) -> None:
    """Transposes a `scan` into one that runs the other way, and carries its consts' cotangents."""
    ((body, outer),) = regions.bodies(equation)
    values, linear = _passed_in(outer, known)
    consts, xs = ([v for v in group if v in linear] for group in (body.consts, body.xs))
    seen = [v for v in body.xs if v in values]  # the primal xs
    count = len(body.carry)
    d_results = [cotangents.get(v) for v in equation.outputs]
    so_far = _taken_sums({v: linear[v] for v in consts}, cotangents)

    def turn(carried: PyTree, now: PyTree) -> tuple[PyTree, list[Array]]:
        sums, d_carry = carried
        inputs = values | assign(seen, now[0])
        wanted = consts + body.carry + xs
        found = pull_back(body, inputs, wanted, d_carry + now[1], assign(consts, sums))
        a, b = len(consts), len(consts) + count
        return (found[:a], found[a:b]), found[b:]

    sums = [so_far[v] if v in so_far else _zero(v) for v in consts]
    d_last = [_zero(v) if c is None else c for v, c in zip(body.carry, d_results, strict=False)]
    stacked = [values[v] for v in seen], d_results[count:]
    found = regions.scan_like(equation, backward=True)(turn, (sums, d_last), stacked)
    for v, term in zip(consts + body.carry + xs, jax.tree.leaves(found), strict=True):
        if v in linear:
            _add(cotangents, linear[v], term)
