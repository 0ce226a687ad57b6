"""The same layers in PyTorch, ONNX Runtime and LiteRT, with nnjax's weights. x is time-major."""

import os
from typing import Any

import jax
import numpy as np
from measure import Call

import nnjax

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def to_torch(array: Any) -> Any:
    """Copies an array to PyTorch: to the GPU if both libraries have one, so that cuDNN runs."""
    import torch

    on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return torch.tensor(np.asarray(array), device="cuda" if on_gpu else "cpu")


def waited_for(tensor: Any) -> Any:
    import torch

    torch.get_device_module(tensor.device).synchronize()
    return tensor


def pytorch(layers: list[Any], x: Any, lengths: Any = None, *, train: bool) -> Call:
    """Returns a call of the layers in PyTorch.

    With `lengths`, it runs on a packed sequence, and the time includes packing and unpacking.
    """
    import torch
    from torch.nn.utils import rnn

    x = to_torch(x)
    module = nnjax.to_torch(layers).to(x.device)
    module.batch_first = False
    on_host = None if lengths is None else torch.tensor(np.asarray(lengths))

    def outputs() -> Any:
        if on_host is None:
            return module(x)[0]
        packed = module(rnn.pack_padded_sequence(x, on_host, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(packed, total_length=len(x))[0]

    def forward() -> Any:
        with torch.inference_mode():
            return waited_for(outputs())

    def training() -> Any:
        loss = outputs().square().sum()
        return waited_for(torch.autograd.grad(loss, list(module.parameters()))[0])

    return training if train else forward


def onnx_runtime(p: Any, x: Any) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    operator, order, options = {
        nnjax.RNNParams: ("RNN", [0], {}),
        nnjax.GRUParams: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
        nnjax.LSTMParams: ("LSTM", [0, 3, 1, 2], {}),
    }[type(p)]

    def reordered(array: Any) -> np.ndarray:
        gates = np.split(np.asarray(array), len(order))
        return np.concatenate([gates[i] for i in order])[None]

    late = np.zeros_like(p.bias)
    if operator == "GRU":
        late[-p.units :] = p.recurrent_bias
    bias = np.concatenate([reordered(p.bias), reordered(late)], 1)
    weights = {"w": reordered(p.input_weights), "r": reordered(p.recurrent_weights), "b": bias}
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *weights], ["y"], hidden_size=p.units, **options)],
        operator,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    # Let its threads spin only during a call, and not while a peer is being timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    feed = {"x": np.asarray(x)}
    return lambda: session.run(None, feed)[0][:, 0]


def litert(content: bytes, *inputs: Any) -> Call:
    """Returns a call that resets the file's state and invokes it, on LiteRT's default kernels."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content, num_threads=THREADS)
    interpreter.allocate_tensors()
    for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], np.asarray(value))
    output = interpreter.get_output_details()[0]["index"]

    def call() -> np.ndarray:
        interpreter.reset_all_variables()
        interpreter.invoke()
        return interpreter.get_tensor(output)

    return call
