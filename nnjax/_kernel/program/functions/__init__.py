"""Element-wise primitives as JAX functions of simpler ones, for scalars.

A renderer traces each once, and writes its equations out for whole vectors. Results below
float32's normal range may be anything down to zero: XLA's threads flush them anyway.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array, lax

from nnjax._jaxpr.rewrites import ELEMENT_WISE
from nnjax._kernel.program.functions import exact, exponentials, scalars
from nnjax._kernel.program.functions.exact import narrow as narrow
from nnjax._kernel.program.functions.exact import widen as widen

FOR_FLOATS: dict[str, Callable[..., Array]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": exponentials.logistic,
    "tanh": exponentials.tanh,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "log2": functools.partial(exponentials.log, base_two=True),
    "polynomial": scalars.horner,
    "fmuladd": scalars.fma,
    "is_finite": lambda x: lax.abs(x) < np.inf,
}
FOR_NUMBERS: dict[str, Callable[..., Array]] = {**ELEMENT_WISE, "sign": exact.sign}
