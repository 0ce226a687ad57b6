"""The rules that rewrite primitives into those that `translation.py` accepts.

A rule is a JAX function, whose keyword-only arguments are the parameters that it honours.
"""

import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

from nnjax._jaxpr import indexed, parameters, rewrites
from nnjax._jaxpr.equations import (
    ALL_CALLS,
    Atom,
    Equation,
    JaxEquation,
    Variable,
    flatten,
    holds,
    nested,
    scan_layout,
    variables,
)
from nnjax._jaxpr.primitives import DEFINITIONS
from nnjax._jaxpr.products import PRODUCTS
from nnjax._jaxpr.rewrites import arithmetic, calls, linear_algebra, mapped_while, sorting, windows
from nnjax._kernel.program.algorithms import ALGORITHMS
from nnjax._numerics import integer_matrix

# The loops and branches that become regions, each with the parameters that its region honours.
REGIONS = {
    "scan": {"jaxpr", "length", "reverse"},
    "while": {"body_jaxpr", "body_nconsts", "cond_jaxpr", "cond_nconsts"},
    "cond": {"branches"},
}

# The kernel's name as a platform of `lax.platform_dependent`. Pallas has such a name too.
_KERNEL = "nnjax_kernel"

# A short loop is unrolled. Its counter is then a constant, so `weights[i]` becomes a shared array.
_MOST_ITERATIONS = 8
_MOST_UNROLLED = 256  # equations after unrolling, including those of inner loops
# A `cond` with short branches on small arrays computes them all and selects, which costs less than
# branching.
_MOST_SELECTED = 24  # equations, in all the branches together
_LARGEST_SELECTED = 8  # elements in each value
_PRODUCT_WEIGHT = 16  # a product takes as long to compile as this many other equations


def unhandled(equation: Equation) -> str:
    """Describes the parameters that keep the equation from being inlined, opened or rewritten.

    Returns an empty string if there are none.
    """
    if equation.name in REGIONS:
        return parameters.unhandled(equation.original, REGIONS[equation.name])
    if f := rule_for(equation.name):
        return parameters.unhandled(equation.original, parameters.named_by(f))
    return parameters.unhandled(equation.original) if equation.name in ALL_CALLS else ""


def rewritten(
    equation: Equation, platform: str, shared: Set[Variable]
) -> tuple[list[Equation], list[Atom]] | None:
    """Returns the equations that replace this one and their results, or None if no rule applies.

    The `shared` variables are the same for all rows and steps.
    """
    original = equation.original
    f = rule_for(equation.name)
    if (platforms := original.params.get("branches_platforms")) and not unhandled(equation):
        if (chosen := calls.branch_for([_KERNEL, platform], platforms)) is None:
            return None
        return flatten(original.params["branches"][chosen], equation.inputs[1:], equation.source)
    if equation.name == "reduce_sum" and platform == "c" and arithmetic.is_long_sum(original):
        f = arithmetic.sum_in_blocks
    elif not _applies(original, platform):
        return None
    if f is None or unhandled(equation):
        return None
    types = [v.aval for v in original.outvars]
    if not original.effects and all(_is_empty(aval) for aval in types):
        return [], [np.zeros(aval.shape, aval.dtype) for aval in types]
    if equation.name == "triangular_solve" and shared >= {*variables(equation.inputs[:1])}:
        f = linear_algebra.solve_by_inverse
    if equation.name == "integer_product":
        f = integer_matrix.in_integers
    f = functools.partial(f, **parameters.taken_by(f, original))
    if equation.name in ("conv_general_dilated", "dot_general", "gather", "scan"):
        f = functools.partial(f, types if equation.name == "scan" else types[0])

    def rule(*operands: Array) -> list[Array]:
        pairs = zip(jax.tree.leaves(f(*operands)), types, strict=True)
        return [a if a.dtype == aval.dtype else a.astype(aval.dtype) for a, aval in pairs]

    with original.ctx.manager:
        jaxpr = jax.make_jaxpr(rule)(*(v.aval for v in original.invars))
    return flatten(jaxpr, equation.inputs, equation.source)


def rule_for(name: str) -> Callable[..., Any] | None:
    return _RULES.get(name) or DEFINITIONS.get(name)


