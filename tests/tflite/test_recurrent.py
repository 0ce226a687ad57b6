"""Random models of each fused operator, against two invocations of LiteRT."""

import dataclasses

import calibration
import helpers
import hybrid_reference
import nnapi_models
import numpy as np
import pytest
from helpers import assert_close, layer, normal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nnapi_models import lstm_block, lstm_four
from tflite_models import Tensor, chained, litert, one_operator, options, result, variable
from tflite_models import given as fed

# LiteRT's identity is wrong in an LSTM, and it has no sigmoid.
ACTIVATIONS = {"relu": 1, "relu1": 2, "relu6": 3, "tanh": 4}
FORMS = "float", "asymmetric", "symmetric", "uint8"
forms = pytest.mark.parametrize("form", helpers.sweep(FORMS, "float"))
few = settings(
    max_examples=max(2, settings().max_examples // 4),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def stored(weights, form):
    if weights is None or form == "float":
        return weights
    codes, scale, _ = hybrid_reference.symmetric(weights)
    return Tensor(codes.astype(np.int8).view("uint8" if form == "uint8" else "int8"), scale)


def state(width):
    return variable(np.zeros((2, width), np.float32))


def table(name, params, form, **fields):
    fields["fusedActivationFunction"] = ACTIVATIONS[params.activation]
    if "LSTM" in name:
        fields |= {"cellClip": params.cell_clip, "projClip": params.proj_clip}
    return options(name, asymmetricQuantizeInputs=form == "asymmetric", **fields)


def check(folder, *operator, count=None):
    builder = one_operator(*operator)
    builder.graph.outputs = builder.graph.outputs[:count]
    calls = builder.feeds, [np.flip(feed).copy() for feed in builder.feeds]
    assert_close(chained(builder.load(folder), *calls), litert(builder.content(), *calls))


def rnn_block(p, form):
    weights = stored(p.input_weights, form), stored(p.recurrent_weights, form)
    return [*weights, p.bias, state(len(p.bias))]


def lstm_weights(p, form):
    block = lstm_block(p)
    return [w if i in (11, 12, 13, 14, 16) else stored(w, form) for i, w in enumerate(block)]


def lstm_state(p):
    return [state(p.recurrent_weights.shape[1]), state(len(p.bias) // nnapi_models.gate_count(p))]


lstm_variants = st.fixed_dictionaries(
    {
        **dict.fromkeys(("cifg", "peephole"), st.booleans()),
        **dict.fromkeys(("cell_clip", "proj_clip"), st.sampled_from((0.4, 0.0))),
        "projection": st.sampled_from((3, None)),
        "activation": st.sampled_from(list(ACTIVATIONS)[::-1]),
    }
)


@pytest.mark.parametrize("form", helpers.sweep(FORMS, "float", "symmetric"))
def test_rnns_and_svdf(form, tmp_path):
    p, x = layer("rnn", activation="relu6"), normal(0, 2, 2, 3)
    check(tmp_path, "RNN", [fed(x[0]), *rnn_block(p, form)], None, table("RNN", p, form))
    for time_major in False, True:
        fields = table("SequenceRNN", p, form, timeMajor=time_major)
        check(tmp_path, "UNIDIRECTIONAL_SEQUENCE_RNN", [fed(x), *rnn_block(p, form)], None, fields)
    p = layer("svdf", activation="relu")
    weights = stored(p.feature_weights, form), stored(p.time_weights, form)
    inputs = [fed(x[0]), *weights, p.bias, state(24)]
    check(tmp_path, "SVDF", inputs, None, table("SVDF", p, form, rank=2))


@forms
@pytest.mark.parametrize("crossed", [False, True])
def test_bidirectional_rnn(crossed, form, tmp_path):
    fw, bw = (layer("rnn", 3, units, aux_size=3 if crossed else None) for units in (4, 5))
    inputs = [fed(normal(0, 2, 5, 3)), *rnn_block(fw, form), *rnn_block(bw, form)]
    inputs += [fed(normal(1, 2, 5, 3)) if crossed else None]
    inputs += [stored(p.aux_weights, form) for p in (fw, bw)]
    fields = table("BidirectionalSequenceRNN", fw, form, mergeOutputs=crossed)
    check(tmp_path, "BIDIRECTIONAL_SEQUENCE_RNN", inputs, [result()] * (2 - crossed), fields)


@pytest.mark.parametrize(
    ("time_major", "form"),
    helpers.sweep_product(
        [None, True, False], FORMS, plain=[(None, "float"), (True, "float"), (None, "asymmetric")]
    ),
)
@few
@given(variant=lstm_variants, layer_norm=st.booleans())
def test_lstm(time_major, form, tmp_path, variant, layer_norm):
    p, x = layer("lstm", layer_norm=layer_norm, **variant), normal(0, 2, 2, 3)
    inputs = [*lstm_weights(p, form), *lstm_state(p), *lstm_four(p, "layer_norm_weights")]
    if time_major is None:
        check(tmp_path, "LSTM", [fed(x[0]), *inputs], None, table("LSTM", p, form))
    else:
        fields = table("UnidirectionalSequenceLSTM", p, form, timeMajor=time_major)
        check(tmp_path, "UNIDIRECTIONAL_SEQUENCE_LSTM", [fed(x), *inputs], None, fields)


@forms
@few
@given(variant=lstm_variants, crossed=st.booleans(), merged=st.booleans())
def test_bidirectional_lstm(form, tmp_path, variant, crossed, merged):
    fw, bw = (layer("lstm", seed=i, aux_size=3 if crossed else None, **variant) for i in (0, 1))
    inputs = [fed(normal(0, 4, 2, 3)), *lstm_weights(fw, form), *lstm_weights(bw, form)]
    inputs += [*lstm_state(fw), *lstm_state(bw), fed(normal(1, 4, 2, 3)) if crossed else None]
    inputs += [stored(w, form) for p in (fw, bw) for w in lstm_four(p, "aux_weights")]
    fields = table("BidirectionalSequenceLSTM", fw, form, mergeOutputs=merged)
    check(tmp_path, "BIDIRECTIONAL_SEQUENCE_LSTM", inputs, [result()] * (2 - merged), fields)


def test_a_hybrid_lstm_of_which_one_gate_is_passed_anew(tmp_path):
    p = layer("lstm")
    inputs = [fed(normal(0, 2, 3)), *lstm_weights(p, "symmetric"), *lstm_state(p)]
    builder = one_operator("LSTM", inputs, None, table("LSTM", p, "symmetric"))
    model = builder.load(tmp_path)
    params = model.params | {"t0.2": np.array(model.params["t0.2"])}
    assert_close(chained(model, builder.feeds, params=params), chained(model, builder.feeds))


def test_diagonal_recurrent_weights(tmp_path):
    p = layer("lstm")
    weights = lstm_weights(p, "float")
    weights[4:8] = [r[0] for r in weights[4:8]]
    fields = table("UnidirectionalSequenceLSTM", p, "float", diagonalRecurrentTensors=True)
    inputs = [fed(normal(0, 2, 5, 3)), *weights, *lstm_state(p)]
    check(tmp_path, "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, None, fields)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_basic_lstm(dtype, tmp_path):
    rng, fields = np.random.default_rng(0), options("LSTM", fusedActivationFunction=4, kernelType=1)
    if dtype == "float32":
        inputs = [fed(normal(0, 2, 3)), state(4), normal(1, 16, 7), normal(2, 16), state(4)]
        return check(tmp_path, "LSTM", inputs, [result()] * 4, fields, count=2)
    h, c = result("uint8", 1 / 128, 128, shape=(64, 4)), result("int16", 2**-11, shape=(64, 4))
    inputs = [
        fed(helpers.codes(rng, "uint8", (64, 3)), 1 / 128, 128),
        h._replace(role="variable"),
        Tensor(helpers.codes(rng, "uint8", (16, 7)), 0.004, 100),
        Tensor(rng.integers(-9999, 9999, 16, np.int32), 0.004 / 128),
        c._replace(role="variable"),
    ]
    return check(tmp_path, "LSTM", inputs, [h, c, h, result("int16", 2**-12)], fields, count=2)


@pytest.mark.thorough
@pytest.mark.optimized
@pytest.mark.parametrize("time_major", [False, None])
@few
@given(data=st.data())
def test_int8_lstm(time_major, tmp_path, data):
    check_int8(tmp_path, time_major, *data.draw(helpers.int8_lstms()))


@pytest.mark.thorough
@pytest.mark.optimized
def test_a_cell_scale_that_litert_has_no_tanh_for(tmp_path):
    x = normal(0, 2, 5, 3).clip(-1, 1)
    changes = {"cell_scale": 2**-16, "gate_scale": (1.0,) * 4, "hidden_scale": 0.007}
    p = dataclasses.replace(calibration.to_int8(layer("lstm"), x), hidden_zero_point=0, **changes)
    p = dataclasses.replace(p, peephole_weights_scale=(1.0,) * 3, projection_weights_scale=1.0)
    p = dataclasses.replace(p, layer_norm_weights_scale=(1.0,) * 4)
    start = np.zeros((2, 4), np.int8), np.zeros((2, 4), np.int16)
    with pytest.warns(UserWarning, match="cell scale below"):
        check_int8(tmp_path, False, p, (120 * x).astype(np.int8), start)


def check_int8(tmp_path, time_major, p, x, start):
    if p.projection_weights is not None:  # LiteRT reads a peephole as if it were O long
        p = type(p)(**vars(p) | {"peephole_weights": None})
    operands, _ = nnapi_models.quantized_lstm(p, x[:, 0] if time_major is None else x, start)
    inputs = [
        None if t.value is None else Tensor(t.value, t.scale or 1, t.zero_point)
        for t in operands[:24]
    ]
    inputs[0] = inputs[0]._replace(role="input")
    inputs[18:20] = [t._replace(role="variable") for t in inputs[18:20]]
    sums = [result("int16", scale) for scale in (1.0, *p.gate_scale)[-4:]]
    fields = {"fusedActivationFunction": 4, "cellClip": p.cell_clip, "projClip": p.proj_clip}
    check(
        tmp_path,
        "LSTM" if time_major is None else "UNIDIRECTIONAL_SEQUENCE_LSTM",
        inputs,
        [result("int8", p.output_scale, p.output_zero_point)],
        options("LSTM" if time_major is None else "UnidirectionalSequenceLSTM", **fields),
        [*sums, result("int8", p.hidden_scale, p.hidden_zero_point)],
    )
