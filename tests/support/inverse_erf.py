"""The inverse of the error function in float64, from the standard library."""

import math
import statistics

import numpy as np


def _inverse(x):
    size = abs(x)
    if not size < 1:
        return x * math.inf if size == 1 else math.nan
    y = -statistics.NormalDist().inv_cdf((1 - size) / 2) / math.sqrt(2)
    for _ in range(2):  # Newton's method
        excess = math.erf(y) - size if size < 0.5 else 1 - size - math.erfc(y)
        y -= excess * math.exp(y * y) * math.sqrt(math.pi) / 2
    return math.copysign(y, x)


erf_inv = np.vectorize(_inverse, [float])
