"""A loaded model's face: its ports, weights and state, under JAX's transformations, and saved."""

import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
from helpers import assert_close, normal
from onnx_models import assert_same, in_runtime, loaded, one_node, parsed

import nnjax

pytestmark = pytest.mark.usefixtures("in_a_folder")

W, X = normal(1, 3, 4), normal(0, 2, 3)
STEP = """g (float[{}, 3] x, float[1, {}, 4] h, float gain)
    => (float[?, 4] y, float[1, ?, 4] next) {{
    a = MatMul(x, w)  b = Mul(a, gain)  next = Add(b, h)  axis = Constant<value_ints = [0]>()
    y = Squeeze(next, axis)
}}"""


def step(batch="B"):
    return parsed(STEP.format(batch, batch), w=W)


def test_ports():
    model = loaded(step())
    assert [(name, info.shape, info.dtype) for name, info in model.inputs.items()] == [
        ("x", (None, 3), np.float32),
        ("h", (1, None, 4), np.float32),
        ("gain", (), np.float32),
    ]
    assert [info.shape for info in model.outputs.values()] == [(None, 4), (1, None, 4)]
    assert [info.shape for info in loaded(step(5)).outputs.values()] == [(5, 4), (1, 5, 4)]
    h = normal(2, 1, 2, 4)
    outputs, state = model(model.params, X, gain=2.0, h=h)
    assert_same(outputs, in_runtime(step(), X, h, np.float32(2)))
    assert state == {}


@pytest.mark.parametrize("batch", ["B", "?", 2])
def test_a_state_starts_at_zero_with_the_inputs_batch(batch):
    model = loaded(step(batch), state={"h": "next"}, constants={"gain": 2})
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    _, state = model(model.params, X)
    (y,), state = model(model.params, X, state=state)
    assert_close((y, state["h"]), (4 * X @ W, 4 * X[None] @ W))


def test_the_batch_of_a_state_is_found_behind_an_open_time_axis():
    x, h = normal(0, 5, 3, 2), np.zeros((1, 3, 4), np.float32)
    inputs = [x, normal(1, 1, 4, 2), normal(2, 1, 4, 4), None, None, h]
    message, _ = one_node("RNN", inputs, given=(0, 5), outputs=2, hidden_size=4)
    for i, axis in (0, 0), (0, 1), (1, 1):
        message.graph.input[i].type.tensor_type.shape.dim[axis].Clear()
    model = loaded(message, state={"in5": "out1"})
    (y,), state = model(model.params, x)
    assert_same([y, state["in5"]], in_runtime(message, x, h))


def test_a_first_state_follows_x64_mode():
    text = "g (float x, int64 n) => (float y, int64 next) { y = Neg(x)  next = Add(n, one) }"
    model = loaded(parsed(text, one=1), state={"n": "next"})
    assert model({}, np.float32(1))[1]["n"].dtype == np.int32
    with jax.enable_x64():
        assert model({}, np.float32(1))[1]["n"].dtype == np.int64


def test_jit_vmap_grad_and_scan():
    model = loaded(step(), state={"h": "next"}, constants={"gain": 1})
    frames = normal(3, 5, 6, 2, 3)

    def total(params, frames):
        _, state = model(params, frames[0])
        return jax.lax.scan(lambda s, x: model(params, x, state=s)[::-1], state, frames[1:])[0][
            "h"
        ].sum()

    gradient = jax.jit(jax.vmap(jax.grad(total), (None, 0)))(model.params, frames)
    assert_close(gradient["w"], np.repeat(frames.sum((1, 2))[..., None], 4, -1))


