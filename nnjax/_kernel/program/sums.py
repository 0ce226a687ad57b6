"""Translating products with weights, and joining the sums of several into one stage."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.lax import DotDimensionNumbers

from nnjax._jaxpr.products import axis_groups
from nnjax._kernel.program.memory import Shape, View, squeezed
from nnjax._kernel.program.stages import Product, Term
from nnjax._kernel.program.values import Form, Sum, Value, Values


def product(
    values: Values,
    inputs: Sequence[Value],
    dimension_numbers: DotDimensionNumbers,
    aval: ShapedArray,
) -> Form:
    """Translates a `dot_general` with an operand that is shared, or picked from a shared stack."""
    views = [values.view(value) for value in inputs]
    is_matrix = [value.is_shared for value in inputs]
    if not any(is_matrix) and not any(is_matrix := [*map(_is_picked, views)]):
        return _as_reduction(values, views, dimension_numbers, aval)
    side = int(is_matrix[1])  # which operand is the matrix
    vector, matrix = views[1 - side], views[side]
    (batch, summed, free), matrix_axes = (
        axis_groups(len(inputs[i].shape), *(axes[i] for axes in dimension_numbers))
        for i in (1 - side, side)
    )
    groups, own, depth = ([vector.shape[axis] for axis in axes] for axes in (batch, free, summed))
    columns = [matrix.shape[axis] for axis in matrix_axes[2]]
    vector = vector.transposed([*batch, *free, *summed])
    vector = values.reshaped(vector, [*map(math.prod, (groups, own, depth))])
    dtype = _type_of_sums(vector.dtype, matrix.dtype, aval.dtype)
    if dtype.kind == "f" and vector.dtype != dtype:
        vector = values.copy(values.converted(vector, vector.shape, dtype), vector.shape)

    shape = *vector.shape[:2], math.prod(columns)
    term = Term(vector, matrix, matrix_axes)
    result: Form = (
        _picking(values, term, shape) if matrix.shifts else Sum([term], None, shape, dtype)
    )
    if squeezed(shape) != squeezed(aval.shape) or not (side or shape[1] == 1):
        stored = values.view(Value(result, shape, False))
        result = values.reshaped(stored, [*groups, *own, *columns])
        if not side:  # the matrix was the left operand, so its axes come first
            axes, start, end = range(aval.ndim), len(groups), len(groups) + len(own)
            result = result.transposed([*axes[:start], *axes[end:], *axes[start:end]])
    if dtype == aval.dtype:
        return result
    return values.converted(values.operand(result), aval.shape, aval.dtype)


def _is_picked(view: View) -> bool:
    """Whether the view is `stack[i]` or its transpose, for a shared stack and a run-time i."""
    size = math.prod(view.shape)
    strides = [stride for _, stride in view.shifts]
    is_one = strides == [size] and not view.offset and view.buffer.size % size == 0
    return view.buffer.kind == "shared" and view.is_dense and is_one


def _picking(values: Values, term: Term, shape: Shape) -> View:
    """Adds a `Product` with a `layer`, for a matrix that `_is_picked`. Returns its target."""
    vector, matrix, axes = term
    order = matrix.memory_order
    ((index, size),) = matrix.shifts
    stack = View.dense(matrix.buffer, [matrix.buffer.size // size, *matrix.transposed(order).shape])
    groups, depth, columns = (tuple(1 + order.index(axis) for axis in some) for some in axes)
    target = View.new("scratch", shape, vector.dtype)
    terms = [Term(vector, stack, ((0, *groups), depth, columns))]
    values.append(Product(terms, None, target, View.dense(index, ())))
    return target


def _as_reduction(
    values: Values, views: Sequence[View], dimension_numbers: DotDimensionNumbers, aval: ShapedArray
) -> View:
    """Translates a `dot_general` as a multiplication and a sum.

    This is the fallback for a matrix that is the same for all rows, but turns out to be computed in
    the step, or not to be one whole entry of a stack.
    """
    sides = [
        axis_groups(len(v.shape), *axes) for v, *axes in zip(views, *dimension_numbers, strict=True)
    ]
    shape = *aval.shape, *(views[0].shape[axis] for axis in sides[0][1])
    summed = range(aval.ndim, len(shape))
    start = len(sides[0][0])  # the free axes follow the batch axes
    factors = []
    for view, (batch, own_summed, free) in zip(views, sides, strict=True):
        places = [*range(len(batch)), *range(start, start + len(free)), *summed]
        factors.append(view.transposed([*batch, *free, *own_summed]).broadcast(shape, places))
        start += len(free)
    return values.reduce("add", values.apply("mul", shape, aval.dtype, *factors), shape, summed)


def _type_of_sums(*dtypes: np.dtype) -> np.dtype:
    """Returns the dtype in which a product accumulates."""
    if dtypes[0].kind in "iu":
        return np.dtype(np.int32)
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def joined(values: Values, inputs: Sequence[Value], shape: Shape) -> Sum | None:
    """Folds an addition into the pending `Sum` among its inputs. Returns None if it cannot.

    So `W @ x + U @ h + b` becomes one `Product`, with two terms and an addend.
    """
    if any(squeezed(value.shape) != squeezed(shape) for value in inputs):
        return None
    for (total, *_), other in itertools.permutations(inputs):
        if not isinstance(total, Sum):
            continue
        if isinstance(other.form, Sum):
            if other.form.shape == total.shape and None in (total.addend, other.form.addend):
                addend = total.addend or other.form.addend
                return Sum(total.terms + other.form.terms, addend, total.shape, total.dtype)
        elif total.addend is None:
            addend = values.reshaped(values.view(other), total.shape)
            return dataclasses.replace(total, addend=addend)
    return None
