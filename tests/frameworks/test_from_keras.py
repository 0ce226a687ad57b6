import jax
import numpy as np
import pytest
from helpers import assert_close, normal, random_state, randomized

import nnjax

keras = pytest.importorskip("keras", reason="needs the frameworks extra")
kl = keras.layers

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = normal(0, 4, 6, 3)
MASK = (
    np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 0]]) > 0
)
# The weights are replaced, and the usual initializers are slow to compile.
ZEROS = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
OUTPUTS = {"return_sequences": True, "return_state": True}
ALL = ZEROS | OUTPUTS
LAYERS = {
    "rnn": lambda: kl.SimpleRNN(5, **ALL),
    "rnn_no_bias": lambda: kl.SimpleRNN(5, use_bias=False, unroll=True, **ALL),
    "gru": lambda: kl.GRU(5, **ALL),
    "gru_no_bias": lambda: kl.GRU(5, use_bias=False, **ALL),
    "gru_reset_before": lambda: kl.GRU(5, reset_after=False, activation="relu", **ALL),
    "lstm": lambda: kl.LSTM(5, **ALL),
    "lstm_dropout": lambda: kl.LSTM(5, "sigmoid", dropout=0.5, recurrent_dropout=0.5, **ALL),
    "wrapped_cell": lambda: kl.RNN(kl.LSTMCell(5, use_bias=False, **ZEROS), **OUTPUTS),
    "bidirectional": lambda: kl.Bidirectional(kl.LSTM(5, **ALL)),
    "own_backward_layer": lambda: kl.Bidirectional(
        kl.SimpleRNN(5, **ALL),
        backward_layer=kl.GRU(5, reset_after=False, go_backwards=True, **ALL),
    ),
}


def arrays(tree):
    """Converts tensors to NumPy, whichever backend `KERAS_BACKEND` selects."""
    return jax.tree.map(keras.ops.convert_to_numpy, tree)


def built(layer, shape=X.shape):
    """Builds a layer with random biases, since zeros could hide a fault."""
    layer.build(shape)
    layer.set_weights(randomized(layer.get_weights()))
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_states_match(name):
    layer = built(LAYERS[name]())
    layers = nnjax.from_keras(layer)
    start = random_state(layers, len(X))
    expected = arrays(layer(X, initial_state=jax.tree.leaves(start)))
    assert_close(nnjax.stack(layers, X, start), expected, rtol=0)


@pytest.mark.parametrize("activation", ["relu6", "hard_tanh", None])
def test_activations_match(activation):
    layer, x = built(kl.SimpleRNN(5, activation, **ALL)), 4 * X
    assert_close(nnjax.stack(nnjax.from_keras(layer), x), arrays(layer(x)), rtol=0)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("name", ["gru", "bidirectional"])
def test_masks_match_at_the_included_steps(name):
    layer = built(LAYERS[name]())
    y, *state = arrays(layer(X, mask=MASK))
    ours = nnjax.stack(nnjax.from_keras(layer), X, mask=MASK)
    assert_close(ours, (np.where(MASK[..., None], y, 0), state), rtol=0)


def test_a_sequential_and_its_list_of_layers_match():
    both = kl.Bidirectional(kl.SimpleRNN(5, return_sequences=True, **ZEROS))
    model = built(keras.Sequential([both, kl.SimpleRNN(5, **ZEROS)]))
    expected = arrays(model(X))
    for module in model, model.layers:
        assert_close(nnjax.stack(nnjax.from_keras(module), X)[0][:, -1], expected, rtol=0)


def test_dropout_layers_are_skipped():
    first, last = kl.SimpleRNN(5, return_sequences=True, **ZEROS), kl.SimpleRNN(5, **ZEROS)
    model = built(
        keras.Sequential([kl.SpatialDropout1D(0.5), first, kl.Dropout(0.5), last, kl.Dropout(0.5)])
    )
    assert_close(nnjax.stack(nnjax.from_keras(model), X)[0][:, -1], arrays(model(X)), rtol=0)


def test_stacked_cells_match():
    layer = built(kl.RNN([kl.LSTMCell(5, **ZEROS), kl.SimpleRNNCell(5, **ZEROS)], **OUTPUTS))
    expected = arrays(layer(X))
    for module in layer, layer.cell, layer.cell.cells:
        assert_close(nnjax.stack(nnjax.from_keras(module), X), expected, rtol=0)


def test_a_stateful_layer_is_a_state_passed_back():
    layer = built(kl.LSTM(5, stateful=True, **ALL))
    layer(X)
    start = [nnjax.LSTMState(*(state.numpy().copy() for state in layer.states))]
    assert_close(nnjax.stack(nnjax.from_keras(layer), X, start), arrays(layer(X)), rtol=0)


