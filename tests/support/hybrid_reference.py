"""TFLite's hybrid product in NumPy, to plug into the loops of reference.py."""

import dataclasses
from typing import NamedTuple

import numpy as np

f32 = np.float32


def round_half_away(x):
    x = np.asarray(x, np.float64)
    return np.sign(x) * np.floor(np.abs(x) + 0.5)


def symmetric(v):
    """Quantizes v to int8 around zero. Returns the codes, the scale and the zero point."""
    reach = np.abs(v).max()
    if reach == 0:
        return np.zeros(v.shape), f32(1), 0
    return round_half_away(v * (f32(127) / reach)).clip(-127, 127), reach / f32(127), 0


def asymmetric(v):
    low, high = min(0.0, float(v.min())), max(0.0, float(v.max()))
    if low == high:
        return np.zeros(v.shape), f32(1), 0
    s = (high - low) / 255
    z = -128 - low / s if 128 + abs(low / s) < 127 + abs(high / s) else 127 - high / s
    z = round_half_away(z).clip(-128, 127)
    return round_half_away(f32(z) + v * (f32(1) / f32(s))).clip(-128, 127), f32(s), z


class Rounded(NamedTuple):
    codes: np.ndarray
    row_scales: np.ndarray
    quantize_input: object


def product(w, v):
    codes, scale, zero_point = w.quantize_input(np.asarray(v, f32))
    return (w.codes @ (codes - zero_point)).astype(f32) * (scale * w.row_scales)


def quantized(p, asymmetric_inputs=False):
    """Quantizes float parameters. Matrices become `Rounded`, for use with `product`.

    Peephole and time weights are quantized and then dequantized.
    """
    gates = {"RNNParams": 1, "GRUParams": 3, "SVDFParams": 1}.get(type(p).__name__)
    if gates is None:
        last = p.recurrent_weights if p.projection_weights is None else p.projection_weights
        gates = len(p.recurrent_weights) // last.shape[1]
    counts = {"projection_weights": 1, "peephole_weights": gates - 1}
    changes = {}
    for name, w in vars(p).items():
        if w is not None and name.endswith("weights") and name != "layer_norm_weights":
            codes, scales, _ = zip(
                *map(symmetric, np.split(w, counts.get(name, gates))), strict=True
            )
            codes, scales = np.concatenate(codes), np.repeat(scales, len(codes[0]))
            if name in ("peephole_weights", "time_weights"):
                changes[name] = (codes.T * scales).T
            else:
                changes[name] = Rounded(
                    codes, scales, asymmetric if asymmetric_inputs else symmetric
                )
    return dataclasses.replace(p, **changes)
