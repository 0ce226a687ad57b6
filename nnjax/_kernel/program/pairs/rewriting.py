"""Evaluates a jaxpr with a `Pair` in place of each complex array and each array of keys.

Tracing that evaluation gives a jaxpr of plain arrays. An equation that has no rule is bound as it
is, on operands that are joined again. XLA must compute it ahead of the loop, or it is an obstacle.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, jaxprs_in_params

from nnjax._base.source import Source, traceback_of
from nnjax._jaxpr import parameters
from nnjax._jaxpr.equations import AnyJaxpr, Equation, JaxEquation, Variable, flatten, nested
from nnjax._jaxpr.interpreter import assign, bind, interpret
from nnjax._jaxpr.native import writing_c
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._jaxpr.rewrites import fourier, mapped_while
from nnjax._kernel.program import algorithms, indexing, rules
from nnjax._kernel.program.in_place import consts_and_carries
from nnjax._kernel.program.pairs import complex_numbers, keys
from nnjax._kernel.program.pairs.parts import (
    AnyDType,
    ArrayOrPair,
    Pair,
    filled,
    is_paired,
    is_zero,
    join,
    part_type,
    split,
    zero_like,
)

# A primitive's result, a list of its results, or None if no rule applies.
_Result: TypeAlias = ArrayOrPair | list[ArrayOrPair] | None

# These primitives apply to each part separately, and map zeros to zeros.
_BY_PARTS = indexing.VIEWS | {
    *("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "select_n", "split"),
    *("stack", "tile", "unstack", "cumsum", "reduce_sum", "reduce_window_sum"),
}
# The kernel's own rules for these hold for complex numbers too.
_SOLVERS = {"cholesky", "custom_linear_solve", "lu", "triangular_solve"}
# A scatter's parameters hold a jaxpr for the original dtype, so it is rebuilt with these functions.
_SCATTERS = {"scatter": lax.scatter, "scatter-add": lax.scatter_add, "scatter-sub": lax.scatter_sub}


def has_pairs(equations: Iterable[JaxEquation]) -> bool:
    """Whether these JAX equations, or any nested in them, have anything to rewrite."""
    return any(
        e.primitive.name == "threefry2x32" or any(map(is_paired, dtypes_of(e)))
        for e in nested(equations)
    )


def dtypes_of(part: Jaxpr | JaxEquation) -> list[AnyDType]:
    """Returns the dtypes of the inputs and outputs of a jaxpr or an equation. A token's is None."""
    return [getattr(v.aval, "dtype", None) for v in (*part.invars, *part.outvars)]


def evaluate(
    jaxpr: AnyJaxpr, values: Sequence[ArrayOrPair], source: Source = ()
) -> list[ArrayOrPair]:
    """Evaluates the jaxpr. Complex arrays and arrays of keys go in and come out as pairs."""
    opened: Any = getattr(jaxpr, "jaxpr", jaxpr)  # JAX types its avals with no shape or dtype
    inputs = [Variable(v.aval) for v in opened.invars]
    equations, results = flatten(jaxpr, inputs, source)
    found = interpret(equations, results, assign(inputs, values), _apply)
    return [filled(_parted(a), v.aval) for a, v in zip(found, opened.outvars, strict=True)]


def _parted(value: ArrayOrPair) -> ArrayOrPair:
    """Splits a constant. Any other value was already split where it was computed."""
    return value if isinstance(value, Pair) else split(value)


def _apply(equation: Equation, *values: ArrayOrPair) -> Sequence[ArrayOrPair]:
    original = equation.original
    if equation.name == "broadcast_in_dim" and is_zero(values[0]):
        return [_parted(zero_like(values[0]))]
    with source_info_util.user_context(traceback_of(equation.source)), original.ctx.manager:
        if not has_pairs([original]):
            return bind(equation, *_filled(equation, values))
        values = tuple(map(_parted, values))
        results = _by_rule(equation, values)
        if results is None:
            return [*map(split, bind(equation, *map(join, _filled(equation, values))))]
        results = results if isinstance(results, list) else [results]
        return [_normalized(a, v.aval) for a, v in zip(results, original.outvars, strict=True)]


