"""What NNAPI refuses, with which code, and that the message names the place."""

import contextlib
import re

import helpers
import jax
import nnapi_models
import numpy as np
import pytest
from helpers import layer, normal, random_state
from hypothesis import given, settings
from hypothesis import strategies as st
from nnapi_models import Typed, compiled, compute, execution_of, lstm_block, lstm_four, rnn_block

from nnjax import nnapi
from nnjax.nnapi import OperandCode as Type
from nnjax.nnapi import ResultCode as Result

ADD = nnapi.OperationCode.ADD
PER_CHANNEL = Type.TENSOR_QUANT8_SYMM_PER_CHANNEL


@contextlib.contextmanager
def refused(code, message):
    pattern = ".*".join(map(re.escape, message.split("...")))
    with pytest.raises(nnapi.NNAPIError, match=pattern) as caught:
        yield
    assert caught.value.code == code


def adder():
    """Operands 0 to 2 are float tensors, 3 is the constant 0, and nothing is wired."""
    model = nnapi.Model()
    for _ in range(3):
        model.add_operand(Type.TENSOR_FLOAT32, [2])
    model.set_operand_value(model.add_operand(Type.INT32), 0)
    return model


def wired(model=None):
    model = model or adder()
    model.add_operation(ADD, [0, 1, 3], [2])
    model.identify_inputs_and_outputs([0, 1], [2])
    return model


def finished(model=None):
    model = wired(model)
    model.finish()
    return model


BUILDING = {
    "99 is no OperandCode": lambda m: m.add_operand(99),
    "operand 4, a INT32, is a scalar": lambda m: m.add_operand(Type.INT32, [1]),
    "operand 4...[-1]": lambda m: m.add_operand(Type.TENSOR_INT32, [-1]),
    "operand 4...under 4 GiB": lambda m: m.add_operand(Type.TENSOR_FLOAT32, [2**15, 2**15]),
    "scale 0, which must be above 0": lambda m: m.add_operand(Type.TENSOR_QUANT8_SYMM, [1]),
    "scale -1, which must be 0 or more": lambda m: m.add_operand(Type.TENSOR_INT32, [1], -1),
    "FLOAT32, has the scale 1, which must be 0": lambda m: m.add_operand(Type.FLOAT32, [], 1),
    "CHANNEL, has the scale 1": lambda m: m.add_operand(PER_CHANNEL, [1], 1),
    "256, which must be in 0..255": lambda m: m.add_operand(Type.TENSOR_QUANT8_ASYMM, [1], 1, 256),
    "-128..127": lambda m: m.add_operand(Type.TENSOR_QUANT8_ASYMM_SIGNED, [1], 1, 128),
    "0..65535": lambda m: m.add_operand(Type.TENSOR_QUANT16_ASYMM, [1], 1, -1),
    "zero point 1, which must be 0": lambda m: m.add_operand(Type.TENSOR_QUANT16_SYMM, [1], 1, 1),
    "operand 0...PER_CHANNEL": lambda m: m.set_operand_symm_per_channel_quant_params(0, 0, [1, 1]),
    "operand 0 has the dimensions [2], got [3]": lambda m: m.set_operand_value(0, [1, 2, 3]),
    "operand 0 must be float32, got int8": lambda m: m.set_operand_value(0, np.ones(2, np.int8)),
    "operand 3 is int32, which cannot hold": lambda m: m.set_operand_value(3, 2**40),
    "There is no operand -1": lambda m: m.set_operand_value(-1, 0),
    "999 is no OperationCode": lambda m: m.add_operation(999, [0], [2]),
    "no operand 9, in the inputs of ADD": lambda m: m.add_operation(ADD, [0, 9, 3], [2]),
    "ADD...has 2 inputs, but must have 3": lambda m: m.add_operation(ADD, [0, 1], [2]),
    "ADD...has 0 outputs": lambda m: m.add_operation(ADD, [0, 1, 3], []),
    "ADD...input 0 (operand 3) is a INT32": lambda m: m.add_operation(ADD, [3, 1, 3], [2]),
    "ADD...input 2 (operand 1)...be a INT32": lambda m: m.add_operation(ADD, [0, 1, 1], [2]),
    "ADD...output 0 (operand 3)": lambda m: m.add_operation(ADD, [0, 1, 3], [3]),
    "operand 0 is listed twice": lambda m: m.identify_inputs_and_outputs([0, 0], [2]),
    "operand 2 is listed twice": lambda m: m.identify_inputs_and_outputs([0, 2], [2]),
    "operand 3 has a value": lambda m: m.identify_inputs_and_outputs([0, 3], [2]),
    "The model is empty": lambda m: m.finish(),
}


