"""Primitives for the hoisted product `dW @ h` over all steps, and for its transpose.

The transpose is the gradient of W: the sum, over all rows and steps, of the outer product of a
cotangent and h. That is a third of a training step's arithmetic. On a CPU it has a kernel, because
XLA would first make a transposed copy of the cotangents. Everywhere else, and under any further
transformation, both primitives become a `dot_general`.

A convolution counts as a product here, with its kernel as the matrix. The primitives' parameter
`implementation` is the loop's, and only the lowering reads it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from nnjax._jaxpr.equations import Equation
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.primitives import defined_by
from nnjax._kernel.cpu import outer_sum
from nnjax._loop import large_convolutions, lowering
from nnjax._loop.loop import MaybeZero
from nnjax._loop.plain_types import x64_for


def plain_side(equation: Equation) -> int | None:
    """Returns which operand of a plain product is the matrix, or None for any other equation.

    A plain product multiplies a matrix and a vector that are not sharded. They are real or complex,
    and all in single precision or all in double. A plain convolution counts too.
    """
    if large_convolutions.is_plain(equation):
        return 1
    avals = [v.aval for v in (*equation.original.invars, *equation.original.outvars)]
    if equation.name != "dot_general" or sorted(aval.ndim for aval in avals) != [1, 1, 2]:
        return None
    original = equation.original
    if any(original.params["dimension_numbers"][1]) or unhandled(original, {"dimension_numbers"}):
        return None
    dtypes = {aval.dtype.name for aval in avals}
    if not (dtypes <= {"float32", "complex64"} or dtypes <= {"float64", "complex128"}):
        return None
    if avals[2].dtype != np.result_type(*(aval.dtype for aval in avals[:2])):
        return None
    if any(any(aval.sharding.spec) for aval in avals):
        return None
    return int(avals[1].ndim == 2)


def multiply(equation: Equation, vectors: Array, matrix: Array, implementation: str) -> Array:
    """Applies the plain product `equation` to `vectors`, which may have any leading axes."""
    if large_convolutions.is_plain(equation):
        options = large_convolutions.options_of(equation)
        return _convolution_p.bind(vectors, matrix, options=options, implementation=implementation)
    params = equation.original.params
    (axis,) = params["dimension_numbers"][0][plain_side(equation)]
    return _product_p.bind(
        vectors, matrix, axis=axis, precision=params["precision"], implementation=implementation
    )


def _product(
    vectors: Array, matrix: Array, *, axis: int, precision: lax.PrecisionLike, implementation: str
) -> Array:
    return _contracted(vectors, matrix, ((vectors.ndim - 1,), (axis,)), precision)


def _outer_sum(a: Array, b: Array, *, precision: lax.PrecisionLike, implementation: str) -> Array:
    """Sums the outer products of a's and b's last axes over all their leading axes."""
    rows = tuple(range(a.ndim - 1))
    return _contracted(a, b, (rows, rows), precision)


def _contracted(
    a: Array, b: Array, axes: tuple[Sequence[int], Sequence[int]], precision: lax.PrecisionLike
) -> Array:
    dtype = np.result_type(a.dtype, b.dtype)
    with x64_for([dtype]):
        return lax.dot_general(a, b, (axes, ((), ())), precision, dtype)


def _convolution(
    images: Array, kernel: Array, *, options: large_convolutions.Options, implementation: str
) -> Array:
    return large_convolutions.convolve(images, kernel, options)


def _bilinear(name: str, f: Callable[..., Array]) -> Primitive:
    """Returns a primitive that is linear in each of two operands, and is differentiated as f is."""

    def transpose(cotangent: MaybeZero, *operands: Any, **params: Any) -> list[Array | None]:
        a, b = operands
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(a):
            return [*jax.linear_transpose(lambda a: f(a, b, **params), a.aval)(cotangent), None]
        return [None, *jax.linear_transpose(lambda b: f(a, b, **params), b.aval)(cotangent)]

    primitive = defined_by(name, f)
    ad.defjvp(primitive, lambda t, _, b, **p: f(t, b, **p), lambda t, a, _, **p: f(a, t, **p))
    ad.primitive_transposes[primitive] = transpose
    return primitive


def _gradient(
    cotangent: MaybeZero, vectors: Array, matrix: ad.UndefinedPrimal, *, axis: int, **params: Any
) -> list[Array | None]:
    """Transposes the large product with respect to its matrix."""
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    sides = vectors, cotangent
    total = _outer_sum_p.bind(sides[axis], sides[1 - axis], **params)
    return [None, total if total.dtype == matrix.aval.dtype else lax.real(total)]


def _on_kernel(a: Array, b: Array) -> Array:
    with x64_for([a.dtype]):
        return outer_sum.call_kernel(a, b)


def _kernel_gradient(
    cotangent: MaybeZero,
    images: Array,
    kernel: ad.UndefinedPrimal,
    *,
    options: large_convolutions.Options,
    implementation: str,
) -> list[Array | None]:
    """Transposes the large convolution with respect to its kernel."""
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    sums = functools.partial(_outer_sum_p.bind, implementation=implementation)
    return [None, large_convolutions.kernel_gradient(images, cotangent, kernel.aval, options, sums)]


_convolution_p = _bilinear("large_convolution", _convolution)
ad.primitive_transposes[_convolution_p] = _kernel_gradient
_product_p = _bilinear("large_product", _product)
_outer_sum_p = _bilinear("outer_sum", _outer_sum)
ad.primitive_transposes[_product_p] = _gradient
lowering.offer_kernel(_outer_sum_p, _on_kernel)
