"""`nnjax.tflite.quantize`, with both runtimes as judges."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from exporting import Exported, exported
from helpers import (
    CELLS,
    assert_close,
    exhaustive,
    layer,
    normal,
    run,
    sweep_product,
    thorough,
)
from quantizing import check_quantized, decoded, encoded, saved_bytes, tensor_types
from quantizing import run as in_runtime
from tflite_models import chained, litert

import nnjax
from nnjax.tflite import quantize

pytestmark = pytest.mark.usefixtures("standard_promotion")

X, TARGETS, FUSED = normal(0, 2, 5, 3), ("litert", "micro"), "UNIDIRECTIONAL_SEQUENCE_LSTM"
DATA = [(normal(seed, *X.shape),) for seed in range(8)]
VARIANTS = CELLS | {
    name: lambda *a, options=options: nnjax.init_lstm(*a, **options)
    for name, options in {
        "lstm_projected": {"projection": 3, "proj_clip": 0.3, "cell_clip": 0.9},
        "lstm_normalized": {"layer_norm": True, "cifg": True, "peephole": True},
        "lstm_relu": {"activation": "relu"},
    }.items()
}


def kinds(model):
    return Exported(saved_bytes(model), model, []).kinds


@pytest.mark.parametrize(
    ("kind", "target", "stream"),
    sweep_product(
        VARIANTS,
        TARGETS,
        [False, True],
        plain=[("lstm", "litert", False), ("gru", "micro", True), ("svdf", "micro", True)],
        every=5,
    ),
)
def test_every_cell_in_int8(kind, target, stream):
    params = layer(VARIANTS[kind], 3, 8)
    if stream:
        state, x = [nnjax.zero_state(params, 2)], X[:, 0]
        model = exported(lambda x, s: nnjax.step([params], x, s), x, state=state).model
        data = [[(x[:, t],) for t in range(5)] for (x,) in DATA]
    else:
        model, data = exported(lambda x: run(params, x)[0], X).model, DATA
    small = check_quantized(model, data, "int8", target, 0.1 if "relu" in kind else 0.05)
    assert [info.dtype for info in (*small.inputs.values(), *small.outputs.values())] == [
        np.int8
    ] * 2
    fused = ["lstm", *["lstm_cifg", "lstm_projected", "lstm_normalized"] * (target == "litert")]
    assert (FUSED in kinds(small)) == (kind in fused and not (stream and target == "micro"))
    assert ("SVDF" in kinds(small)) == (kind == "svdf" and stream)


@pytest.mark.parametrize(
    ("kind", "target"),
    sweep_product(["lstm", "gru", "svdf"], TARGETS, plain=[("lstm", "micro")], every=2),
)
def test_16x8(kind, target):
    params = layer(kind)
    model = exported(lambda x, s: run(params, x, s), X, state=nnjax.zero_state(params, 2)).model
    small = check_quantized(model, [DATA[:2], DATA[2:]], "16x8", target, 0.02)
    assert small.inputs["x"].dtype == small.outputs["output_0"].dtype == np.int16
    assert FUSED not in kinds(small)


@pytest.mark.thorough
def test_micros_lstm_over_a_whole_sequence_stays_fused_in_16x8():
    model = exported(lambda x: run(layer("lstm"), x)[0], X).model
    assert FUSED in kinds(check_quantized(model, DATA, "16x8", "micro", 0.02))


W, KERNEL, TABLE, GRU = normal(1, 3, 4), normal(2, 3, 3, 3) / 2, normal(3, 9, 3), layer("gru")


def convolved(x, kernel, groups=1):
    return jax.lax.conv_general_dilated(
        x, kernel, [1], "SAME", None, None, ("NWC", "OWI", "NWC"), groups
    )


def own_cell(x, h):
    z = jax.nn.sigmoid(x @ W + 1)
    h = (1 - z) * h + z * jnp.tanh(jax.nn.standardize(x @ W[::-1] - h))
    return h, h


def padded(x):
    lengths = 2 + (x[:, 0] > 0).sum(1)
    y, _ = nnjax.bidirectional(layer("lstm"), GRU, x, lengths=lengths)
    return y.sum(1) / lengths[:, None]


AROUND = {
    "a classifier": lambda x: jax.nn.softmax(jax.nn.relu(convolved(x, KERNEL) + 0.3).mean(1) @ W),
    "a depthwise convolution": lambda x: jax.nn.leaky_relu(convolved(x, KERNEL[..., :1], 3)) / 4,
    "a cell of one's own": lambda x: nnjax.scan(own_cell, x, jnp.zeros((2, 4)))[0],
    "lengths": padded,
    "masks": lambda x: nnjax.gru(GRU, x, mask=x[..., 0] > -0.5, reset=x[..., 1] > 1)[0],
    "an embedding": lambda x: nnjax.gru(GRU, jnp.asarray(TABLE)[x.argmax(-1) * 4])[1],
    "attention": lambda x: jax.nn.softmax(x @ x.mT / 4) @ x / 2,
    "moving": lambda x: (
        jnp.concatenate([x[:, ::-2], jnp.pad(-x, [(0, 0), (1, 0), (0, 0)])], 1).mT.max(1) / 2,
        jnp.clip(abs(x), 0.2, 1) * (x > 0),
    ),
    "zeros and constants": lambda x: (x - x, 0 * x @ W + 0.5, jnp.tanh(1e-9 * x), x @ (0 * W)),
    "a mask before a softmax": lambda x: [
        jax.nn.softmax(jnp.where(np.tri(5, dtype=bool), x @ x.mT / 4, low))
        for low in (-1e9, -np.inf)
    ],
    "a norm of frames of any level": lambda x: jax.nn.standardize(
        jnp.concatenate([x, x[..., :1] * 0 + 2], -1) * np.geomspace(1, 0.05, 5, dtype="f")[:, None]
    ),
    "a spectrum": lambda x: jnp.fft.irfft(jnp.fft.rfft(x, 4) * 0.25j),
}


@pytest.mark.parametrize(
    ("name", "target"),
    sweep_product(
        AROUND,
        TARGETS,
        plain=[("a classifier", "litert"), ("zeros and constants", "micro")],
        every=3,
    ),
)
def test_what_surrounds_a_cell(name, target):
    check_quantized(exported(AROUND[name], X).model, DATA, "int8", target, 0.06)


@pytest.mark.parametrize("name", exhaustive("a classifier", "attention", "moving", "lengths"))
@pytest.mark.parametrize("target", TARGETS)
def test_what_surrounds_a_cell_in_16x8(name, target):
    check_quantized(exported(AROUND[name], X).model, DATA, "16x8", target, 0.04)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["int8", "16x8"])
def test_steep_functions_in_litert(mode):
    model = exported(lambda x: (jnp.log(x * x + 0.02) / 4, jax.nn.elu(x)), X).model
    check_quantized(model, DATA, mode, "litert", 0.06 if mode == "int8" else 0.01)


def test_a_part_of_a_large_state_keeps_its_own_range():
    def step(x, state):
        h, c = jnp.tanh(x + state[0]), state[1] + 50 * x
        state = jnp.stack([h, c])
        return state[0] @ W, state

    model = exported(step, X, state=np.zeros((2, *X.shape), np.float32)).model
    check_quantized(model, [DATA[:2], DATA[2:4]], "int8", "litert", 0.06)


def test_a_second_input_of_other_sizes_is_no_state():
    model = exported(lambda a, b: jax.nn.sigmoid(a + b / 1e4), X, X).model
    small = check_quantized(model, [(x, -1e4 * x[::-1]) for (x,) in DATA], "int8", "litert", 0.02)
    assert small.inputs["b"].dtype == np.int8


def test_integers_beyond_int16_are_refused():
    counts = np.int32(1e5 * X)
    with pytest.raises(ValueError, match="a CAST reads 'x', whose integers exceed int16"):
        quantize(exported(lambda x: x / 1e5, counts).model, [(counts,)])


def test_weights_have_a_scale_for_each_channel():
    weights = W * np.float32([1, 1e-3, 30, 0])
    small = check_quantized(exported(lambda x: x @ weights, X).model, DATA, "int8", "litert", 2)
    (codes,) = (w for w in small.params.values() if w.dtype == np.int8)
    assert abs(codes).max(1).tolist() == [127, 127, 127, 0]


def test_float_inputs_and_outputs():
    model = exported(lambda x: jnp.tanh(x @ W / 4), X).model
    small = check_quantized(model, DATA, "int8", "litert", 0.02, float_io=True)
    assert (small.inputs, small.outputs) == (model.inputs, model.outputs)


@pytest.mark.parametrize("named", thorough(True, False))
def test_a_state_that_a_step_hands_out_has_one_scale(named):
    lstm = layer("lstm")

    def step(x, state):
        y, state = nnjax.lstm_cell(lstm, x, state)
        return {"y": y, "state": state} if named else (y, state)

    state, data = nnjax.zero_state(lstm, 2), []
    for x in normal(0, 30, 2, 3):
        data.append((x, *state))
        _, state = nnjax.lstm_cell(lstm, x, state)
    small = check_quantized(
        exported(step, X[:, 0], state).model, data[::-1], "int8", "litert", 0.02
    )
    x, *before = small.inputs.values()
    after = [info for name, info in small.outputs.items() if name[-2:] in ("_h", "_c")]
    assert before == after
    assert (x.dtype, before[0].dtype) == (np.int8, np.int16)


@pytest.mark.parametrize("kind", thorough("gru", "lstm", "svdf"))
def test_the_error_does_not_grow_along_a_stream(kind):
    params, frames = layer(kind, 3, 8), normal(0, 1000, 1, 3)
    state = [nnjax.zero_state(params, 1)]
    file = exported(lambda x, s: nnjax.step([params], x, s), frames[0], state=state, target="micro")
    data = [[(x,) for x in normal(seed, 50, 1, 3)] for seed in range(1, 9)]
    small = quantize(file.model, data, target="micro")
    results = in_runtime(saved_bytes(small), "micro", *(encoded([x], small.inputs) for x in frames))
    ys = np.array([decoded(y, small.outputs)[0] for y in results])
    errors = (ys - run(params, frames, time_major=True)[0]) ** 2
    first, *_, last = np.sqrt(errors.reshape(4, -1).mean(1))
    assert last < min(1.25 * first, 0.02)


@pytest.mark.thorough
def test_an_open_time_axis_stays_open():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, t, 3"), np.float32)
    stack = [layer("lstm"), layer("rnn", 4), layer("gru", 4)]
    model = exported(lambda x: nnjax.stack(stack, x)[0], shape).model
    small = quantize(model, [(X[:, :2],), *DATA])
    assert small.inputs["x"].shape == (2, None, 3)
    (x,) = encoded([X], small.inputs)
    runner = Interpreter(model_content=saved_bytes(small)).get_signature_runner()
    assert_close(decoded(runner(x=x).values(), small.outputs), nnjax.stack(stack, X)[0], 0.05)


@pytest.mark.parametrize(
    ("mode", "share", "atol"), [("float16", 0.55, 2e-3), ("hybrid", 0.33, 0.05)]
)
@pytest.mark.parametrize("kind", ["lstm", *exhaustive("gru", "rnn", "lstm_everything")])
def test_modes_that_round_only_weights(kind, mode, share, atol):
    params = jax.tree.map(lambda w: w / 6, layer(kind, 128, 128))
    table, head = normal(0, 300, 128), normal(1, params.output_size, 64) / 16
    tokens = np.array([[3, 299, 0, 7]], np.int32)
    file = exported(lambda i: run(params, jnp.asarray(table)[i])[0] @ head, tokens)
    small = quantize(file.model, mode=mode)
    content = saved_bytes(small)
    assert len(content) < share * len(file.content)
    assert {"float16": "float16", "hybrid": "int8"}[mode] in tensor_types(content)
    assert_close(litert(content, [tokens]), chained(small, [tokens]), 1e-4)
    assert_close(chained(small, [tokens]), chained(file.model, [tokens]), atol)
    check_quantized(small, [(tokens,)], "int8", "litert", 0.1)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("litert", ["SIN (2 times)", "CAST to int32"]),
        ("micro", ["SIN (2 times)", "EXP", "CAST to int32"]),
    ],
)
def test_what_has_no_integer_form_is_listed_at_once(target, names):
    model = exported(lambda x: jnp.exp(jnp.sin(jnp.sin(x))).astype(jnp.int32), X).model
    with pytest.raises(ValueError, match="no integer form") as caught:
        quantize(model, DATA, target=target)
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == names


def test_data_is_read_once_and_not_held():
    model, alive = exported(jnp.tanh, X).model, []

    def data():
        for seed in range(30):
            assert sum(reference() is not None for reference in alive) < 4
            x = normal(seed, *X.shape) + 40 * (seed == 17)
            alive.append(weakref.ref(x))
            yield (x,)

    assert quantize(model, data()).inputs["x"].scale > 0.02
    assert len(alive) == 30


BAD = {
    "the data is empty": ([], [[]]),
    r"data\[1\] holds NaN or infinity in the input 'x'": ([(X,), (X * np.nan,)],),
    r"data\[0\]\[1\] does not fit: input 'x' has shape \(5, 3\), but must be": ([[(X,), (X[0],)]],),
    r"data\[0\] does not fit: The model takes the inputs \['x'\], got 2": ([(X, X)],),
    "its tensor 'output_0' reaches NaN or infinity": ([(-abs(X),)],),
    "needs data": (None,),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data(message):
    model = exported(jnp.log, abs(X)).model
    for data in BAD[message]:
        with pytest.raises(ValueError, match=message):
            quantize(model, data)


def test_bad_arguments():
    model = exported(jnp.tanh, X).model
    with pytest.raises(ValueError, match="quantized already"):
        quantize(quantize(model, DATA), DATA)
    with pytest.raises(ValueError, match="TFLite Micro has no hybrid operators"):
        quantize(model, mode="hybrid", target="micro")
    with pytest.raises(ValueError, match="mode must be"):
        quantize(model, DATA, mode="int4")
    with pytest.raises(TypeError, match=r"model must come from nnjax\.tflite\.load"):
        quantize("model.tflite", DATA)
    with pytest.raises(TypeError, match="data must yield tuples"):
        quantize(model, {"x": X})
    with pytest.raises(ValueError, match="beyond ±65504"):
        quantize(exported(lambda x: x @ (1e6 * W), X).model, mode="float16")
    with pytest.warns(UserWarning, match="holds none of nnjax's parameter classes"):
        assert nnjax.quantize(model.params) == {}