@pytest.mark.parametrize("message", BUILDING)
def test_a_refused_call_leaves_the_model_usable(message):
    model = adder()
    with refused(Result.BAD_DATA, message):
        BUILDING[message](model)
    assert finished(model).as_function()([1, 2], [3, 4])[0].tolist() == [4, 6]


def test_values_and_scales_need_known_dimensions():
    model = nnapi.Model()
    with refused(Result.BAD_DATA, "operand 0 has unknown dimensions"):
        model.set_operand_value(model.add_operand(Type.TENSOR_FLOAT32, [0]), [1.0])
    index = model.add_operand(PER_CHANNEL, [2, 3])
    for axis, scales, message in (2, [1], "no axis 2"), (1, [1, 1], "3 pos"), (0, [1, 0], "2 pos"):
        with refused(Result.BAD_DATA, f"operand 1...{message}"):
            model.set_operand_symm_per_channel_quant_params(index, axis, scales)
    model = wired()
    model.set_operand_value(model.add_operand(PER_CHANNEL, [1]), [1])
    with refused(Result.BAD_DATA, "operand 4 is per-channel, but was given no scales"):
        model.finish()


def test_each_operand_has_one_source():
    model = wired()
    with refused(Result.BAD_DATA, "ADD (operation 1) writes operand 2, which ADD (operation 0)"):
        model.add_operation(ADD, [0, 1, 3], [2])
    with refused(Result.BAD_DATA, "writes operand 0, a constant or a model input"):
        model.add_operation(ADD, [1, 2, 3], [0])
    with refused(Result.BAD_DATA, "writes operand 2, a model input"):
        model.identify_inputs_and_outputs([2], [0])
    model.set_operand_value(constant := model.add_operand(Type.TENSOR_FLOAT32, [1]), [0.0])
    with refused(Result.BAD_DATA, "writes operand 4, a constant"):
        model.add_operation(ADD, [0, 1, 3], [constant])
    spare = model.add_operand(Type.TENSOR_FLOAT32, [2])
    with refused(Result.BAD_DATA, "operand 5...never written"):
        model.finish()
    model.identify_inputs_and_outputs([0, 1], [2, spare])
    with refused(Result.BAD_DATA, "operand 5, an output, is never written"):
        model.finish()
    model.identify_inputs_and_outputs([0, spare], [2])
    with refused(Result.BAD_DATA, "operand 1, which ADD (operation 0) reads, is never written"):
        model.finish()
    model.add_operation(ADD, [0, 2, 3], [1])
    with refused(Result.BAD_DATA, "cycle: ADD (operation...-> ADD (operation"):
        model.finish()


