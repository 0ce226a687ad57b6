"""What NNAPI models compute."""

import dataclasses
import gc

import helpers
import integer_reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_close, golden, layer, normal, random_state
from hypothesis import given
from hypothesis import strategies as st
from nnapi_models import (
    Typed,
    compiled,
    compute,
    execution_of,
    lstm_block,
    lstm_four,
    one_operation,
    quantized_lstm,
    rnn_block,
)

import nnjax
from nnjax import nnapi
from nnjax._conform import json_cases, judge
from nnjax.nnapi import OperandCode as Type

AOSP = {"atol": 1e-5, "rtol": 5 * 2**-23}


@pytest.mark.parametrize("name", golden("lstm"))
def test_aosps_lstms_step_by_step(name, compilations):
    case = golden("lstm")[name]
    params = nnjax.LSTMParams(**{k: np.array(v, np.float32) for k, v in case["params"].items()})
    x, expected = np.array(case["x"], np.float32), np.array(case["y"])
    state = jax.device_get(nnjax.zero_state(params, len(x)))
    model, values = one_operation("LSTM", [x[:, 0], *lstm_block(params), *state, 4, 0.0, 0.0], 4)
    compilation, y = compiled(model), np.empty(expected[:, 0].shape, np.float32)
    for t in range(x.shape[1]):
        compilations.clear()
        execution = execution_of(compilation, [x[:, t], *values[1:18], *state, *values[20:]])
        execution.set_output(3, y)
        scratch, *state, _ = execution.compute()
        assert_close(y, expected[:, t], **AOSP)
        assert scratch.shape == (len(x), len(params.bias))
        assert t == 0 or not compilations


@pytest.mark.parametrize("unknown_shapes", [False, True])
@pytest.mark.parametrize("form", ["", "_all_inputs_as_internal"])
def test_aosps_layer_norm_bidirectional_lstm(form, unknown_shapes, shared_data):
    stem = "bidirectional_sequence_lstm_norm_fw_output"
    cases = json_cases.read(shared_data / f"nnapi-cases/recurrent/V1_2__{stem}.json.gz")
    (case,) = (case for case in cases if case.name == f"{stem}_blackbox{form}")
    assert (len(case.operations) > 1) == bool(form)
    model = judge.build(case, unknown_output_shapes=unknown_shapes)
    execution = execution_of(compiled(model), [case.operands[i].data for i in case.inputs])
    expected = case.operands[case.outputs[0]]
    buffer = np.empty(expected.data.size, np.float32)
    execution.set_output(0, buffer)
    execution.compute()
    assert execution.get_output_operand_dimensions(0) == expected.dimensions
    assert_close(buffer, expected.data, **AOSP)


@pytest.mark.parametrize(
    ("kind", "linking"),
    helpers.sweep_product(
        ["RNN", "LSTM"],
        ["plain", "cross", "parallel"],
        plain=[("RNN", "plain"), ("RNN", "parallel"), ("LSTM", "cross")],
    ),
)
def test_unlike_directions_with_a_second_input_of_its_own_width(kind, linking):
    aux_size, backward_size = {"plain": (None, 3), "cross": (2, 3), "parallel": (None, 2)}[linking]
    x, aux = normal(0, 2, 5, 3), None if linking == "plain" else normal(1, 2, 5, 2)
    options = {"aux_size": aux_size, "activation": "relu1"}
    if kind == "RNN":
        fw, bw = layer("rnn", **options), layer("rnn", backward_size, 5, **options)
        state = random_state((fw, bw), 2)
        inputs = [*rnn_block(fw, state[0]), *rnn_block(bw, state[1]), aux, fw.aux_weights]
        inputs += [bw.aux_weights, 2, False, True]
    else:
        fw = layer("lstm_everything", **options)
        bw = layer("lstm_cifg", backward_size, 5, cell_clip=0.7, **options)
        state = random_state((fw, bw), 2)
        inputs = [*lstm_block(fw), *lstm_block(bw), *state[0], *state[1], aux]
        inputs += [*lstm_four(fw, "aux_weights"), *lstm_four(bw, "aux_weights"), 2, 0.7, 0.4]
        inputs += [True, False, *(a for p in (fw, bw) for a in lstm_four(p, "layer_norm_weights"))]
    actual = compute(f"BIDIRECTIONAL_SEQUENCE_{kind}", [x, *inputs], 3 if kind == "RNN" else 5)

    crossed, states = aux if linking == "cross" else None, list(map(jax.tree.leaves, state))
    fw_y, fw_end = reference.run(fw, x, states[0], aux=crossed)
    backward_x = aux if linking == "parallel" else x
    bw_y, bw_end = reference.run(bw, backward_x, states[1], aux=crossed, reverse=True)
    assert_close(actual, (np.concatenate([fw_y, bw_y], -1), fw_end, bw_end))


@pytest.mark.optimized
@pytest.mark.thorough
@given(st.data())
def test_quantized_lstm_beyond_the_goldens(data):
    params, x, state = data.draw(helpers.int8_lstms())
    _, h, c = integer_reference.run(params, x[:, :1], state)
    actual = compute("QUANTIZED_LSTM", *quantized_lstm(params, x[:, 0], state))
    assert [output.tolist() for output in actual] == [h, c, h]


@pytest.mark.optimized
def test_quantized_add_is_exact():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (50, 1)), rng.integers(0, 256, 40)
    kind, (s1, s2, out) = Type.TENSOR_QUANT8_ASYMM, map(float, np.float32([0.03, 0.011, 0.04]))
    (y,) = compute(
        "ADD", [Typed(kind, a, s1, 120), Typed(kind, b, s2, 7), 3], [Typed(kind, None, out, 30)]
    )

    def exact(a, b):
        rescale, common = integer_reference.rescale, 2 * s1
        total = rescale(a - 120 << 20, s1 / common) + rescale(b - 7 << 20, s2 / common)
        return min(max(rescale(total, common / (2**20 * out)), 0), 150) + 30

    assert y.tolist() == [[exact(i, j) for j in b.tolist()] for i in a.ravel().tolist()]