def test_the_cell_of_a_backward_layer_runs_in_reverse():
    layer = built(kl.GRU(5, go_backwards=True, **ALL))
    y, h = nnjax.gru(*nnjax.from_keras(layer.cell), X, reverse=True)
    assert_close((y[:, ::-1], h), arrays(layer(X)), rtol=0)


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("mixed_bfloat16", "float32")],
)
def test_arrays_are_copies_in_the_variables_dtype(policy, dtype):
    layer = built(kl.LSTM(5, dtype=policy, **ZEROS))
    before = [weight.copy() for weight in layer.get_weights()]
    [params] = nnjax.from_keras(layer)
    for weight in layer.weights:
        old = weight.value
        weight.assign(keras.ops.zeros_like(old))
        if isinstance(old, jax.Array):
            old.delete()  # as fit does, by donating it
    assert all(isinstance(a, jax.Array) and a.dtype == dtype for a in jax.tree.leaves(params))
    assert_close(params, [weight.T for weight in before], atol=0, rtol=0)


class Doubled(kl.GRU):
    def call(self, sequences):
        return super().call(2 * sequences)


class DoubledCell(kl.GRUCell):
    def call(self, inputs, states):
        return super().call(2 * inputs, states)


def tanh(x):
    return 2 * keras.ops.tanh(x)


def swapped():
    return kl.Bidirectional(kl.GRU(5, go_backwards=True), backward_layer=kl.GRU(5))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: kl.GRU(5), ValueError, "module.cell is not built"),
        (
            lambda: built(kl.GRU(5, activation="gelu", **ZEROS)),
            ValueError,
            "cell.activation is gelu",
        ),
        (lambda: built(kl.GRU(5, activation=tanh, **ZEROS)), ValueError, "cell.activation is tanh"),
        (
            lambda: built(kl.LSTM(5, recurrent_activation="hard_sigmoid", **ZEROS)),
            ValueError,
            "recurrent_activation is hard_sigmoid",
        ),
        (
            lambda: built(kl.GRU(5, recurrent_activation="tanh", **ZEROS)),
            ValueError,
            "recurrent_activation is tanh",
        ),
        (
            lambda: built(kl.GRU(5, dtype="int8_from_float32", **ZEROS)),
            ValueError,
            "dtype_policy is 'int8",
        ),
        (lambda: kl.GRU(5, go_backwards=True), ValueError, "module.go_backwards is True"),
        (swapped, ValueError, "module.forward_layer.go_backwards is True"),
        (lambda: kl.Bidirectional(kl.GRU(5), "sum"), ValueError, "merge_mode is 'sum'"),
        (lambda: kl.Bidirectional(kl.GRU(5), None), ValueError, "merge_mode is None"),
        (
            lambda: kl.Bidirectional(kl.RNN([kl.GRUCell(5), kl.GRUCell(5)])),
            TypeError,
            "forward_layer.cell must be .*StackedRNNCells",
        ),
        (
            lambda: [built(kl.GRU(5, **ZEROS)), built(kl.GRU(5, **ZEROS))],
            ValueError,
            r"module\[0\].return_sequences is False",
        ),
        (
            lambda: [built(keras.Sequential([kl.GRU(5, **ZEROS)])), built(kl.GRU(5, **ZEROS))],
            ValueError,
            r"module\[0\].return_sequences is False",
        ),
        (lambda: keras.Sequential([kl.Dense(3)]), TypeError, r"layers\[0\] must be .*Dense"),
        (lambda: keras.Sequential([kl.Dropout(0.5)]), ValueError, "empty of recurrent layers"),
        (
            lambda: [built(kl.GRU(5, **ZEROS)), kl.Dropout(0.5), built(kl.GRU(5, **ZEROS))],
            ValueError,
            r"module\[0\].return_sequences is False",
        ),
        (lambda: [kl.Dropout(0.5), kl.Dense(3)], TypeError, r"module\[1\] must be .*Dense"),
        (lambda: kl.ConvLSTM1D(5, 2), TypeError, "ConvLSTM1D"),
        (lambda: Doubled(5), TypeError, "Doubled that overrides call"),
        (lambda: kl.RNN(DoubledCell(5)), TypeError, "module.cell is .* that overrides call"),
    ],
)
def test_refusals(make, error, message):
    module = make()
    with pytest.raises(error, match=message):
        nnjax.from_keras(module)


@pytest.mark.parametrize("importer", [nnjax.from_torch, nnjax.from_flax])
def test_the_other_importers_point_here(importer):
    with pytest.raises(TypeError, match=r"Use nnjax\.from_keras"):
        importer(kl.LSTM(5))
