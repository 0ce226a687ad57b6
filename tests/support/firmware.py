"""Finds in a file the commonest operator forms that microcontroller vendors' kernels get wrong.

It uses only LiteRT's schema, so it is independent of nnjax's own check.
`tests/tflite/test_vendors.py` has all the forms, with their sources.
"""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType


def wrong_in_firmware(content):
    model, found = schema.ModelT.InitFromPackedBuf(content), set()
    for graph in model.subgraphs:
        written = {index for op in graph.operators for index in op.outputs}
        for op in graph.operators:
            kind = model.operatorCodes[op.opcodeIndex].builtinCode
            inputs = [graph.tensors[index] for index in op.inputs]
            output = graph.tensors[op.outputs[0]] if len(op.outputs) else None
            five_axes = output is not None and np.size(output.shape) > 4
            if kind == _OPERATORS.UNIDIRECTIONAL_SEQUENCE_LSTM:
                if output.type != _TYPES.FLOAT32 and not written >= {*op.inputs[18:20]}:
                    found.add("a fused integer LSTM that keeps its state")
            elif kind == _OPERATORS.FULLY_CONNECTED:
                if inputs[1].quantization and np.size(inputs[1].quantization.scale) > 1:
                    found.add("a dense layer with a scale for each channel")
            elif kind in (_OPERATORS.MAXIMUM, _OPERATORS.MINIMUM) and five_axes:
                found.add("five axes in an extreme")
            elif kind in (_OPERATORS.PAD, _OPERATORS.PADV2, _OPERATORS.TRANSPOSE) and five_axes:
                found |= {"five axes of int8"} if output.type == _TYPES.INT8 else set()
    return found
