"""The primitives for which XLA has a tuned routine, and the sizes at which a rewrite is faster."""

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
# For one row's convolution, by whether it has the layout at which XLA is best. A kernel gives each
# row to one thread, whereas XLA can share a large image between all of them.
_MOST_MULTIPLICATIONS = {True: 2**24, False: 2**28}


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
        kernel, result, axes = others[0].aval, original.outvars[0].aval, params["dimension_numbers"]
        multiplications = kernel.size // max(kernel.shape[axes.rhs_spec[0]], 1) * result.size
        return multiplications <= _MOST_MULTIPLICATIONS[_has_xlas_layout(params)]
    return max(shape[-1:] if name == "lu_pivots_to_permutation" else shape[-2:]) <= _LARGEST_MATRIX


def _has_xlas_layout(params: Any) -> bool:
    """Whether a convolution has no groups, channels last, and a kernel of `[*taps, in, out]`."""
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    last = len(x_axes) - 1
    is_last = x_axes[1] == y_axes[1] == last and kernel_axes[:2] == (last, last - 1)
    return is_last and params["feature_group_count"] == params["batch_group_count"] == 1