def _filled(equation: Equation, values: Sequence[ArrayOrPair]) -> list[ArrayOrPair]:
    return [filled(a, v.aval) for a, v in zip(values, equation.original.invars, strict=True)]


def _normalized(value: ArrayOrPair, aval: ShapedArray) -> ArrayOrPair:
    """Returns a result with each known zero as a scalar, and each other part in its full shape."""
    return jax.tree.map(lambda a: zero_like(a) if is_zero(a) else filled(a, aval), value)


def _by_rule(equation: Equation, values: Sequence[ArrayOrPair]) -> _Result:
    """Applies the equation's rule for pairs, if it has one."""
    original, name = equation.original, equation.name
    dtypes = dtypes_of(original)
    if name in _REGIONS:
        is_lost = rules.unhandled(equation)
        return None if is_lost else _REGIONS[name](equation, _filled(equation, values))
    if not all(isinstance(dtype, np.dtype) or is_paired(dtype) for dtype in dtypes):
        return None
    if name in _BY_PARTS or name in _OTHERS:
        return _OTHERS.get(name, _by_parts)(equation, values)
    if name in keys.UNPARTITIONED and not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        return _composed(keys.UNPARTITIONED[name], equation, values)
    if f := complex_numbers.COMPOSED.get(name) or DEFINITIONS.get(name):
        return _composed(f, equation, values)
    # A kernel leaves FFTs and large solves to XLA, which is faster. Exported C has no XLA to call.
    if name == "fft" and writing_c.value:
        return _composed(fourier.fft, equation, values)
    if name in _SOLVERS and (f := rules.rule_for(name)):
        is_large = name in algorithms.ALGORITHMS and not algorithms.is_small(original)
        return None if is_large and not writing_c.value else _composed(f, equation, values)
    if name in keys.RULES:
        values = _filled(equation, values)
    f = keys.RULES.get(name) or complex_numbers.RULES.get(name)
    return f and (f := _with_parameters(f, original)) and f(*values)


def _with_parameters(f: Callable[..., Any], original: JaxEquation) -> Callable[..., Any] | None:
    """Binds the equation's parameters to the rule f. Returns None if f would ignore one."""
    # Versions of JAX that lack this parameter behave as if it were 1.
    usual = {"num_streams"} if original.params.get("num_streams") == 1 else set()
    is_lost = parameters.unhandled(original, parameters.named_by(f) | usual)
    return None if is_lost else functools.partial(f, **parameters.taken_by(f, original))


def _composed(
    f: Callable[..., Any], equation: Equation, values: Sequence[ArrayOrPair]
) -> list[ArrayOrPair] | None:
    """Applies a rule that takes whole arrays, by tracing it and evaluating its jaxpr on pairs."""
    original = equation.original
    if not (rule := _with_parameters(f, original)):
        return None
    jaxpr = jax.make_jaxpr(rule)(*(v.aval for v in original.invars))
    return evaluate(jaxpr, values, equation.source)


def _of_part(values: Sequence[ArrayOrPair], i: int) -> list[Array]:
    """Returns the values with part i in place of each pair."""
    return [value[i] if isinstance(value, Pair) else value for value in values]


def _by_parts(equation: Equation, values: Sequence[ArrayOrPair]) -> list[Pair]:
    def results(i: int) -> Sequence[Array]:
        given = [value[i] for value in values if isinstance(value, Pair)]
        if all(map(is_zero, given)):
            return [zero_like(given[0])] * len(equation.outputs)
        return bind(equation, *_filled(equation, _of_part(values, i)))

    return [*map(Pair, results(0), results(1))]


