"""Fourier transforms and their windows. A last axis of 2 holds real and imaginary parts."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.operators.shapes import axis_among
from nnjax.onnx._messages import DTYPES
from nnjax.onnx._operators.values import (
    Known,
    Namespace,
    Tensor,
    Value,
    bounded,
    cast,
    integer,
    wide,
)


def _dft(
    x: Tensor,
    length: Known = None,
    axis: Known = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    axis = axis_among(integer(axis) if axis is not None else 1 if opset < 20 else -2, x.ndim)
    size = None if length is None else integer(length)
    bounded([size or 0, x.size // max(x.shape[axis], 1)])
    parts = jnp.unstack(jnp.asarray(wide(x)), axis=-1)
    signal = lax.complex(*parts) if len(parts) > 1 else parts[0]
    if inverse and onesided:
        return jnp.fft.irfft(signal, size, axis)[..., None].astype(x.dtype)
    transform = jnp.fft.ifft if inverse else jnp.fft.rfft if onesided else jnp.fft.fft
    spectrum = transform(signal, size, axis)
    return jnp.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


def _stft(
    signal: Tensor,
    step: Known,
    window: Tensor | None = None,
    length: Known = None,
    *,
    onesided: int = 1,
) -> Array:
    """Computes a short-time Fourier transform.

    A real signal may lack its last axis of 1: PyTorch exports it so, and ONNX Runtime allows that.
    """
    total = signal.shape[1]
    signal = signal if signal.ndim > 2 else signal[..., None]
    size = len(window) if window is not None else total if length is None else integer(length)
    if not 0 < size <= total or integer(step) < 1:
        raise ValueError(f"{total} samples hold no frame of {size}, every {integer(step)}")
    starts = range(0, total - size + 1, integer(step))
    bounded([len(signal), len(starts), size])
    frames = jnp.take(
        signal, jnp.arange(0, starts.stop, starts.step)[:, None] + jnp.arange(size), 1, mode="clip"
    )
    frames = frames if window is None else frames * window[:, None]
    return _dft(frames, axis=2, opset=20, onesided=onesided)


def _cosines(
    xp: Namespace, size: Known, periodic: int, datatype: int, weights: Sequence[float]
) -> Tensor:
    """Returns a window that is a sum of cosines, with `weights[k]` for the k-th harmonic."""
    (count,) = bounded([integer(size)])
    angles = 2 * np.pi * xp.arange(count) / (count if periodic else count - 1)
    window: Value = sum(w * xp.cos(k * angles) for k, w in enumerate(weights))
    return cast(window, DTYPES[datatype])


def _hann(size: Known, *, xp: Namespace, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosines(xp, size, periodic, output_datatype, [0.5, -0.5])


def _blackman(size: Known, *, xp: Namespace, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosines(xp, size, periodic, output_datatype, [0.42, -0.5, 0.08])


def _hamming(
    size: Known,
    *,
    xp: Namespace,
    opset: int,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Tensor:
    weights = [alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46]
    return _cosines(xp, size, periodic, output_datatype, weights)


OPERATORS: dict[str, Callable[..., Value]] = {
    "BlackmanWindow": _blackman,
    "DFT": _dft,
    "HammingWindow": _hamming,
    "HannWindow": _hann,
    "STFT": _stft,
}
