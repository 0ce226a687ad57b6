"""Turns a float LSTM into an integer one, for inputs within ±1."""

import numpy as np

import nnjax


def _blocks(weights, count, dtype):
    """Quantizes `count` equal blocks of rows, each by its own scale. Returns codes and scales."""
    rows = np.asarray(weights).reshape(count, -1)
    scales = abs(rows).max(1) / np.iinfo(dtype).max
    codes = np.round(rows / scales[:, None]).astype(dtype).reshape(weights.shape)
    return codes, tuple(scales.tolist())


def _bias(bias, scales):
    return np.round(bias / np.repeat(scales, len(bias) // len(scales))).astype(np.int32)


def to_int8(p, x):
    """Returns `Int8LSTMParams`, with the ranges of h and c from running the float layer on x."""
    y, state = nnjax.lstm(p, x)
    gates = len(p.bias) // state.c.shape[-1]
    low, high = min(float(y.min()), 0), max(float(y.max()), 0)
    fields = {
        "input_scale": 1 / 120,
        "input_zero_point": 5,
        "output_scale": (high - low) / 255,
        "output_zero_point": round(-128 - 255 * low / (high - low)),
        "cell_scale": 2.0 ** (np.ceil(np.log2(float(abs(state.c).max()))).item() - 14),
        "cell_clip": p.cell_clip,
    }
    for name, count, dtype in (
        ("input_weights", gates, np.int8),
        ("recurrent_weights", gates, np.int8),
        ("peephole_weights", gates - 1, np.int16),
        ("layer_norm_weights", gates, np.int16),
    ):
        if getattr(p, name) is not None:
            fields[name], fields[f"{name}_scale"] = _blocks(getattr(p, name), count, dtype)
    if p.layer_norm_weights is None:
        fields["bias"] = _bias(p.bias, np.array(fields["input_weights_scale"]) / 120)
    else:
        fields["bias"] = _bias(p.bias, np.array(fields["layer_norm_weights_scale"]) / 1024)
        fields["gate_scale"] = 2**-12
    if p.projection_weights is not None:
        fields["projection_weights"], (scale,) = _blocks(p.projection_weights, 1, np.int8)
        fields["projection_bias"] = _bias(p.projection_bias, [scale / 128])
        fields |= {"projection_weights_scale": scale, "hidden_scale": 1 / 128}
        fields["hidden_zero_point"] = 0
    return nnjax.Int8LSTMParams(**fields)


def to_uint8(p):
    scale = float(max(abs(p.input_weights).max(), abs(p.recurrent_weights).max())) / 120
    return nnjax.Uint8LSTMParams(
        input_weights=np.round(p.input_weights / scale + 125).astype(np.uint8),
        recurrent_weights=np.round(p.recurrent_weights / scale + 125).astype(np.uint8),
        bias=_bias(p.bias, [scale / 128]),
        weights_scale=scale,
        weights_zero_point=125,
    )
