"""Rewriting as matrix products the sums that a cell spells out, such as `(W * h).sum(1)`.

In a real product the rows share each pass over the matrix, and the matrix's gradient can be
computed outside the loop.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._jaxpr.equations import Equation, Variable, in_place_of, pruned, type_of, variables
from nnjax._jaxpr.parameters import unhandled
from nnjax._jaxpr.step import Step

_SMALL_MATRIX = 2**8  # elements; up to this size, a product would be no faster


def with_sums_as_products(step: Step) -> list[Equation]:
    """Returns the step's equations, with each such `mul` and `reduce_sum` as one product.

    If there is none, the result is `step.equations` itself, so a caller can test for that with
    `is`.
    """
    per_row = step.per_row()
    found: list[Equation] = []
    reads = Counter(
        variables(step.results) + [v for e in step.equations for v in variables(e.inputs)]
    )
    terms = {
        e.outputs[0]: e for e in step.equations if e.name == "mul" and reads[e.outputs[0]] == 1
    }
    is_changed = False
    for equation in step.equations:
        read = variables(equation.inputs) if equation.name == "reduce_sum" else []
        if read and (mul := terms.get(read[0])) and _is_product(mul, equation, per_row):
            product = functools.partial(_product, equation.original.params["axes"])
            found += in_place_of(equation, product, mul)
            is_changed = True
        else:
            found.append(equation)
    return pruned(found, step.results) if is_changed else step.equations


def _is_product(mul: Equation, total: Equation, per_row: set[Variable]) -> bool:
    """Whether `total`, a sum over `mul`, is the product of a row's value with a large matrix.

    The matrix must be shared by all rows, and have an axis along which the row's value is
    broadcast.
    """
    operands = sorted(mul.inputs, key=lambda v: not per_row.intersection(variables([v])))
    if per_row.intersection(variables(mul.inputs)) != set(variables(operands[:1])):
        return False
    vector, matrix = map(type_of, operands)
    summed = total.original.params["axes"]
    is_fixed = all(isinstance(size, int) for size in (*vector.shape, *matrix.shape))
    if not is_fixed or vector.ndim != matrix.ndim or matrix.size <= _SMALL_MATRIX:
        return False
    if unhandled(mul.original) or unhandled(total.original, {"axes"}):
        return False
    sizes = list(zip(vector.shape, matrix.shape, strict=True))
    return (
        matrix.dtype in (np.float32, np.float64)
        and not any(any(v.aval.sharding.spec) for v in mul.original.invars)
        and all(sizes[axis][0] == sizes[axis][1] for axis in summed)
        and any(own == 1 < shared for own, shared in sizes)
    )


def _product(summed: Sequence[int], a: Array, b: Array) -> Array:
    """Computes `(a * b).sum(summed)` as an `einsum`."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    a_axes, b_axes = ([axis for axis, n in enumerate(x.shape) if n != 1] for x in (a, b))
    long_axes = [axis for axis in kept if shape[axis] != 1]
    found = jnp.einsum(a.squeeze(), a_axes, b.squeeze(), b_axes, long_axes, precision="highest")
    return found.reshape([shape[axis] for axis in kept])
