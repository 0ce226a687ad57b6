from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import assert_close, layer, normal, sweep

import nnjax

torch = pytest.importorskip("torch", reason="needs the frameworks extra")

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

X = normal(0, 2, 6, 3)


def projected(inputs, seed):
    return replace(layer("lstm", inputs, seed=seed, projection=2), projection_bias=None)


STACKS = {
    "rnn_relu": lambda: [layer("rnn", activation="relu")],
    "rnn_no_bias": lambda: [replace(layer("rnn"), bias=None)],
    "gru_tuple": lambda: (layer("gru"), layer("gru", 4, seed=1)),
    "gru_some_biases": lambda: [
        replace(layer("gru"), bias=None),
        replace(layer("gru", 4), recurrent_bias=None),
    ],
    "lstm": lambda: [layer("lstm")],
    "lstm_projected_both_ways": lambda: [
        (projected(3, 0), projected(3, 1)),
        [projected(4, 2), projected(4, 3)],
    ],
}


@pytest.mark.parametrize("name", sweep(STACKS, "rnn_relu", "gru_tuple", "lstm_projected_both_ways"))
def test_pytorch_computes_the_same(name):
    layers = STACKS[name]()
    y, _ = nnjax.to_torch(layers)(torch.tensor(X))
    assert_close(y.detach().numpy(), nnjax.stack(layers, X)[0], rtol=0)


@pytest.mark.parametrize("name", [name for name in STACKS if name != "gru_some_biases"])
def test_a_round_trip_is_exact(name):
    layers = STACKS[name]()
    assert_close(nnjax.from_torch(nnjax.to_torch(layers)), layers, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_one_cell_becomes_a_trainable_module_of_its_dtype(dtype):
    params = jax.tree.map(lambda a: a.astype(dtype), layer("gru"))
    before = torch.get_rng_state()
    module = nnjax.to_torch(params)
    assert torch.equal(torch.get_rng_state(), before)
    assert (type(module), module.num_layers, module.batch_first) == (torch.nn.GRU, 1, True)
    assert all(p.requires_grad and p.dtype == getattr(torch, dtype) for p in module.parameters())
    assert_close(module.weight_hh_l0.double().detach().numpy(), params.recurrent_weights, 0, 0)


def test_a_projection_bias_of_zeros_is_dropped():
    params = replace(projected(3, 0), projection_bias=np.zeros(2, np.float32))
    assert nnjax.to_torch(params).proj_size == 2


def hybrid():
    weights = nnjax.QuantizedWeights(np.ones((4, 3), np.int8), np.float32(1))
    return replace(layer("rnn"), input_weights=weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer("lstm", cifg=True), r"layers has .*\(cifg\), which PyTorch's nn.LSTM lacks"),
        (lambda: [layer("lstm"), layer("lstm", 4, peephole=True)], r"layers\[1\] has peephole_w"),
        (lambda: [(layer("lstm"), layer("lstm", layer_norm=True))], r"\[0\]\[1\] has layer_norm"),
        (lambda: layer("lstm", cell_clip=2.0), "cell_clip=2.0"),
        (lambda: replace(projected(3, 0), proj_clip=1.0), "proj_clip=1.0"),
        (lambda: layer("lstm", projection=2), "projection_bias other than zeros"),
        (lambda: layer("lstm", projection=4), "a projection to 4 outputs"),
        (lambda: layer("lstm", activation="relu"), "activation='relu'"),
        (lambda: layer("rnn", activation="sigmoid"), "activation='sigmoid'"),
        (lambda: layer("rnn", aux_size=2), "aux_weights"),
        (lambda: layer("gru_reset_before"), "reset_after=False"),
        (hybrid, "layers.input_weights is quantized"),
        (lambda: [layer("gru"), layer("lstm", 4)], r"layers\[1\] has kind='LSTM' .* kind='GRU'"),
        (lambda: [layer("gru"), layer("gru", 4, 5)], "units=5 .* units=4"),
        (lambda: [layer("rnn"), layer("rnn", 4, activation="relu")], "='relu' .*='tanh'"),
        (lambda: [layer("gru"), (layer("gru", 4),) * 2], r"layers\[1\] is bidirectional"),
        (lambda: (layer("gru"), layer("gru")), r"layers\[1\].input_weights has shape \(12, 3\)"),
        (lambda: jax.tree.map(lambda a: a[None], layer("gru")), r"must be \[out, in\]"),
        (lambda: [(layer("gru"),) * 3], "a pair"),
        (list, "layers is empty"),
    ],
)
def test_refusals(make, message):
    layers = make()
    with pytest.raises(ValueError, match=message):
        nnjax.to_torch(layers)


def test_other_cells_are_refused():
    with pytest.raises(TypeError, match=r"layers\[0\] must be RNNParams, .*SVDFParams"):
        nnjax.to_torch([layer("svdf")])
