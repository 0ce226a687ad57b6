"""Element-wise primitives, such as exp, written as scalar JAX functions of simpler primitives.

A back end traces each function once for a dtype, and emits its equations for whole vectors. The
float functions serve both float32 and float64. A result that would be subnormal may be anything
down to zero, since XLA's threads flush subnormals anyway.

Every back end shares these functions, so they have no branches, no tables in memory and no calls.
They tolerate a float division that is off by two units in the last place, and an `fma` that rounds
twice.

Coefficients that are marked as fitted minimize the largest relative error of the function's result.
They come from Lawson's reweighted least squares, in float64 on 2,000 Chebyshev nodes. From the
lowest power up, each was rounded to float32, and the others were then fitted again. Those that are
marked as interpolated come from `mpmath.chebyfit`, with 40 digits or more.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array, lax

from nnjax._jaxpr.native import with_int64
from nnjax._jaxpr.rewrites import ELEMENT_WISE
from nnjax._kernel.program.functions import (
    error_function,
    exact,
    exponentials,
    hyperbolic,
    powers,
    scalars,
    threefry,
    trigonometry,
)

FOR_FLOATS: dict[str, Callable[..., Array]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": exponentials.logistic,
    "tanh": exponentials.tanh,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "log2": functools.partial(exponentials.log, base_two=True),
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "erf_inv": error_function.erf_inv,
    "rem": exact.rem,
    "nextafter": exact.nextafter,
    "polynomial": scalars.horner,
    "fmuladd": scalars.fma,
    "is_finite": lambda x: lax.abs(x) < np.inf,
}
FOR_INTEGERS: dict[str, Callable[..., Array]] = {"threefry": threefry.rounds, "native": with_int64}
FOR_NUMBERS: dict[str, Callable[..., Array]] = {**ELEMENT_WISE, "sign": exact.sign}
