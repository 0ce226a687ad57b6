"""Translating products with weights, and joining the sums of several into one stage."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax._jaxpr.products import axis_groups
from nnjax._kernel.program.memory import Shape, squeezed
from nnjax._kernel.program.stages import Term
from nnjax._kernel.program.values import Form, Sum, Value, Values


def product(values: Values, inputs: Sequence[Value], dimension_numbers: Any, aval: Any) -> Form:
    """A `dot_general` of which one side is shared."""
    side = int(inputs[1].is_shared)
    vector, matrix = values.view(inputs[1 - side]), values.view(inputs[side])
    (batch, summed, free), matrix_axes = (
        axis_groups(len(inputs[i].shape), *(axes[i] for axes in dimension_numbers))
        for i in (1 - side, side)
    )
    groups, own, depth = ([vector.shape[axis] for axis in axes] for axes in (batch, free, summed))
    columns = [matrix.shape[axis] for axis in matrix_axes[2]]
    vector = vector.transposed([*batch, *free, *summed])
    vector = values.reshaped(vector, [*map(math.prod, (groups, own, depth))])
    dtype = _type_of_sums(vector.dtype, matrix.dtype, aval.dtype)
    if vector.dtype not in (dtype, np.int8):
        vector = values.copy(values.converted(vector, vector.shape, dtype), vector.shape)

    shape = *vector.shape[:2], math.prod(columns)
    result: Form = Sum([Term(vector, matrix, matrix_axes)], None, shape, dtype)
    if squeezed(shape) != squeezed(aval.shape) or not (side or shape[1] == 1):
        result = values.reshaped(
            values.view(Value(result, shape, False)), [*groups, *own, *columns]
        )
        if not side:  # the matrix was the left operand, so its axes come first
            axes, start, end = range(aval.ndim), len(groups), len(groups) + len(own)
            result = result.transposed([*axes[:start], *axes[end:], *axes[start:end]])
    if dtype == aval.dtype:
        return result
    return values.converted(values.operand(result), aval.shape, aval.dtype)


def _type_of_sums(*dtypes: np.dtype) -> np.dtype:
    if np.int8 in dtypes:
        return np.dtype(np.int32)
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def joined(values: Values, inputs: Sequence[Value], shape: Shape) -> Sum | None:
    """The sum of a product and another value as one product, if it can be."""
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
