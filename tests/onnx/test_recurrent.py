"""LSTM, GRU and RNN nodes against ONNX Runtime."""

import jax
import numpy as np
import pytest
from helpers import assert_close, normal, sweep
from onnx_models import (
    assert_on_kernel,
    assert_same,
    check,
    check_gradient,
    in_runtime,
    loaded,
    one_node,
)

import nnjax

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
T, BATCH, INPUTS, UNITS = 5, 3, 2, 4
LENGTHS = np.array([5, 2, 0], np.int32)


def layer(kind, *, lengths=None, state=False, peepholes=False, bias=True, steps=T, **attributes):
    count, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[kind] * UNITS
    inputs = [
        normal(0, steps, BATCH, INPUTS),
        normal(1, count, rows, INPUTS) / 2,
        normal(2, count, rows, UNITS) / 2,
        normal(3, count, 2 * rows) / 2 if bias else None,
        lengths,
        normal(4, count, BATCH, UNITS) if state else None,
    ]
    if kind == "LSTM":
        inputs.append(normal(5, count, BATCH, UNITS) if state else None)
        inputs.append(normal(6, count, 3 * UNITS) if peepholes else None)
    outputs = 3 if kind == "LSTM" else 2
    return one_node(
        kind, inputs, given=(0, 4, 5, 6), outputs=outputs, hidden_size=UNITS, **attributes
    )


BOTH = {"direction": "bidirectional", "lengths": LENGTHS, "state": True}
IN_CLASSES = {
    "lstm": ("LSTM", {}),
    "lstm_everything": ("LSTM", BOTH | {"peepholes": True}),
    "lstm_coupled": ("LSTM", {"input_forget": 1, "peepholes": True, "state": True}),
    "lstm_reverse": ("LSTM", {"direction": "reverse", "lengths": LENGTHS, "bias": False}),
    "lstm_relu": ("LSTM", {"activations": ["Sigmoid", "Relu", "Relu"]}),
    "gru": ("GRU", {}),
    "gru_linear_before_reset": ("GRU", BOTH | {"linear_before_reset": 1}),
    "gru_reverse": ("GRU", {"direction": "reverse", "state": True, "bias": False}),
    "rnn": ("RNN", {"state": True}),
    "rnn_two_activations": ("RNN", BOTH | {"activations": ["Relu", "Tanh"]}),
}
AS_CELLS = {
    "lstm_clip": ("LSTM", BOTH | {"clip": 0.4, "peepholes": True}),
    "lstm_coupled_clip": ("LSTM", {"clip": 0.4, "input_forget": 1, "state": True}),
    "lstm_hard_sigmoid": ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Softsign"]}),
    "lstm_alphas": (
        "LSTM",
        {
            "direction": "bidirectional",
            "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Affine"],
            "activation_alpha": [0.3, 0.1, 0.7, 0.9],
            "activation_beta": [0.4, 1.3, 0.2],
        },
    ),
    "gru_clip": ("GRU", BOTH | {"clip": 0.4}),
    "gru_elu": (
        "GRU",
        {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.5], "linear_before_reset": 1},
    ),
    "rnn_clip": ("RNN", {"clip": 0.4, "activations": ["Softplus"], "direction": "reverse"}),
}
CASES = IN_CLASSES | AS_CELLS


@pytest.mark.parametrize("name", sweep(CASES, "lstm_everything", "gru_clip"))
def test_a_layer_equals_the_runtime_on_the_kernel(name):
    message, inputs = layer(CASES[name][0], **CASES[name][1])
    model = loaded(message)
    with nnjax.implementation("kernel"):
        assert_same(model(model.params, *inputs)[0], in_runtime(message, *inputs))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lstm_coupled", "gru_linear_before_reset", "lstm_hard_sigmoid"])
def test_gradients(name):
    message, inputs = layer(CASES[name][0], **CASES[name][1])
    model = check(message, *inputs)
    check_gradient(model, *inputs)
    assert_on_kernel(model, *inputs)


@pytest.mark.parametrize(
    "name", sweep(["lstm_coupled", "gru_reverse", "lstm_coupled_clip"], "gru_reverse")
)
def test_one_frame(name):
    message, inputs = layer(CASES[name][0], **CASES[name][1], steps=1)
    check(message, *inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lstm_everything", "gru_clip", "rnn"])
def test_the_batch_first_layout(name):
    """ONNX Runtime lacks it, so it gets the same arrays with their axes moved."""
    message, inputs = layer(CASES[name][0], **CASES[name][1])
    y, *finals = in_runtime(message, *inputs)
    message, _ = layer(CASES[name][0], **CASES[name][1], layout=1)
    for info in message.graph.input:
        for size in info.type.tensor_type.shape.dim:
            size.Clear()
    model = loaded(message)
    outputs, _ = model(model.params, *(a.swapaxes(0, 1) if a.ndim > 1 else a for a in inputs))
    assert_same(outputs, [y.transpose(2, 0, 1, 3), *(a.swapaxes(0, 1) for a in finals)])


@pytest.mark.parametrize("name", sweep(["lstm", "lstm_relu", "gru"], "lstm"))
def test_cells_are_parameter_classes_with_the_given_weights(name):
    message, (x,) = layer(CASES[name][0], **CASES[name][1])
    model = loaded(message)
    halved = {name: w / 2 for name, w in jax.device_get(model.params).items()}
    (cell,) = model.cells(halved)
    assert isinstance(cell, nnjax.GRUParams if name == "gru" else nnjax.LSTMParams)
    assert_close(nnjax.scan(cell, x, time_major=True)[0], model(halved, x)[0][0][:, 0])


def test_cells_are_pairs_for_two_directions_and_name_what_no_class_has():
    ((forward, backward),) = loaded(layer("RNN", **CASES["rnn_two_activations"][1])[0]).cells()
    assert (forward.activation, backward.activation) == ("relu", "tanh")
    with pytest.raises(ValueError, match="No parameter class has the clip"):
        loaded(layer("GRU", clip=1.0)[0]).cells()


@pytest.mark.parametrize(
    ("attributes", "error"),
    [
        ({"activations": ["Swish"]}, "no activation 'swish'"),
        ({"direction": "sideways"}, "RNN with direction='sideways'"),
    ],
)
def test_bad_attributes(attributes, error):
    with pytest.raises(ValueError, match=error):
        loaded(layer("RNN", **attributes)[0])
