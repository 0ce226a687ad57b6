"""`load(trainable=True)`, and integer LSTMs on their way into a file."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from calibration import to_int8
from exporting import check, exported
from helpers import (
    assert_close,
    costly,
    exhaustive,
    int8_lstms,
    layer,
    normal,
    run,
    sweep_product,
    thorough,
)
from hypothesis import given
from quantizing import decoded, encoded, reloaded, saved_bytes
from quantizing import run as in_runtime
from runtimes import in_micro
from tflite_models import chained, schema

import nnjax

pytestmark = pytest.mark.usefixtures("standard_promotion")

FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
X, W = normal(0, 2, 6, 3), normal(1, 8, 3) / 2
DATA = [(normal(seed, *X.shape),) for seed in range(8)]


def models(fn, target="litert", mode="int8", data=DATA, **options):
    """The float model, the integer one, and that as a trainable one."""
    model = exported(fn, *data[0], target=target, **options).model
    data = [data] if options else data
    small = nnjax.tflite.quantize(model, data, mode=mode, target=target)
    return model, small, reloaded(small, target=target, trainable=True)


def cosine(a, b):
    return float(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))


@pytest.mark.parametrize(
    ("kind", "target", "mode"),
    sweep_product(
        ["lstm", "gru", "svdf"],
        ["litert", "micro"],
        ["int8", "16x8"],
        plain=[],
        every=5,
    ),
)
def test_the_forward_pass_is_the_devices_and_the_gradient_the_floats(kind, target, mode):
    params = layer(kind, 3, 8)

    def f(x, state):
        y, state = run(params, x, state)
        return y @ W, state

    state = nnjax.zero_state(params, 2)
    model, small, trainable = models(f, target, mode, state=state)
    assert {w.dtype.name for w in trainable.params.values()} == {"float32"}
    assert trainable.inputs == model.inputs

    def gradient(m):
        return jax.grad(lambda p, x: jnp.sin(m(p, x)[0][0] + 1).sum(), (0, 1))(m.params, X)

    (exact, exact_x), (ours, ours_x) = gradient(model), gradient(trainable)
    assert cosine(exact_x, ours_x) > 0.99
    matrices = [name for name, w in exact.items() if w.ndim == 2 and name in ours]
    assert matrices
    assert all(cosine(exact[name], ours[name]) > 0.98 for name in matrices)

    tuned = jax.tree.map(lambda w, g: w - 0.02 * np.sign(g), trainable.params, ours)
    content, calls = saved_bytes(trainable, tuned), [encoded(x, small.inputs) for x in DATA[:2]]
    assert content != saved_bytes(small) == saved_bytes(trainable)
    expected = [decoded(y, small.outputs) for y in in_runtime(content, target, *calls)]
    assert_close(chained(trainable, *DATA[:2], params=tuned), expected, 0, 0)


@pytest.mark.parametrize("target", thorough("litert") + exhaustive("micro"))
def test_the_fused_lstm_trains_on_the_kernel(target):
    params = layer("lstm", 3, 8)
    _, _, trainable = models(lambda x: nnjax.lstm(params, x)[0], target)
    results = {}
    for name in "kernel" if jax.default_backend() in ("cpu", "gpu") else "auto", "scan":
        with nnjax.implementation(name):
            loss = jax.value_and_grad(lambda p: (trainable(p, X)[0][0] ** 2).sum())
            results[name] = jax.jit(loss)(trainable.params)
    assert_close(*results.values(), 1e-4)
    assert all(g.any() for g in results["scan"][1].values())


def test_no_gradient_passes_a_clamp():
    weights = np.float32([[1, 0.5]])
    data = [(np.float32([[-1], [1]]),)]
    _, _, model = models(lambda x: x @ weights, data=data)
    (name,) = (name for name, w in model.params.items() if w.ndim == 2)

    def gradients(x, factor=1):
        params = model.params | {name: model.params[name] * np.float32([[1], [factor]])}
        return jax.grad(lambda p, x: model(p, x)[0][0].sum(), (0, 1))(params, np.float32(x))

    assert_close(gradients([[0.3], [7]])[1], np.float32([[1.5], [0]]))
    assert_close(gradients([[0.3], [0.3]], 1.5)[0][name], np.float32([[0.6], [0]]), 0.01)


def test_a_bias_keeps_codes_that_float32_cannot_hold():
    weights = 1e-2 * W.T
    _, small, trainable = models(
        lambda x: x @ weights + np.linspace(1, 2, 8, dtype="f"), mode="16x8"
    )
    (bias,) = (w for w in small.params.values() if w.ndim == 1)
    assert (bias != np.int32(np.float32(bias))).any()
    changed = {name: w * (1 + (w.ndim == 2) / 9) for name, w in trainable.params.items()}
    assert np.int64(bias).tobytes() in saved_bytes(trainable, changed)


@pytest.mark.thorough
def test_fine_tuning_wins_back_what_a_coarse_quantization_lost():
    """An input with no use but a huge weight leaves the others a few codes each."""
    lstm = layer("lstm", 4, 8)
    lstm = lstm.replace(input_weights=lstm.input_weights + np.float32([0, 0, 0, 40]))
    xs = normal(0, 40, 16, 8, 4) * np.float32([1, 1, 1, 0])
    training, test = xs[:32], xs[32:]
    model, small, trainable = models(
        lambda x: nnjax.lstm(lstm, x)[0] @ W, "micro", data=[(x,) for x in training]
    )
    exact = jax.jit(jax.vmap(lambda x: model(model.params, x)[0][0]))

    def error_in_micro(params):
        results = in_micro(
            saved_bytes(trainable, params), *(encoded([x], small.inputs) for x in test)
        )
        return np.mean(
            (np.array([decoded(y, small.outputs)[0] for y in results]) - exact(test)) ** 2
        )

    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 200))

    @jax.jit
    def step(params, state):
        def loss(params):
            return jnp.mean(
                (jax.vmap(lambda x: trainable(params, x)[0][0])(training) - exact(training)) ** 2
            )

        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradient, state)
        return value, optax.apply_updates(params, updates), state

    # Coarse weights flip between two codes to the very end, so the best step is kept.
    params, state, tried = trainable.params, optimizer.init(trainable.params), []
    for _ in range(200):
        value, after, state = step(params, state)
        tried.append((float(value), params))
        params = after
    _, params = min(tried, key=lambda entry: entry[0])
    assert error_in_micro(params) < error_in_micro(trainable.params) / 2


def moved(params, seed=0):
    """Each scale by up to a factor of two, and each weight a little."""
    rng = np.random.default_rng(seed)
    return {
        name: np.float32(w + rng.uniform(-1, 1, w.shape) * (0.7 if "log_scale" in name else 0.02))
        for name, w in params.items()
    }


def with_convolution(x):
    y = jax.lax.conv(x[:, None], normal(2, 4, 1, 2, 2), (1, 1), "SAME")
    y = jnp.pad(
        jax.nn.relu(y + normal(3, 4)[:, None, None]), [(0, 0)] * 3 + [(1, 0)], constant_values=0.5
    )
    return jnp.maximum(abs(y - 0.3).mean(1), 0.4) * y.sum(1)


LEARNING = {
    "a loop": lambda x: nnjax.gru(layer("gru", 3, 8), x)[0] @ W,
    "a fused operator": lambda x: nnjax.lstm(layer("lstm", 3, 8), x)[0] @ W @ W.T,
    "a convolution": with_convolution,
}


@pytest.mark.parametrize(
    ("name", "target", "mode"),
    sweep_product(
        [*LEARNING, "a stream"], ["litert", "micro"], ["int8", "16x8"], plain=[], every=3
    ),
)
def test_with_learned_scales_it_is_still_the_device(name, target, mode):
    gru = layer("gru", 3, 8)
    if name == "a stream":
        _, small, _ = models(lambda x, h: run(gru, x, h), target, mode, state=np.zeros((2, 8), "f"))
    else:
        _, small, _ = models(LEARNING[name], target, mode)
    model = reloaded(small, target=target, trainable=True, learn_scales=True)
    assert saved_bytes(model) == saved_bytes(small)
    params, calls = moved(model.params), [encoded(x, small.inputs) for x in DATA[:3]]
    content = saved_bytes(model, params)
    assert scales_in(content) != scales_in(saved_bytes(small))
    expected = [decoded(y, small.outputs) for y in in_runtime(content, target, *calls)]
    assert_close(chained(model, *DATA[:3], params=params), expected, 0, 0)


def scales_in(content):
    tensors = (t for g in schema.ModelT.InitFromPackedBuf(content).subgraphs for t in g.tensors)
    return [list(t.quantization.scale) for t in tensors if t.quantization is not None]


def test_a_range_that_clamps_the_data_learns_to_grow():
    """The inner tensor was calibrated on inputs whose two halves cancel."""
    weights, x = np.float32([[1], [1]]), np.linspace(-1, 1, 64, dtype="f")[:, None]
    data = [(x * np.float32([1, -0.5]),), (x * np.float32([-0.5, 1]),)]
    _, small, _ = models(lambda x: (x @ weights) @ weights.T / 4 + x, data=data)
    model = reloaded(small, trainable=True, learn_scales=True)
    scales = {name: w for name, w in model.params.items() if name.endswith("/log_scale")}
    x = x * np.float32([0.5, 0.5])

    @jax.jit
    @jax.value_and_grad
    def loss(scales):
        return jnp.mean((model(model.params | scales, x)[0][0] - 1.5 * x) ** 2)

    optimizer = optax.adam(0.05)
    state, (first, _) = optimizer.init(scales), loss(scales)
    for _ in range(25):
        updates, state = optimizer.update(loss(scales)[1], state)
        scales = optax.apply_updates(scales, updates)
    (y,) = in_runtime(
        saved_bytes(model, model.params | scales), "litert", encoded([x], small.inputs)
    )
    assert np.mean((decoded(y, small.outputs)[0] - 1.5 * x) ** 2) < first / 10


def test_what_cannot_learn_scales():
    model, small, _ = models(lambda x: x @ W.T)
    with pytest.raises(ValueError, match="learn_scales=True goes with trainable=True"):
        reloaded(small, learn_scales=True)
    with pytest.raises(ValueError, match="no integer operators, so it has no scales to learn"):
        reloaded(model, trainable=True, learn_scales=True)
    model = reloaded(small, trainable=True, learn_scales=True)
    (name,) = (name for name in model.params if name.endswith("/log_scale"))
    with pytest.raises(ValueError, match=name):
        saved_bytes(model, model.params | {name: np.full(8, np.nan, "f")})


def test_a_float_on_the_edge_of_two_codes_is_rounded_as_on_the_device():
    model = exported(lambda x: x[::-1], np.zeros(4096, "f")).model
    small = nnjax.tflite.quantize(model, [(normal(0, 4096),)], mode="16x8", float_io=True)
    step = np.float32(max(max(scales_in(saved_bytes(small)))))
    halves = (np.arange(4096, dtype="f") + 0.5) * step
    calls = [[np.nextafter(halves, to)] for to in (np.float32(0), halves, np.float32(9))]
    assert_close(chained(small, *calls), in_runtime(saved_bytes(small), "litert", *calls), 0, 0)


def test_a_float_model_is_trainable_as_it_is():
    model = exported(lambda x: x @ W.T, X).model
    assert_close(reloaded(model, trainable=True).params, model.params, 0, 0)


@pytest.mark.thorough
@costly
@given(int8_lstms())
def test_int8_parameters_export_to_the_fused_operator(case):
    params, x, _ = case
    lengths = np.arange(8, dtype=np.int32) % 5

    def f(x, lengths):
        y, state = nnjax.lstm(params, x, lengths=lengths, reverse=True)
        return y, state.h, nnjax.lstm(params, x)[0]

    if params.peephole_weights is not None and params.projection_weights is not None:
        with pytest.raises(ValueError, match="cannot take both peepholes and a projection"):
            exported(f, x, lengths)
        params = params.replace(peephole_weights=None)
    file = check(f, x, lengths, atol=0)
    assert file.kinds.count(FUSED) == 2
    assert file.model.inputs["x"].zero_point == params.input_zero_point


@pytest.mark.thorough
def test_an_int8_stream():
    x = np.tanh(X)
    params = to_int8(layer("lstm"), x)
    codes, state = np.int8(120 * x[:, 0] + 5), nnjax.zero_state(params, 2)
    step = lambda x, state: nnjax.lstm_cell(params, x, state)  # noqa: E731
    file = check(step, codes, state=state, atol=0)
    assert file.model.outputs["output_0"].scale == np.float32(params.output_scale)
    (back,) = file.model.cells()
    assert_close(nnjax.lstm_cell(back, codes), nnjax.lstm_cell(params, codes), 0, 0)

    file = exported(step, codes, state=state, target="micro")
    calls = [[codes]] * 3
    assert_close(
        in_micro(file.content, *calls), chained(reloaded(file.model, target="micro"), *calls), 0, 0
    )
    assert FUSED not in file.kinds
    expected = nnjax.lstm(params, np.stack([codes] * 3), time_major=True)[0]
    assert_close(np.array(in_micro(file.content, *calls))[:, 0], expected, 2, 0)
    other = params.replace(hidden_scale=0.01)
    with pytest.raises(ValueError, match="hidden scale that is not the output's"):
        exported(lambda x: nnjax.lstm(other, x[None])[0], codes, target="micro")
    with pytest.raises(ValueError, match="fused operator cannot take an initial state"):
        exported(step, codes, state)
