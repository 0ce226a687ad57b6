"""PyTorch's state dicts as NumPy arrays, which need no PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, normal

import nnjax


def lstm(prefix="", without=(), **shapes):
    """Two layers with 3 inputs and 2 units."""
    usual = {"weight_ih": (8, 2), "weight_hh": (8, 2), "bias_ih": (8,), "bias_hh": (8,)}
    keys = {f"{name}_l{i}": shape for i in (0, 1) for name, shape in usual.items()}
    shapes = keys | {"weight_ih_l0": (8, 3)} | shapes
    return {
        prefix + key: normal(seed, *shape)
        for seed, (key, shape) in enumerate(shapes.items())
        if key not in without
    }


def test_an_npz_file(tmp_path):
    weights = lstm("model.rnn.")
    np.savez(tmp_path / "weights.npz", **weights)
    with np.load(tmp_path / "weights.npz") as file:
        _, second = nnjax.from_torch(file, prefix="model.rnn.")
    assert (type(second), second.activation) == (nnjax.LSTMParams, "tanh")
    assert_close(second.recurrent_weights, weights["model.rnn.weight_hh_l1"])
    assert_close(second.bias, weights["model.rnn.bias_ih_l1"] + weights["model.rnn.bias_hh_l1"])


@pytest.mark.thorough
def test_torch_is_not_imported():
    script = """
import sys, numpy as np, nnjax
nnjax.from_torch({"weight_ih_l0": np.ones((6, 3)), "weight_hh_l0": np.ones((6, 2))})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("state_dict", "options", "message"),
    [
        (lstm("a.") | lstm("b.0."), {}, r"prefix is '', .* only under 'a\.', 'b\.0\.'"),
        (lstm(), {"prefix": "a"}, r"prefix is 'a\.', .* only under ''"),
        ({"model": lstm(), "epoch": 3}, {}, r"no recurrent weights.*\['model', 'epoch'\]"),
        (lstm("a.", ["weight_hh_l1"]), {"prefix": "a."}, r"lacks the keys \['a.weight_hh_l1'\]"),
        (lstm(without=["bias_hh_l0", "bias_hh_l1"]), {}, r"lacks .*'bias_hh_l0', 'bias_hh_l1'"),
        (lstm(weight_ih_l0_reverse=(8, 3)), {}, "lacks .*weight_hh_l1_reverse"),
        (lstm(weight_ih_l7=(8, 2)), {}, "lacks .*weight_ih_l2"),
        (lstm(weight_ih=(8, 3)), {}, "ambiguous"),
        (lstm(peepholes=(6,)), {}, r"has the keys \['peepholes'\]"),
        (lstm(weight_hh_l0=(8, 1)), {}, r"weight_hh_l0'\] has shape \(8, 1\).* weight_hr_l0"),
        (lstm(weight_hh_l0=(8,)), {}, "must be a matrix"),
        (lstm(weight_ih_l1=(8, 3)), {}, r"weight_ih_l1'\] has shape \(8, 3\), but must be \(8, 2"),
        (lstm(bias_hh_l1=(1,)), {}, r"bias_hh_l1'\] has shape \(1,\)"),
        (lstm(), {"activation": "relu"}, "nn.LSTM, which always uses tanh"),
        (lstm(), {"activation": "gelu"}, "activation must be one of 'tanh', 'relu'"),
    ],
)
def test_refusals(state_dict, options, message):
    with pytest.raises(ValueError, match=message):
        nnjax.from_torch(state_dict, **options)


@pytest.mark.parametrize("suffix", ["_l0", ""])
def test_an_rnn_requires_its_activation(suffix):
    weights = {f"weight_ih{suffix}": normal(0, 2, 3), f"weight_hh{suffix}": normal(1, 2, 2)}
    with pytest.raises(ValueError, match=r"not record .* activation='tanh'.* activation='relu'"):
        nnjax.from_torch(weights)
    for activation in "tanh", "relu":
        assert nnjax.from_torch(weights, activation=activation)[0].activation == activation


def test_wrong_types():
    with pytest.raises(TypeError, match=r"state_dict\['bias_ih_l0'\] must be an array"):
        nnjax.from_torch(lstm() | {"bias_ih_l0": None})
    with pytest.raises(TypeError, match="prefix must be a string"):
        nnjax.from_torch(lstm(), prefix=None)
