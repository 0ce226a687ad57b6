"""Histograms of a tensor's absolute values, with two bins for each octave."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BINS = 160
_LOWEST = 127 - BINS // 4  # the float32 exponent of the first bin, which also holds the zeros
# The upper edge of each bin. Each octave is split at 1.5 times its start.
_TOPS = np.ldexp([1.5, 2.0], np.arange(BINS // 2)[:, None] + _LOWEST - 127).ravel()


def bins(x: Array) -> Array:
    """Returns each value's bin, from its float32 exponent and the first bit of its mantissa."""
    leading_bits = lax.bitcast_convert_type(abs(x), jnp.int32) >> 22
    return jnp.clip(leading_bits - 2 * _LOWEST, 0, BINS - 1)


class Histogram(NamedTuple):
    """The count in each bin. The methods ignore the first bin, and so the zeros."""

    counts: np.ndarray

    def quantile(self, share: float) -> float:
        """Returns a magnitude that at least this fraction of the values stay below."""
        below = np.cumsum(self.counts[1:], dtype=np.float64)
        return float(_TOPS[1 + np.searchsorted(below, share * below[-1])])

    def share_below(self, size: float) -> float:
        below = np.cumsum(self.counts[1:], dtype=np.float64)
        return float(np.interp(size, _TOPS[1:], below) / max(below[-1], 1))