def _applies(original: JaxEquation, platform: str) -> bool:
    """Whether the primitive's rule, if it has one, should be used for this equation."""
    name, params = original.primitive.name, original.params
    if name == "scan" and platform == "c":  # a device has little room for code
        return params["length"] == 1
    if name == "scan":
        return _is_unrolled(original, _weight_inside(original))
    if name == "while":
        return mapped_while.is_mapped(original)
    if name == "cond":
        inside = list(nested([original]))[1:]
        values = (v for e in (original, *inside) for v in (*e.invars, *e.outvars))
        is_plain = not original.effects and not holds(inside, {"scan", "while"})
        is_short = is_plain and _weight_inside(original) <= _MOST_SELECTED
        return is_short and all(v.aval.size <= _LARGEST_SELECTED for v in values)
    if name == "exact_quotient":  # if it is hoisted out of the loop, XLA must get it whole
        return False
    if name == "sliding_windows":  # it becomes a view
        return False
    if name == "native":  # it uses int64 inside, so only the back end expands it
        return False
    if name == "mul":
        return params.get("out_dtype") is not None
    if name == "reshape":
        return params["dimensions"] is not None
    if name in ("reduce_sum", "reduce_prod"):
        return rewrites.is_narrow_float(original.invars[0].aval.dtype)
    if name in ("gather", *indexed.SCATTERS) and params["mode"].name not in indexed.MODES:
        return False
    if name == "gather" and indexed.is_look_up(params["dimension_numbers"], params["slice_sizes"]):
        return original.invars[1].aval.size <= 1 or params["mode"].name == "FILL_OR_DROP"
    return True


def _is_empty(aval: ShapedArray) -> bool:
    return isinstance(aval.dtype, np.dtype) and not aval.size


def _is_unrolled(scan: JaxEquation, weight: int) -> bool:
    length = scan.params["length"]
    return 0 < length <= _MOST_ITERATIONS and length * weight <= _MOST_UNROLLED


def _weight_inside(original: JaxEquation) -> int:
    """Estimates the cost of compiling an equation's jaxprs, in equations after unrolling."""
    total = 0
    for equation in (e for jaxpr in jaxprs_in_params(original.params) for e in jaxpr.eqns):
        name, weight = equation.primitive.name, _weight_inside(equation)
        if name == "scan" and _is_unrolled(equation, weight):
            weight *= equation.params["length"]
        total += weight or (_PRODUCT_WEIGHT if name in PRODUCTS or name in ALGORITHMS else 1)
    return total


def _unrolled(
    types: Sequence[ShapedArray], *operands: Array, jaxpr: ClosedJaxpr, length: int, reverse: bool
) -> tuple[Sequence[Array], list[Array]]:
    start, carried = scan_layout(jaxpr, operands, types)
    carry, xs = operands[start : start + carried], operands[start + carried :]
    ys = {}
    for i in range(length)[:: -1 if reverse else 1]:
        slices = (lax.index_in_dim(x, i, keepdims=False) for x in xs)
        results = jaxpr_as_fun(jaxpr)(*operands[:start], *carry, *slices)
        carry, ys[i] = results[:carried], results[carried:]
    return carry, [jnp.stack(parts) for parts in zip(*map(ys.get, range(length)), strict=True)]


def _selected(index: Array, *operands: Array, branches: Sequence[ClosedJaxpr]) -> list[Array]:
    results = (jaxpr_as_fun(branch)(*operands) for branch in branches)
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _dot(
    result: ShapedArray, a: Array, b: Array, *, dimension_numbers: lax.DotDimensionNumbers
) -> Array:
    return rewrites.dot_as_sum(result.dtype, a, b, dimension_numbers=dimension_numbers)


_RULES: dict[str, Callable[..., Any]] = {
    **rewrites.ON_ARRAYS,
    **indexed.SCATTERS,
    **ALGORITHMS,
    **{
        f"{name}_to": functools.partial(sorting.in_total_order, getattr(lax, name))
        for name in ("eq", "le", "lt")
    },
    **{
        f"reduce_window_{name}": functools.partial(windows.pool, getattr(lax, f"reduce_{name}"))
        for name in ("max", "min", "sum")
    },
    "cond": _selected,
    "cumlogsumexp": functools.partial(rewrites.cumulative, jnp.logaddexp),
    "custom_linear_solve": calls.linear_solve,
    "device_put": lambda *operands: operands,
    "dot_general": _dot,
    "gather": indexed.gather,
    "mul": rewrites.multiply,
    "reduce_precision": arithmetic.reduce_precision,
    "reduce_prod": lambda x, *, axes: rewrites.widened(x).prod(axes),
    "reduce_sum": lambda x, *, axes: rewrites.widened(x).sum(axes),
    "reshape": lambda x, *, new_sizes, dimensions: x.transpose(dimensions).reshape(new_sizes),
    "scan": _unrolled,
    "select_and_gather_add": windows.select_and_gather,
    "select_and_scatter_add": windows.select_and_scatter,
    "while": mapped_while.with_one_condition,
}
