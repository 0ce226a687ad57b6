"""A Fourier transform as products with complex matrices."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SHORT = 32  # a transform of up to this length is one matrix product, even if it could be split


def fft(x: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> Array:
    """Computes `lax.fft` one axis at a time. A real transform halves only its last axis."""
    *outer, n = fft_lengths
    inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    z = x.astype(np.result_type(x.dtype, np.complex64))
    for axis in range(-len(outer) - 1, -1):
        z = _along_last_axis(z.swapaxes(axis, -1), inverse).swapaxes(axis, -1)
    if fft_type == lax.FftType.IRFFT:
        z = jnp.concatenate([z, jnp.flip(z[..., 1 : (n + 1) // 2], -1).conj()], -1)
    z = _along_last_axis(z, inverse, n // 2 + 1 if fft_type == lax.FftType.RFFT else n)
    return z.real if fft_type == lax.FftType.IRFFT else z


def _along_last_axis(z: Array, inverse: bool, kept: int | None = None) -> Array:
    n = z.shape[-1]
    rows = _transform(z.reshape(-1, n), 1 if inverse else -1)[:, :kept]
    z = rows.reshape(*z.shape[:-1], rows.shape[1])
    return lax.complex(z.real / n, z.imag / n) if inverse else z


def _transform(z: Array, sign: int) -> Array:
    """Returns the unnormalized DFT of each row of z, with this `sign` in the exponent.

    A long row of length a·b takes one Cooley-Tukey step: transforms of length a, twiddle factors,
    and transforms of length b. That keeps the matrices small.
    """

    def roots_of_unity(rows: int, columns: int, n: int) -> np.ndarray:
        angles = 2 * np.pi * np.outer(range(rows), range(columns)) / n
        return np.exp(sign * 1j * angles).astype(z.dtype)

    n = z.shape[1]
    a = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
    if n <= _SHORT or a == 1:
        return z @ roots_of_unity(n, n, n)
    b = n // a
    first = z.reshape(-1, a, b).mT @ roots_of_unity(a, a, a) * roots_of_unity(b, a, n)[None]
    return (first.mT @ roots_of_unity(b, b, b)).mT.reshape(z.shape)