def test_life_cycle():
    model = wired()
    for early in nnapi.Compilation, nnapi.Model.as_function:
        with refused(Result.BAD_STATE, "needs a finished model"):
            early(model)
    model.finish()
    for late in [*BUILDING.values(), nnapi.Model.relax_computation_float32_to_float16]:
        with refused(Result.BAD_STATE, "The model is finished"):
            late(model)
    with refused(Result.UNEXPECTED_NULL, "A Model is needed"):
        nnapi.Compilation(None)
    compilation = nnapi.Compilation(model)
    with refused(Result.BAD_STATE, "needs a finished compilation"):
        nnapi.Execution(compilation)
    compilation.finish()
    with refused(Result.BAD_STATE, "finished already"):
        compilation.finish()

    execution = execution_of(compilation, [[1, 2]])
    with refused(Result.BAD_STATE, "input 0 is set already"):
        execution.set_input(0, [1, 2])
    with refused(Result.BAD_DATA, "There is no input 2...position"):
        execution.set_input(2, [1, 2])
    with refused(Result.BAD_DATA, "input 1 (operand 1) has the dimensions [2], got [3]"):
        execution.set_input(1, [1, 2, 3])
    with refused(Result.BAD_DATA, "input 1 (operand 1) is not set"):
        execution.compute()
    execution.set_input(1, [3, 4])
    for buffer in np.zeros(3, np.float32), np.zeros(2), [0, 0]:
        with refused(Result.BAD_DATA, "The buffer for output 0 (operand 2) must"):
            execution.set_output(0, buffer)
    execution.set_output(0, None)
    with refused(Result.BAD_STATE, "output 0 is set already"):
        execution.set_output(0, None)
    with refused(Result.BAD_STATE, "known only after compute()"):
        execution.get_output_operand_dimensions(0)
    assert execution.compute() == (None,)
    for late in execution.compute, execution.set_reusable:
        with refused(Result.BAD_STATE, "computed already"):
            late()


def test_a_small_buffer_still_learns_the_shape():
    model, values = nnapi_models.one_operation("ADD", [normal(0, 2, 3), normal(1, 3), 0], 1)
    execution = execution_of(compiled(model), values)
    execution.set_output(0, np.zeros(5, np.float32))
    with refused(Result.OUTPUT_INSUFFICIENT_SIZE, "output 0 has shape [2, 3]...holds 5"):
        execution.compute()
    assert execution.get_output_operand_dimensions(0) == (2, 3)


def valid_operations():
    x, rnn, full = (
        normal(0, 2, 5, 3),
        layer("rnn", aux_size=3),
        layer("lstm_everything", aux_size=3),
    )
    block, state = rnn_block(rnn, normal(1, 2, 4)), random_state(full, 2)
    lstm = [*lstm_block(full), *state, 4, 0.0, 0.0]
    norms, aux = lstm_four(full, "layer_norm_weights"), lstm_four(full, "aux_weights")
    both = [*lstm_block(full) * 2, *state * 2, x, *aux * 2, 4, 0.0, 0.0, False, False, *norms * 2]
    return {
        "RNN": ([x[:, 0], *block, 1], 2),
        "UNIDIRECTIONAL_SEQUENCE_RNN": ([x, *block, 1, 0], 1),
        "BIDIRECTIONAL_SEQUENCE_RNN": (
            [x, *block * 2, x, *[rnn.aux_weights] * 2, 1, False, False],
            2,
        ),
        "LSTM": ([x[:, 0], *lstm, *norms], 4),
        "UNIDIRECTIONAL_SEQUENCE_LSTM": ([x, *lstm, False, *norms], 1),
        "BIDIRECTIONAL_SEQUENCE_LSTM": ([x, *both], 2),
        "SVDF": (nnapi_models.svdf(), 2),
        "QUANTIZED_16BIT_LSTM": nnapi_models.quantized_16bit_lstm(),
        "TOPK_V2": ([x, 2], [nnapi_models.FLOATS, Typed(Type.TENSOR_INT32)]),
        "ADD": ([x, x, 0], 1),
    }


VALID = valid_operations()
BI_RNN, BI_LSTM = "BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM"
UINT8, INTS = VALID["QUANTIZED_16BIT_LSTM"][0], np.ones(2, np.int32)


