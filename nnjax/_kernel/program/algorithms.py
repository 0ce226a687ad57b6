"""Rewrites of primitives that have a tuned routine in XLA, and the sizes that suit them."""

from collections.abc import Callable
from typing import Any

from nnjax._jaxpr.equations import JaxEquation
from nnjax._jaxpr.rewrites import linear_algebra, sorting
from nnjax._jaxpr.rewrites.convolution import convolution
from nnjax._kernel.program.stages import Params

ALGORITHMS: dict[str, Callable[..., Any]] = {
    "cholesky": linear_algebra.cholesky,
    "conv_general_dilated": convolution,
    "lu": linear_algebra.lu,
    "lu_pivots_to_permutation": linear_algebra.pivots_to_permutation,
    "sort": sorting.sort,
    "top_k": sorting.top_k,
    "triangular_solve": linear_algebra.triangular_solve,
}

# For a matrix with more rows or columns than this, LAPACK's blocked routines are faster.
_LARGEST_MATRIX = 64
_LONGEST_SORT = 2**16
# The limit for one row's convolution, keyed by whether it has XLA's preferred layout. A kernel
# gives each row to one thread, whereas XLA can split a large image between all of them.
_MOST_MULTIPLICATIONS = {True: 2**24, False: 2**28}


def is_small(original: JaxEquation) -> bool:
    """Whether the equation is small enough for its rewrite in `ALGORITHMS` to beat XLA."""
    name, params = original.primitive.name, original.params
    shape = original.invars[0].aval.shape
    if name == "sort":
        return shape[params["dimension"]] <= _LONGEST_SORT
    if name == "top_k":
        size = shape[params["axis"]]
        return size <= _LONGEST_SORT or not sorting.is_quicker_to_sort(size, params["k"])
    if name == "conv_general_dilated":
        kernel, result = original.invars[1].aval, original.outvars[0].aval
        out_channels = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        multiplications = kernel.size // max(out_channels, 1) * result.size
        return multiplications <= _MOST_MULTIPLICATIONS[_has_xlas_layout(params)]
    return max(shape[-1:] if name == "lu_pivots_to_permutation" else shape[-2:]) <= _LARGEST_MATRIX


def _has_xlas_layout(params: Params) -> bool:
    """Whether a convolution has no groups, channels last, and a kernel of `[*taps, in, out]`."""
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    last = len(x_axes) - 1
    is_last = x_axes[1] == y_axes[1] == last and kernel_axes[:2] == (last, last - 1)
    return is_last and params["feature_group_count"] == params["batch_group_count"] == 1
