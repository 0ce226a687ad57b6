"""Small NNAPI models, written as lists of values."""

from typing import Any, NamedTuple

import numpy as np
from helpers import normal

from nnjax import nnapi
from nnjax.nnapi import OperandCode as Type


class Typed(NamedTuple):
    type: Type
    value: Any = None
    scale: float = 0.0
    zero_point: int = 0


FLOATS = Typed(Type.TENSOR_FLOAT32)


def typed(value):
    """Gives a value the NNAPI type that suits it. None becomes an omitted float tensor."""
    if isinstance(value, Typed):
        return value
    scalars = {bool: Type.BOOL, int: Type.INT32, float: Type.FLOAT32}
    tensors = {"float16": Type.TENSOR_FLOAT16, "int32": Type.TENSOR_INT32}
    dtype = str(getattr(value, "dtype", ""))
    return Typed(scalars.get(type(value), tensors.get(dtype, Type.TENSOR_FLOAT32)), value)


def one_operation(name, inputs, outputs, fed=None, relaxed=False):
    """Returns a finished model of one operation, and the values to feed it.

    `fed` lists the positions of the model's inputs, by default all. The others are constants.
    """
    model, inputs = nnapi.Model(), list(map(typed, inputs))
    fed = range(len(inputs)) if fed is None else fed
    outputs = [FLOATS] * outputs if isinstance(outputs, int) else outputs
    for kind, value, *quantization in (*inputs, *outputs):
        model.add_operand(kind, () if value is None else np.shape(value), *quantization)
    for index in set(range(len(inputs))) - set(fed):
        model.set_operand_value(index, inputs[index].value)
    written = range(len(inputs), len(inputs) + len(outputs))
    model.add_operation(nnapi.OperationCode[name], range(len(inputs)), written)
    model.identify_inputs_and_outputs(fed, written)
    model.relax_computation_float32_to_float16(relaxed)
    model.finish()
    return model, [inputs[index].value for index in fed]


def compiled(model):
    compilation = nnapi.Compilation(model)
    compilation.finish()
    return compilation


def execution_of(compilation, values):
    execution = nnapi.Execution(compilation)
    for position, value in enumerate(values):
        execution.set_input(position, value)
    return execution


def compute(name, inputs, outputs, **options):
    model, values = one_operation(name, inputs, outputs, **options)
    return execution_of(compiled(model), values).compute()


def by_gate(joined, gates, present):
    """Splits a field into `gates` operands, of which the last `present` have data."""
    if joined is None:
        return [None] * gates
    return [None] * (gates - present) + np.split(np.asarray(joined), present)


def gate_count(p):
    last = p.recurrent_weights if p.projection_weights is None else p.projection_weights
    return len(p.recurrent_weights) // last.shape[1]


def lstm_block(p):
    """The 17 operands of an LSTM's weights."""
    gates = gate_count(p)
    return [
        *by_gate(p.input_weights, 4, gates),
        *by_gate(p.recurrent_weights, 4, gates),
        *by_gate(p.peephole_weights, 3, gates - 1),
        *by_gate(p.bias, 4, gates),
        p.projection_weights,
        p.projection_bias,
    ]


def lstm_four(p, field):
    return by_gate(getattr(p, field), 4, gate_count(p))


def rnn_block(p, h):
    return [p.input_weights, p.recurrent_weights, p.bias, h]


def quantized_16bit_lstm():
    """Returns the inputs and the outputs of a small QUANTIZED_16BIT_LSTM."""
    rng = np.random.default_rng(0)

    def codes(scale, zero_point, *shape):
        return Typed(Type.TENSOR_QUANT8_ASYMM, rng.integers(0, 256, shape), scale, zero_point)

    weights = [codes(0.004, 100, 4, width) for width in [3] * 4 + [4] * 4]
    bias = Typed(Type.TENSOR_INT32, np.zeros(4, np.int32), 0.004 / 128)
    c, h = Typed(Type.TENSOR_QUANT16_SYMM, np.zeros((2, 4), int), 2**-11), codes(2**-7, 128, 2, 4)
    return [codes(2**-7, 128, 2, 3), *weights, *[bias] * 4, c, h], [c, h]


def quantized_lstm(p, x, state):
    """Returns the inputs and the outputs of a QUANTIZED_LSTM, from `Int8LSTMParams`."""
    gates, symm8, symm16 = gate_count(p), Type.TENSOR_QUANT8_SYMM, Type.TENSOR_QUANT16_SYMM

    def group(kind, field, slots):
        present = max(1, slots - 4 + gates)
        scales = [1] * (slots - present) + list(np.ravel(getattr(p, f"{field}_scale")))
        parts = by_gate(getattr(p, field), slots, present)
        return [Typed(kind, part, scale) for part, scale in zip(parts, scales, strict=True)]

    signed = Type.TENSOR_QUANT8_ASYMM_SIGNED
    h = Typed(signed, state[0], p.output_scale, p.output_zero_point)
    c = Typed(symm16, state[1], p.cell_scale)
    bias = np.zeros(len(p.input_weights), np.int32) if p.bias is None else p.bias
    inputs = [
        Typed(signed, x, p.input_scale, p.input_zero_point),
        *group(symm8, "input_weights", 4),
        *group(symm8, "recurrent_weights", 4),
        *group(symm16, "peephole_weights", 3),
        *(Typed(Type.TENSOR_INT32, part) for part in by_gate(bias, 4, gates)),
        *group(symm8, "projection_weights", 1),
        Typed(Type.TENSOR_INT32, p.projection_bias),
        h,
        c,
        *group(symm16, "layer_norm_weights", 4),
        *(p.cell_clip, p.proj_clip, *(0.0, *p.gate_scale)[-4:]),
        *(p.hidden_zero_point, p.hidden_scale),
    ]
    return inputs, [h, c, h]


def svdf():
    return [normal(0, 2, 3), normal(1, 8, 3), normal(2, 8, 5), normal(3, 4), normal(4, 2, 40), 2, 1]