def omit(*positions):
    return dict.fromkeys(positions)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("RNN", omit(3), "input 3 (operand 3) is omitted, but is required"),
        ("RNN", {5: 5}, "activation (operand 5) is 5"),
        ("RNN", {5: Typed(Type.INT32)}, "activation (operand 5) is omitted"),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", {6: 2}, "time_major (operand 6) is 2"),
        ("LSTM", omit(1), "input 5...is given, but input 1...CIFG"),
        ("LSTM", omit(12), "input 1...is given, but input 12"),
        ("LSTM", omit(11), "input 9...is given, but input 11...peephole"),
        ("LSTM", omit(9), "input 10...is given, but input 9"),
        ("LSTM", omit(10, 11), "input 9...is given, but input 10"),
        ("LSTM", omit(1, 5, 12, 10, 11), "input 9...is given, but input 10"),
        ("LSTM", omit(16), "input 17...is given, but input 16"),
        ("LSTM", omit(16, 17), "input 8 (operand 8) has shape [4, 2], but must be [4, 4]"),
        ("LSTM", omit(25), "input 23...is given, but input 25...layer-norm"),
        ("LSTM", omit(1, 5, 9, 12), "input 23...is given, but with CIFG"),
        ("LSTM", omit(1, 5, 9, 12, 23, 24), "input 25...is given, but input 24"),
        ("LSTM", {21: -1.0}, "cell_clip (operand 21) is -1.0"),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", {22: -1.0}, "proj_clip (operand 22) is -1.0"),
        (BI_RNN, {14: True}, "2 outputs, but with merge_outputs True must have 1 or 3"),
        (BI_RNN, omit(9), "input 10...is given, but input 9"),
        (BI_RNN, omit(11), "input 10...is given, but input 11...both directions"),
        (BI_LSTM, {51: True}, "must have 1 or 5"),
        (BI_LSTM, omit(39), "is given, but input 39"),
        (BI_LSTM, omit(41), "input 40...is given, but input 41"),
        (BI_LSTM, omit(44, 45, 46, 47), "both directions"),
        (BI_LSTM, omit(1, 5, 9, 12, 53), "input 40...is given, but with CIFG"),
        (BI_LSTM, {39: normal(0, 2, 4, 3)}, "input 39...must be [2, 5, inputs]"),
        ("SVDF", {5: 0}, "rank (operand 5) is 0"),
        ("SVDF", {5: 3}, "rank is 3...8 rows of input 1"),
        ("QUANTIZED_16BIT_LSTM", {0: UINT8[0]._replace(zero_point=0)}, "input 0...zero point 128"),
        ("QUANTIZED_16BIT_LSTM", {6: UINT8[6]._replace(scale=0.5)}, "input 6...as input 1"),
        ("QUANTIZED_16BIT_LSTM", {13: UINT8[13]._replace(scale=1)}, "operand 15...as input 13"),
        (
            "QUANTIZED_16BIT_LSTM",
            dict.fromkeys(range(9, 13), UINT8[9]._replace(scale=1)),
            "input 9...must have scale 3.125",
        ),
        ("TOPK_V2", {1: 0}, "k (operand 1) is 0"),
        ("TOPK_V2", {1: 4}, "k is 4...input 0"),
        ("ADD", {1: normal(0, 1, 1, 1, 1, 1)}, "input 1 (operand 1) has rank 5"),
        ("ADD", {1: normal(0, 2)}, "input 0...input 1...do not broadcast"),
        ("ADD", {2: 4}, "activation (operand 2) is 4"),
        ("ADD", {0: normal(0, 2**15, 1), 1: normal(0, 2**15)}, "operand 3 would have...over 4 GiB"),
    ],
)
def test_refused_when_it_runs(name, changes, message):
    inputs, outputs = VALID[name]
    with refused(Result.OP_FAILED, f"{name} (operation 0): ...{message}"):
        compute(name, [changes.get(i, value) for i, value in enumerate(inputs)], outputs)


@pytest.mark.parametrize("name", [name for name in VALID if name not in ("ADD", "TOPK_V2")])
def test_any_tensor_of_the_wrong_rank_or_size_is_refused(name):
    inputs, outputs = VALID[name]
    for i, operand in enumerate(map(nnapi_models.typed, inputs)):
        if np.ndim(operand.value):
            for value, message in (
                (operand.value[None], f"input {i} "),
                (operand.value[1:], "input "),
            ):
                changed = [*inputs[:i], operand._replace(value=value), *inputs[i + 1 :]]
                with refused(Result.OP_FAILED, f"{name}...{message}...has shape"):
                    compute(name, changed, outputs)