def test_top_k_takes_the_last_of_ties_and_k_as_an_input(compilations):
    x = np.array([1, 3, 3, 2, 3], np.int32)
    model, _ = one_operation("TOPK_V2", [x, 1], [Typed(Type.TENSOR_INT32)] * 2)
    compilation = compiled(model)
    for k, expected, new in (2, [4, 2], True), (4, [4, 2, 1, 3], True), (2, [4, 2], False):
        compilations.clear()
        execution = execution_of(compilation, [x, k])
        assert execution.compute()[1].tolist() == expected
        assert execution.get_output_operand_dimensions(1) == (k,)
        assert execution.get_output_operand_rank(1) == 1
        assert bool(compilations) == new


def test_operands_omitted_at_execution_choose_the_variant():
    full, x = layer("lstm", peephole=True), normal(0, 2, 3)
    state = random_state(full, 2)
    model, values = one_operation("LSTM", [x, *lstm_block(full), *state, 4, 0.0, 0.0], 4)
    compilation = compiled(model)
    plain = dataclasses.replace(full, peephole_weights=None)
    for params, peepholes in (full, values[9:12]), (plain, [None, [], np.zeros(0)]):
        y = execution_of(compilation, [*values[:9], *peepholes, *values[12:]]).compute()[3]
        assert_close(y, reference.run(params, x[:, None], state)[0][:, 0])


@pytest.mark.optimized
@pytest.mark.parametrize("policy", ["float32", "relaxed", "float16"])
def test_a_model_runs_under_its_policy(policy):
    dtype = np.float16 if policy == "float16" else np.float32
    params, x, h = jax.tree.map(
        lambda a: a.astype(dtype), (layer("rnn"), normal(0, 2, 5, 3), normal(1, 2, 4))
    )
    y, last = compute(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        [x, *rnn_block(params, h), 4, 0],
        [Typed(Type.TENSOR_FLOAT16 if policy == "float16" else Type.TENSOR_FLOAT32)] * 2,
        relaxed=policy == "relaxed",
    )
    expected, _ = nnjax.with_policy(nnjax.rnn, policy)(params, x, h)
    assert y.dtype == last.dtype == dtype
    assert_close((y, last), (expected, expected[:, -1]), atol=1e-6, rtol=0)


def test_as_function_under_jit_vmap_and_grad():
    params, x, h = layer("rnn"), normal(0, 2, 5, 3), normal(1, 2, 4)
    inputs = [x, *rnn_block(params, h), 4, 0]
    f = one_operation("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, 2, fed=[0, 1, 5])[0].as_function()

    def direct(x, w, activation):
        return nnjax.rnn(dataclasses.replace(params, input_weights=w), x, h)

    def gradients(f):
        gradient = jax.grad(lambda x, w: jnp.sin(f(x, w, 4)[0]).sum(), (0, 1))
        return jax.jit(jax.vmap(gradient, (0, None)))(normal(2, 3, 2, 5, 3), params.input_weights)

    assert_close(gradients(f), gradients(direct))
    assert_close(f(x, params.input_weights, 4), direct(x, params.input_weights, 4))
    closed_over = jnp.asarray([4])
    assert_close(jax.jit(lambda w: f(x, w, closed_over))(params.input_weights), f(x, inputs[1], 4))
    with pytest.raises(nnapi.NNAPIError, match=r"input 2 \(operand 5\) is traced"):
        jax.jit(f)(x, params.input_weights, 4)


def test_a_reusable_execution_reads_its_buffers_again():
    a, out = np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)
    model, _ = one_operation("ADD", [a, a, 0], 1, fed=[0])
    execution = execution_of(compiled(model), [a.reshape(-1)])
    execution.set_reusable()
    execution.set_output(0, out.T)
    for value in 1, 5:
        a[0, 1] = value
        execution.compute()
        assert out.tolist() == [[2, 2], [1 + value, 2]], "the constant was copied when it was set"


@pytest.mark.thorough
def test_a_long_chain_added_backwards(request):
    length, model = 10_000 if request.config.getoption("thorough") else 1_500, nnapi.Model()
    links = [model.add_operand(Type.TENSOR_FLOAT32, [2]) for _ in range(length + 1)]
    model.set_operand_value(none := model.add_operand(Type.INT32), nnapi.FuseCode.NONE)
    for i in reversed(range(length)):
        model.add_operation(nnapi.OperationCode.ADD, [links[i], links[0], none], [links[i + 1]])
    model.identify_inputs_and_outputs(links[:1], links[-1:])
    model.finish()
    jaxpr = jax.make_jaxpr(model.as_function())(np.ones(2, np.float32))
    assert sum(e.primitive.name == "add" for e in helpers.equations(jaxpr)) == length


@pytest.mark.thorough
def test_compiled_code_is_bounded_and_goes_with_the_model(monkeypatch):
    monkeypatch.setattr(nnapi._runner, "_KEPT", 3)

    def executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    model, before = nnapi.Model(), executables()
    x, y = (model.add_operand(Type.TENSOR_FLOAT32, [0]) for _ in range(2))
    model.add_operation(nnapi.OperationCode.SIN, [x], [y])
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    for width in range(1, 8):
        execution_of(compiled(model), [normal(0, width)]).compute()
    assert executables() == before + 3
    del model
    assert executables() == before
