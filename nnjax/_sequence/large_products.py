"""The product of all steps' vectors with a matrix's tangent, and its transpose, as primitives.

The transpose is the matrix's gradient, and a third of a training step's arithmetic. On a CPU it
has a kernel, because XLA would first make a transposed copy of the cotangents. Everywhere else,
and under any further transformation, both primitives give way to `dot_general`.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nnjax._base.equations import Equation
from nnjax._kernel import lowering, machine, outer_sum
from nnjax._kernel.step import Unsupported


def plain_side(equation: Equation) -> int | None:
    """Which operand is the matrix, if it multiplies a float32 matrix and vector on one device."""
    avals = [v.aval for v in (*equation.original.invars, *equation.original.outvars)]
    if equation.name != "dot_general" or sorted(aval.ndim for aval in avals) != [1, 1, 2]:
        return None
    params = equation.original.params
    if any(params["dimension_numbers"][1]) or not isinstance(params["precision"], tuple | None):
        return None
    if any(aval.dtype != jnp.float32 or any(aval.sharding.spec) for aval in avals):
        return None
    return int(avals[1].ndim == 2)


def multiply(equation: Equation, vectors: Array, matrix: Array) -> Array:
    """Applies a plain product to vectors with any axes in front."""
    params = equation.original.params
    (axis,) = params["dimension_numbers"][0][plain_side(equation)]
    return _product_p.bind(vectors, matrix, axis=axis, precision=params["precision"])


def _product(vectors: Array, matrix: Array, *, axis: int, precision: Any) -> Array:
    return jnp.tensordot(vectors, matrix, (-1, axis), precision=precision)


def _outer_sum(a: Array, b: Array, *, precision: Any) -> Array:
    rows = tuple(range(a.ndim - 1))
    return jnp.tensordot(a, b, (rows, rows), precision=precision)


DEFINITIONS: dict[str, Callable[..., Array]] = {"large_product": _product, "outer_sum": _outer_sum}


def _bilinear(name: str) -> Primitive:
    """A primitive of two operands whose rules are all those of its definition."""
    primitive, f = Primitive(name), DEFINITIONS[name]

    def result_type(*avals: Any, **params: Any) -> Any:
        return jax.make_jaxpr(functools.partial(f, **params))(*avals).out_avals[0]

    def batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
        return jax.vmap(functools.partial(f, **params), tuple(axes))(*operands), 0

    def transpose(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
        a, b = operands
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(a):
            return [*jax.linear_transpose(lambda a: f(a, b, **params), a.aval)(cotangent), None]
        return [None, *jax.linear_transpose(lambda b: f(a, b, **params), b.aval)(cotangent)]

    primitive.def_impl(jax.jit(primitive.bind, static_argnames=("axis", "precision")))
    primitive.def_abstract_eval(result_type)
    ad.defjvp(primitive, lambda t, _, b, **p: f(t, b, **p), lambda t, a, _, **p: f(a, t, **p))
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=False))
    return primitive


def _gradient(cotangent: Any, vectors: Array, _: Any, *, axis: int, precision: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    sides = vectors, cotangent
    return [None, _outer_sum_p.bind(sides[axis], sides[1 - axis], precision=precision)]


def _lower_on_cpu(ctx: Any, *operands: Any, precision: Any) -> Any:
    if machine.is_tested():
        with contextlib.suppress(Unsupported):
            lowering.check_module(ctx.module_context)
            return mlir.lower_fun(outer_sum.call_kernel, multiple_results=False)(ctx, *operands)
    return mlir.lower_fun(_outer_sum, multiple_results=False)(ctx, *operands, precision=precision)


_product_p, _outer_sum_p = map(_bilinear, DEFINITIONS)
ad.primitive_transposes[_product_p] = _gradient
mlir.register_lowering(_outer_sum_p, _lower_on_cpu, platform="cpu")
