"""The integer LSTMs, one number at a time, in Python's unbounded integers."""

import math

import numpy as np

f32 = np.float32


def sat(x, bits):
    return max(-(2 ** (bits - 1)), min(2 ** (bits - 1) - 1, x))


def wrap32(x):
    return (x + 2**31) % 2**32 - 2**31


def sign(x):
    return (x > 0) - (x < 0)


def div(a, b):
    return sign(a) * (abs(a) // b)


def mul16(a, b):
    """Multiplies two Q0.15 numbers, with rounding and saturation. `mul32` does so for Q0.31."""
    return sat((a * b + 2**14) >> 15, 16)


def mul32(a, b):
    return sat((a * b + 2**30) >> 31, 32)


def rsh(x, n):
    """Shifts right by n bits, and rounds halves away from zero."""
    return sign(x) * ((abs(x) + 2 ** (n - 1)) >> n) if n else x


def split(r):
    """Returns a real factor as a Q0.31 multiplier and a power of two, which `apply` takes."""
    q, e = math.frexp(r)
    m = math.floor(q * 2**31 + 0.5)
    if m == 2**31:
        m, e = 2**30, e + 1
    return (0, 0) if e < -31 else (m, e)


def apply(x, m, e):
    return rsh(mul32(wrap32(x << max(e, 0)), m), max(-e, 0))


def rescale(x, r):
    return apply(x, *split(float(r)))


def _exp(a, k):
    p = 15 - k
    r = (a & (2 ** (p - 2) - 1)) - 2 ** (p - 2)
    x = sat(r << k, 16) + 4096
    x2 = mul16(x, x)
    t = rsh(mul16(rsh(mul16(x2, x2), 2) + mul16(x2, x), 10923) + x2, 1)
    y = sat(28918 + mul16(28918, x + t), 16)
    for j, factor in enumerate((25520, 19875, 12055, 4435, 600, 11, 0), -2):
        if j < k and (r - a) >> (p + j) & 1:
            y = mul16(y, factor)
    return 32767 if a == 0 else 0 if k > 5 and a < -32 * 2**p else y


def _reciprocal(e):
    d = (e + 32768) >> 1
    x = 23130 + mul16(d, -15420)
    for _ in range(3):
        x += sat(4 * mul16(x, 8192 - mul16(d, x)), 16)
    return x


def sigmoid(a):
    y = sat(2 * _reciprocal(_exp(-abs(a), 3)), 16)
    return y if a > 0 else 16384 if a == 0 else 32767 - y


def tanh(a, k=3):
    return sign(a) * sat(4 * (_reciprocal(_exp(-abs(a), k + 1)) - 8192), 16)


def inverse_sqrt(v):
    if v <= 1:
        return 2**31 - 1, 0
    s = 11
    while v >= 2**29:
        v, s = v >> 2, s + 1
    while v < 2**27:
        v, s = v << 2, s - 1
    half, x = rsh(v >> 1, 1), 2**28
    for _ in range(5):
        cube = sat(64 * mul32(mul32(x, x), x), 32)
        x = sat(8 * (mul32(3 * 2**27, x) - mul32(half, cube)), 32)
    m = mul32(x, 1518500250)
    return (m << -s, 0) if s < 0 else (m, -s)


def layer_norm(z, weights, bias, scale):
    mean = div(1024 * sum(z), len(z))
    v = div(sum(a * a for a in z) * (2**20 // len(z)) - mean * mean, 2**20)
    root = inverse_sqrt(v if v >= 1 else max(1, int(f32(10000) * f32(scale))))
    m, e = split(float(f32(scale)))
    terms = zip(z, weights, bias, strict=True)
    sums = [wrap32(apply(1024 * a - mean, *root) * w + b) for a, w, b in terms]
    return [sat(apply(rsh(u, 10), m, e + 12), 16) for u in sums]


def _product(matrix, v, v_zero=0, w_zero=0):
    rows = np.asarray(matrix).tolist()
    return [sum((w - w_zero) * (a - v_zero) for w, a in zip(row, v, strict=True)) for row in rows]


def _listed(vector, size):
    return [0] * size if vector is None else np.asarray(vector).tolist()


def uint8_step(p, x, h, c):
    units, zero = len(c), p.weights_zero_point
    terms = zip(
        _product(p.input_weights, x, 128, zero),
        _product(p.recurrent_weights, h, 128, zero),
        _listed(p.bias, 4 * units),
        strict=True,
    )
    z = [sat(rescale(sum(t), 4096 * float(f32(p.weights_scale)) / 128), 16) for t in terms]
    h, c = [None] * units, list(c)
    for u in range(units):
        i, f, g, o = z[u::units]
        c[u] = sat(rsh(mul16(sigmoid(i), tanh(g)), 4) + mul16(sigmoid(f), c[u]), 16)
        h[u] = 128 + sat(rsh(mul16(sigmoid(o), tanh(sat(2 * c[u], 16))), 8), 8)
    return h, c


def int8_step(p, x, h, c):
    units, n = len(c), round(math.log2(p.cell_scale))
    from_x = _product(p.input_weights, x, p.input_zero_point)
    from_h = _product(p.recurrent_weights, h, p.output_zero_point)
    gates = "ifgo" if len(from_x) == 4 * units else "fgo"
    normed = p.layer_norm_weights is not None

    def pre(gate, cell):
        k = gates.index(gate)
        rows = slice(k * units, (k + 1) * units)
        sk = f32(p.gate_scale[k] if normed else 2**-12)
        bias = _listed(p.bias, len(from_x))[rows]
        z = []
        for u in range(units):
            ratio = f32(p.input_weights_scale[k]) * f32(p.input_scale) / sk
            a = sat(rescale(from_x[rows][u] + (0 if normed else bias[u]), ratio), 16)
            ratio = f32(p.recurrent_weights_scale[k]) * f32(p.output_scale) / sk
            a = sat(a + rescale(from_h[rows][u], ratio), 16)
            if p.peephole_weights is not None and gate != "g":
                j = gates.replace("g", "").index(gate)
                ratio = f32(2**n) * f32(p.peephole_weights_scale[j]) / sk
                a = sat(a + rescale(int(p.peephole_weights[j * units + u]) * cell[u], ratio), 16)
            z.append(a)
        if normed:
            weights = p.layer_norm_weights[rows].tolist()
            return layer_norm(z, weights, bias, p.layer_norm_weights_scale[k])
        return z

    def clamp(values, bound):
        return [max(-bound, min(bound, a)) for a in values] if bound > 0 else values

    f = [sigmoid(a) for a in pre("f", c)]
    i = [sigmoid(a) for a in pre("i", c)] if "i" in gates else [32767 - a for a in f]
    g = [tanh(a) for a in pre("g", c)]
    c = [sat(rsh(f[u] * c[u], 15) + rsh(i[u] * g[u], 30 + n), 16) for u in range(units)]
    c = clamp(c, int(min(f32(p.cell_clip) / f32(p.cell_scale), 32767)))
    o = [sigmoid(a) for a in pre("o", c)]
    sm, zm = f32(p.hidden_scale), p.hidden_zero_point
    m = [rescale(o[u] * tanh(c[u], 15 + n), f32(2**-30) / sm) for u in range(units)]
    if p.projection_weights is None:
        return [sat(a + zm, 8) for a in m], c
    sums = _product(p.projection_weights, [sat(a - zm, 8) + zm for a in m])
    ratio = f32(p.projection_weights_scale) * sm / f32(p.output_scale)
    terms = zip(sums, _listed(p.projection_bias, len(sums)), strict=True)
    h = [sat(rescale(a + b, ratio) + p.output_zero_point, 8) for a, b in terms]
    return clamp(h, int(min(f32(p.proj_clip) / f32(p.output_scale), 127))), c


def run(p, x, state):
    """Batch-major `[B, T, I]`. Returns y and the last (h, c), as lists."""
    step = uint8_step if x.dtype == np.uint8 else int8_step
    ys, hs, cs = [], [], []
    for row, h, c in zip(*(np.asarray(a).tolist() for a in (x, *state)), strict=True):
        ys.append([])
        for frame in row:
            h, c = step(p, frame, h, c)
            ys[-1].append(h)
        hs.append(h)
        cs.append(c)
    return ys, hs, cs
