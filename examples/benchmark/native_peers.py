"""PyTorch, ONNX Runtime and LiteRT, holding nnjax's weights. Inputs are time-major."""

import os
from typing import Any

import jax
import numpy as np
from measure import Call

import nnjax

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def to_torch(array: Any) -> Any:
    """On a GPU, where JAX and PyTorch both have one. `nn.LSTM` then runs cuDNN."""
    import torch

    on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return torch.tensor(np.asarray(array), device="cuda" if on_gpu else "cpu")


def waited_for(tensor: Any) -> Any:
    import torch

    torch.get_device_module(tensor.device).synchronize()
    return tensor


def pytorch(p: nnjax.LSTMParams, x: Any, *, train: bool) -> Call:
    import torch

    x = to_torch(x)
    module = torch.nn.LSTM(x.shape[-1], p.recurrent_weights.shape[1], device=x.device)
    arrays = p.input_weights, p.recurrent_weights, p.bias, 0 * p.bias
    module.load_state_dict(dict(zip(module.state_dict(), map(to_torch, arrays), strict=True)))

    def forward() -> Any:
        with torch.inference_mode():
            return waited_for(module(x)[0])

    def training() -> Any:
        loss = module(x)[0].square().sum()
        return waited_for(torch.autograd.grad(loss, list(module.parameters()))[0])

    return training if train else forward


def onnx_runtime(p: nnjax.LSTMParams, x: Any) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def reordered(array: Any) -> np.ndarray:
        i, f, g, o = np.split(np.asarray(array), 4)
        return np.concatenate([i, o, f, g])[None]

    bias = np.concatenate([reordered(p.bias), 0 * reordered(p.bias)], 1)
    weights = {"w": reordered(p.input_weights), "r": reordered(p.recurrent_weights), "b": bias}
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *weights], ["y"], hidden_size=weights["r"].shape[-1])],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls only
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": np.asarray(x)}
    return lambda: session.run(None, feed)[0][:, 0]


def litert(content: bytes, *inputs: Any) -> Call:
    """One invocation from fresh variable tensors, with LiteRT's default kernels."""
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
