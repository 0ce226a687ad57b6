"""A .tflite model of one fused hybrid LSTM, for the examples to work on."""

from typing import Any

import jax
import numpy as np


def hybrid_lstm_file(q: Any, x: Any) -> bytes:
    """Takes the quantized parameters of a plain LSTM, and a time-major input for its shape."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    tensors, buffers = [], [schema.BufferT()]

    def tensor(shape: Any, data: Any = None, scale: Any = None, variable: bool = False) -> int:
        t = schema.TensorT(shape=list(shape), isVariable=variable, name=str(len(tensors)))
        if data is not None:
            t.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        if scale is not None:
            t.type = schema.TensorType.INT8
            t.quantization = schema.QuantizationParametersT(scale=[float(scale)], zeroPoint=[0])
        tensors.append(t)
        return len(tensors) - 1

    inputs, units = [tensor(x.shape)], len(q.bias) // 4
    for w in jax.device_get((q.input_weights, q.recurrent_weights)):
        inputs += [
            tensor(v.shape, v, s) for v, s in zip(np.split(w.values, 4), w.scale, strict=True)
        ]
    inputs += [-1] * 3 + [tensor(b.shape, b) for b in np.split(np.asarray(q.bias), 4)] + [-1] * 2
    inputs += [tensor((x.shape[1], units), variable=True) for _ in "hc"]
    outputs = [tensor((*x.shape[:2], units))]
    operator = schema.OperatorT(
        inputs=inputs,
        outputs=outputs,
        builtinOptionsType=schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions,
        builtinOptions=schema.UnidirectionalSequenceLSTMOptionsT(4, timeMajor=True),
    )
    code = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors, inputs[:1], outputs, [operator])],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
