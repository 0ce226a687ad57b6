"""The operators as plain NumPy loops over one row, in float64. Nothing here uses JAX."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu1": lambda x: np.clip(x, -1, 1),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "sign_bit": lambda x: np.where(x < 0, 1.0, 0.0),
}


def exact_product(w, v):
    return np.asarray(w, np.float64) @ v


def _or_zero(vector, size):
    return np.zeros(size) if vector is None else np.asarray(vector, np.float64)


def _inputs(p, x, aux, dot):
    return dot(p.input_weights, x) + (0 if aux is None else dot(p.aux_weights, aux))


def _rnn(p, x, aux, state, dot):
    z = _inputs(p, x, aux, dot) + dot(p.recurrent_weights, state[0])
    h = ACTIVATIONS[p.activation](z + _or_zero(p.bias, len(z)))
    return h, [h]


def _gru(p, x, aux, state, dot):
    (h,) = state
    units = len(h)
    xr, xz, xn = np.split(_inputs(p, x, aux, dot) + _or_zero(p.bias, 3 * units), 3)
    hr, hz, hn = np.split(dot(p.recurrent_weights, h), 3)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    bn = _or_zero(p.recurrent_bias, units)
    if p.reset_after:
        n = xn + r * (hn + bn)
    else:
        n = xn + dot(p.recurrent_weights, r * h)[2 * units :] + bn
    h = (1 - z) * ACTIVATIONS[p.activation](n) + z * h
    return h, [h]


def _lstm(p, x, aux, state, dot):
    h, c = state
    act, units = ACTIVATIONS[p.activation], len(c)
    sums = _inputs(p, x, aux, dot) + dot(p.recurrent_weights, h)
    gates = "ifgo" if len(sums) == 4 * units else "fgo"

    def part(vector, gate, order=gates):
        return np.asarray(vector, np.float64).reshape(-1, units)[order.index(gate)]

    def pre(gate, cell):
        z = part(sums, gate)
        if p.peephole_weights is not None and gate != "g":
            z = z + part(p.peephole_weights, gate, gates.replace("g", "")) * cell
        if p.layer_norm_weights is not None:
            z = (z - z.mean()) / np.sqrt(z.var() + 1e-8) * part(p.layer_norm_weights, gate)
        return z + part(_or_zero(p.bias, len(sums)), gate)

    f = sigmoid(pre("f", c))
    i = sigmoid(pre("i", c)) if "i" in gates else 1 - f
    c = f * c + i * act(pre("g", c))
    if p.cell_clip:
        c = np.clip(c, -p.cell_clip, p.cell_clip)
    m = sigmoid(pre("o", c)) * act(c)
    if p.projection_weights is not None:
        m = dot(p.projection_weights, m) + _or_zero(p.projection_bias, len(h))
        if p.proj_clip:
            m = np.clip(m, -p.proj_clip, p.proj_clip)
    return m, [m, c]


def _svdf(p, x, aux, state, dot):
    time_weights = np.asarray(p.time_weights, np.float64)
    window = state[0].reshape(time_weights.shape).copy()
    window[:, -1] = dot(p.feature_weights, x)
    y = (window * time_weights).sum(1).reshape(-1, p.rank).sum(1)
    shifted = np.zeros_like(window)
    shifted[:, :-1] = window[:, 1:]
    return ACTIVATIONS[p.activation](y + _or_zero(p.bias, len(y))), [shifted.ravel()]


_STEPS = {"RNNParams": _rnn, "GRUParams": _gru, "LSTMParams": _lstm, "SVDFParams": _svdf}


def run_row(p, x, state, aux=None, mask=None, reset=None, reverse=False, dot=exact_product):
    """One sequence `[T, I]`. The state is a list of vectors."""
    step, time = _STEPS[type(p).__name__], len(x)
    state = [np.asarray(part, np.float64) for part in state]
    outputs = [None] * time
    for t in reversed(range(time)) if reverse else range(time):
        boundary = t + 1 if reverse else t
        if reset is not None and boundary < time and reset[boundary]:
            state = [np.zeros_like(part) for part in state]
        y, after = step(p, x[t], None if aux is None else aux[t], state, dot)
        if mask is None or mask[t]:
            outputs[t], state = y, after
        else:
            outputs[t] = np.zeros_like(y)
    return np.stack(outputs), state


def run(p, x, state, *, reverse=False, dot=exact_product, **per_step):
    """Batch-major `[..., T, I]`, with at least one row and one step."""
    batch = x.shape[:-2]
    rows = []
    for row in np.ndindex(batch):
        given = {name: a[row] for name, a in per_step.items() if a is not None}
        start = [np.asarray(part)[row] for part in state]
        rows.append(run_row(p, x[row], start, reverse=reverse, dot=dot, **given))

    def gather(values):
        return np.reshape(values, batch + values[0].shape)

    ys, states = zip(*rows, strict=True)
    return gather(ys), [gather(part) for part in zip(*states, strict=True)]
