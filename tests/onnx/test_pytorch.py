"""Whole models from both of PyTorch's exporters, against ONNX Runtime and PyTorch's gradients."""

import warnings

import jax
import numpy as np
import pytest
from helpers import exhaustive, normal
from onnx_models import assert_on_kernel, assert_same, in_runtime, loss_of

import nnjax

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("in_a_folder")]


@pytest.fixture(scope="module")
def models():
    pytest.importorskip("torch", reason="needs the frameworks extra")
    pytest.importorskip("onnxscript", reason="needs the frameworks extra")
    import torch_models

    return torch_models


def exported(module, inputs, way):
    """With an open batch and time axis, except by the newer exporter, which fixes an RNN's."""
    import torch

    arguments = tuple(map(torch.from_numpy, inputs))
    names = [f"x{i}" for i in range(len(inputs))]
    axes = {
        name: dict(enumerate(["batch", "time"][: x.ndim]))
        for name, x in zip(names, inputs, strict=True)
    }
    options = {"dynamo": True} if way == "dynamo" else {"dynamo": False, "dynamic_axes": axes}
    if isinstance(way, int):
        options["opset_version"] = way
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = torch.jit.script(module) if way == "script" else module
        torch.onnx.export(
            source, arguments, "model.onnx", input_names=names, verbose=False, **options
        )
    return nnjax.onnx.load("model.onnx")


def inputs_for(name, batch, time):
    if name == "Tagger":
        tokens = np.random.default_rng(0).integers(0, 11, (batch, time))
        return [tokens, np.arange(time, time - batch, -1)]
    if name == "Denoiser":
        return [normal(0, batch, 8 * time)]
    return [normal(0, batch, time, 5)]


CASES = [
    ("Spotter", 17),
    ("Spotter", "dynamo"),
    ("Tagger", 11),
    ("Denoiser", 17),
    ("Attender", "dynamo"),
    ("Appending", "script"),
    ("Writing", "script"),
]
MORE = [
    ("Spotter", 9),
    ("Spotter", 20),
    ("Denoiser", "dynamo"),
    ("Attender", 14),
    ("Appending", 13),
    ("Appending", "dynamo"),
    ("Unbinding", "script"),
    ("Skipping", "script"),
]


@pytest.mark.parametrize(
    "case", [*CASES, *exhaustive(*MORE)], ids=lambda case: f"{case[0]}-{case[1]}"
)
def test_a_model_equals_the_runtime_and_has_pytorchs_gradient(case, models):
    name, way = case
    module, inputs = models.made(name), inputs_for(name, 2, 8)
    model = exported(module, inputs, way)
    is_unrolled = name == "Appending" and way != "script"
    if way != "dynamo" and not is_unrolled and name != "Attender":
        inputs = inputs_for(name, 3, 11)
    assert_same(model(model.params, *inputs)[0], in_runtime("model.onnx", *inputs))

    # The exporters rearrange the weights, so the gradients are compared where they keep a name.
    found = jax.jit(jax.grad(loss_of(model)))(model.params, *inputs)
    expected = {n: g for n, g in models.gradients(module, inputs).items() if n in found}
    assert expected
    for key, gradient in expected.items():
        np.testing.assert_allclose(found[key], gradient, 1e-3, 1e-4, err_msg=key)
    if not is_unrolled:
        assert_on_kernel(model, *inputs)