def _gather(equation: Equation, values: Sequence[ArrayOrPair]) -> Pair:
    whole, indices = _filled(equation, values)
    fill = equation.original.params["fill_value"]
    is_complex = fill is not None and whole.first.dtype.kind == "f"
    fills = (float(np.real(fill)), float(np.imag(fill))) if is_complex else (fill, fill)
    pairs = zip(whole, fills, strict=True)
    return Pair(*(bind(equation, part, indices, fill_value=fill)[0] for part, fill in pairs))


def _scatter(equation: Equation, values: Sequence[ArrayOrPair]) -> Pair | None:
    original = equation.original
    names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
    applies_a_function = equation.name == "scatter" and any(jaxprs_in_params(original.params))
    if applies_a_function or parameters.unhandled(original, {*names, "update_jaxpr"}):
        return None
    f = functools.partial(_SCATTERS[equation.name], **{n: original.params[n] for n in names})
    return Pair(*(f(*_of_part(_filled(equation, values), i)) for i in (0, 1)))


def _product(equation: Equation, values: Sequence[ArrayOrPair]) -> Pair | None:
    dtype = equation.original.outvars[0].aval.dtype
    if not is_paired(dtype):
        return None

    def multiply(*parts: Array) -> Array:
        return bind(equation, *_filled(equation, parts), preferred_element_type=part_type(dtype))[0]

    return complex_numbers.product(multiply, *(complex_numbers.converted(a, dtype) for a in values))


def _convert(equation: Equation, values: Sequence[ArrayOrPair]) -> ArrayOrPair | None:
    dtype = equation.original.outvars[0].aval.dtype
    return complex_numbers.converted(values[0], dtype) if isinstance(dtype, np.dtype) else None


def _compare(equation: Equation, values: Sequence[ArrayOrPair]) -> Array:
    each = (bind(equation, *_filled(equation, _of_part(values, i)))[0] for i in (0, 1))
    return (lax.bitwise_and if equation.name == "eq" else lax.bitwise_or)(*each)


_OTHERS: dict[str, Callable[[Equation, Sequence[ArrayOrPair]], _Result]] = {
    **dict.fromkeys(("conv_general_dilated", "dot_general"), _product),
    **dict.fromkeys(("eq", "ne"), _compare),
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda _, values: [*values]),
    "convert_element_type": _convert,
    "gather": _gather,
}


def _scan(equation: Equation, values: list[ArrayOrPair]) -> list[ArrayOrPair]:
    original, params = equation.original, equation.original.params
    start, carried = consts_and_carries(original)

    def body(
        carry: list[ArrayOrPair], xs: list[ArrayOrPair]
    ) -> tuple[list[ArrayOrPair], list[ArrayOrPair]]:
        results = evaluate(params["jaxpr"], [*values[:start], *carry, *xs], equation.source)
        return results[:carried], results[carried:]

    given = values[start : start + carried], values[start + carried :]
    carry, ys = lax.scan(body, *given, length=params["length"], reverse=params["reverse"])
    return carry + ys


def _while(equation: Equation, values: list[ArrayOrPair]) -> list[ArrayOrPair] | None:
    params, source = equation.original.params, equation.source
    if mapped_while.is_mapped(equation.original):
        return _composed(mapped_while.with_one_condition, equation, values)
    a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: evaluate(params["cond_jaxpr"], values[:a] + carry, source)[0],
        lambda carry: evaluate(params["body_jaxpr"], values[a:b] + carry, source),
        values[b:],
    )


def _cond(equation: Equation, values: list[ArrayOrPair]) -> list[ArrayOrPair]:
    branches = equation.original.params["branches"]
    run = [functools.partial(evaluate, branch, source=equation.source) for branch in branches]
    if not (platforms := equation.original.params.get("branches_platforms")):
        return lax.switch(values[0], run, values[1:])
    named = {
        name: f for f, names in zip(run, platforms, strict=True) for name in names or ["default"]
    }
    return lax.platform_dependent(values[1:], **named)


_REGIONS = {"scan": _scan, "while": _while, "cond": _cond}