def test_weights_that_are_replaced_in_the_models_own_dict_are_used():
    model = loaded(step(), state={"h": "next"}, constants={"gain": 1})
    model(model.params, X)
    model.params["w"] = 2 * W
    assert_close(model(model.params, X)[0], 2 * X @ W)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state": {"c": "next"}}, ValueError, "an input in state must be one of 'x', 'h', 'gain'"),
        ({"state": {"h": "hn"}}, ValueError, "an output in state must be one of 'y', 'next'"),
        ({"state": {"x": "y"}}, ValueError, r"'y', float32\[2, 4\], cannot feed the input 'x'"),
        ({"state": ["h"]}, TypeError, "state must be a dict"),
        ({"constants": {"rate": 1}}, ValueError, "a name in constants must be one of"),
        ({"constants": {"gain": [1, 2]}}, ValueError, r"has shape \(2,\), but must be \(\)"),
        ({"constants": {"gain": "loud"}}, TypeError, "must hold numbers"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        loaded(step(2), **options)


def test_bad_calls():
    model, h = loaded(step()), normal(2, 1, 2, 4)
    with pytest.raises(TypeError, match=r"takes the inputs \['x', 'h', 'gain'\], got 1"):
        model(model.params, X)
    with pytest.raises(ValueError, match=r"input 'x' has shape \(3, 2\), but must be \(None, 3\)"):
        model(model.params, X.T, h, 1.0)
    with pytest.raises(ValueError, match=r"params lacks \['w'\]"):
        model({}, X, h, 1.0)
    with pytest.raises(
        ValueError, match=r"Add node 'next' cannot take float32\[3, 4\], float32\[1, 2"
    ):
        model(model.params, normal(0, 3, 3), h, 1.0)
    with pytest.raises(ValueError, match=r"'in1' is int64, which cannot hold 1\.5"):
        loaded(one_node("Gather", [X, 0], given=(0, 1))[0], constants={"in1": 1.5})


ROLES = """g (float[1, 2, 3] x) => (float[1, 2, 6] y) {
    from_a_node = Constant<value = float[3] {1, 2, 3}>()
    kept = Mul(x, zero_state)  chosen = Mul(kept, choice)  masked = Add(chosen, finite_mask)
    a = Mul(masked, from_a_node)  b = Add(a, epsilon)  c = Add(b, mask)  d = Div(c, ones)
    e = MatMul(d, column)  f = Add(e, one_bias)  g = Pow(f, exponents)
    padded = Concat<axis = 2>(g, zeros)  y = Resize(padded, "", scales)
}"""


def test_params_are_the_weights_and_no_other_constant():
    stored = {
        "epsilon": [1e-5],
        "mask": [0, 0, -np.inf],
        "finite_mask": [0, -1e4, 0],
        "choice": np.eye(2, 3),
        "zero_state": np.zeros((1, 3)),
        "ones": [1, 1, 1],
        "column": normal(0, 3, 1),
        "one_bias": [0],
        "exponents": [1, 2],
        "zeros": np.zeros((1, 2, 1)),
        "scales": [1, 1, 2],
    }
    model = loaded(parsed(ROLES, **{name: np.float32(a) for name, a in stored.items()}))
    assert sorted(model.params) == ["column", "from_a_node", "one_bias", "ones"]


def test_a_new_bias_that_a_loop_hands_on_is_a_weight_and_its_zero_state_is_not():
    text = """g (float[3] x) => (float[3] y) {
        y, last = Loop(count, "", zeros, bias) <body = b (int64 i, bool c, float[3] h, float[3] b)
            => (bool d, float[3] next, float[3] same) {
            d = Identity(c)  a = Mul(h, x)  next = Add(a, b)  same = Identity(b)
        }>
    }"""
    zeros = np.zeros(3, np.float32)
    assert list(loaded(parsed(text, count=2, zeros=zeros, bias=zeros)).params) == ["bias"]


BRANCHES = """g (float[2] x, bool which) => (float[2] y) {
    y = If(which) <
        then_branch = t () => (float[2] a) { w = Constant<value = float[2] {1, 2}>()
            a = Mul(x, w) },
        else_branch = e () => (float[2] b) { w = Constant<value = float[2] {3, 4}>()
            b = Mul(x, w) }>
}"""


def test_save_reaches_weights_of_one_name_in_two_branches_and_keeps_the_rest():
    message = parsed(BRANCHES)
    onnx.helper.set_model_props(message, {"trained on": "nothing"})
    model, x = loaded(message, constants={"which": True}), np.float32([1, 1])
    model.save("same.onnx", model.params)
    assert onnx.load("same.onnx") == message
    model.save("tuned.onnx", {"w": np.float32([5, 6]), "w#2": np.float32([7, 8])})
    assert [in_runtime("tuned.onnx", x, which)[0].tolist() for which in (True, False)] == [
        [5, 6],
        [7, 8],
    ]
    assert onnx.load("tuned.onnx").metadata_props == message.metadata_props
    model.save("same.onnx", model.params)
    assert onnx.load("same.onnx") == message


def test_float16_weights_are_tuned_in_float32_and_saved_as_they_were():
    x = np.float16(X)
    model = loaded(one_node("MatMul", [x, np.float16(W)])[0])
    assert model.params["in1"].dtype == np.float32
    model.save("tuned.onnx", tuned := {"in1": W / 3})
    assert_same(model(tuned, X)[0], in_runtime("tuned.onnx", x), 2e-3)
    with pytest.raises(ValueError, match="NaN, or a value beyond ±65504"):
        model.save("tuned.onnx", {"in1": W * 1e6})
    np.testing.assert_array_equal(nnjax.onnx.load("tuned.onnx").params["in1"], np.float16(W / 3))


@pytest.mark.thorough
def test_the_onnx_package_is_only_needed_to_load():
    code = "import sys; sys.modules['onnx'] = None; import nnjax; nnjax.onnx.load('model.onnx')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.endswith("needs the onnx package: pip install 'nnjax[onnx]'\n")