def test_outputs_must_be_as_declared():
    with refused(Result.OP_FAILED, "output 0 (operand 3) has shape [2, 5, 3]...as [2, 4, 3]"):
        compute("ADD", VALID["ADD"][0], [Typed(Type.TENSOR_FLOAT32, normal(0, 2, 4, 3))])
    codes = Typed(Type.TENSOR_QUANT8_ASYMM, [1, 2], 0.5)
    with refused(Result.OP_FAILED, "operand 2 has scale 2...must have scale 0.5"):
        compute("TOPK_V2", [codes, 2], [codes._replace(scale=2), Typed(Type.TENSOR_INT32)])
    with refused(Result.OP_FAILED, "int32, so the activation must be 0"):
        compute("ADD", [INTS, INTS, 1], [Typed(Type.TENSOR_INT32)])
    with refused(Result.BAD_DATA, "has 2 outputs, but must have 1 or 3"):
        compute("UNIDIRECTIONAL_SEQUENCE_LSTM", VALID["UNIDIRECTIONAL_SEQUENCE_LSTM"][0], 2)
    with refused(Result.BAD_DATA, "input 17 (operand 17) is a TENSOR_INT32"):
        compute(
            "LSTM", [*VALID["LSTM"][0][:17], Typed(Type.TENSOR_INT32), *VALID["LSTM"][0][18:]], 4
        )


@settings(max_examples=3)
@given(st.data(), st.sampled_from([2**-8, 2**-16, 2**-10.002]))
def test_quantized_lstm_needs_a_power_of_two(data, scale):
    params, x, state = data.draw(helpers.int8_lstms())
    params = type(params)(**vars(params) | {"cell_scale": scale})
    with refused(Result.OP_FAILED, "QUANTIZED_LSTM...the scale of input 19...power of two"):
        compute("QUANTIZED_LSTM", *nnapi_models.quantized_lstm(params, x[:, 0], state))


ROWS = normal(0, 3, 2)


@pytest.mark.parametrize("name", ["EMBEDDING_LOOKUP", "GATHER"])
@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_fails(name, index):
    indices = np.int32([0, index])
    operands = [ROWS, 0, indices] if name == "GATHER" else [indices, ROWS]
    model, values = nnapi_models.one_operation(name, operands, 1)
    with refused(Result.OP_FAILED, f"{name} (operation 0): an index is outside the 3 entries"):
        execution_of(compiled(model), values).compute()
    assert np.isnan(model.as_function()(*values)[0]).tolist() == [[False] * 2, [True] * 2]
    traced = jax.jit(lambda: execution_of(compiled(model), values).compute())()
    assert np.isnan(traced[0]).tolist() == [[False] * 2, [True] * 2]


def _dense(bias_scale):
    codes = Typed(Type.TENSOR_QUANT8_ASYMM, np.uint8([[2]]), 1.0)
    bias = Typed(Type.TENSOR_INT32, np.int32([3]), bias_scale)
    return [codes, codes, bias, 0], [codes._replace(value=None)]


@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("GATHER", ([ROWS, 5, np.int32([0])], 1), "rank 2 has no axis 5"),
        ("SQUEEZE", ([ROWS[:, :1], np.int32([5])], 1), "rank 2 has no axis 5"),
        ("TILE", ([ROWS, np.int32([2])], 1), "a count for each of 2 axes"),
        ("PAD", ([ROWS, np.int32([[1, 1]])], 1), "a pair for each of 2 axes"),
        ("FULLY_CONNECTED", _dense(2.0), "has the scale 2, but must have the product"),
    ],
)
def test_what_would_give_a_wrong_result(name, operands, message):
    with refused(Result.OP_FAILED, message):
        compute(name, *operands)


def test_a_bias_without_a_scale_is_taken():
    assert compute("FULLY_CONNECTED", *_dense(0.0))[0].tolist() == [[7]]
