"""The primitives for which XLA has a tuned routine, and the sizes at which a rewrite is faster."""

import math
from collections.abc import Callable
from typing import Any

from nnjax._jaxpr.rewrites import linear_algebra, sorting
from nnjax._jaxpr.rewrites.convolution import convolution

ALGORITHMS: dict[str, Callable[..., Any]] = {
    "cholesky": linear_algebra.cholesky,
    "conv_general_dilated": convolution,
    "lu": linear_algebra.lu,
    "lu_pivots_to_permutation": linear_algebra.pivots_to_permutation,
    "sort": sorting.sort,
    "top_k": sorting.top_k,
    "triangular_solve": linear_algebra.triangular_solve,
}

# Beyond so many rows, LAPACK's blocked routines are faster.
_LARGEST_MATRIX = 64
_LONGEST_SORT = 2**16
# The bytes of one row's windows, which a convolution copies into a matrix.
_MOST_WINDOW_BYTES = 2**21


def is_small(original: Any) -> bool:
    """Whether one of the `ALGORITHMS` is faster than XLA for this equation."""
    name, params, (first, *others) = original.primitive.name, original.params, original.invars
    shape = first.aval.shape
    if name == "sort":
        return shape[params["dimension"]] <= _LONGEST_SORT
    if name == "top_k":
        size = shape[params["axis"]]
        return size <= _LONGEST_SORT or not sorting.is_quicker_to_sort(size, params["k"])
    if name == "conv_general_dilated":
        kernel, result = others[0].aval, original.outvars[0].aval
        outputs = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        depth, positions = kernel.size // outputs, result.size // outputs
        return math.prod([depth, positions, kernel.dtype.itemsize]) <= _MOST_WINDOW_BYTES
    return max(shape[-1:] if name == "lu_pivots_to_permutation" else shape[-2:]) <= _LARGEST_MATRIX
