"""Builds ONNX models, and checks nnjax against ONNX Runtime on them."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from helpers import normal
from onnx import helper, numpy_helper, parser

import nnjax

IR_VERSION = 10


def parsed(text, opset=18, **stored):
    """A model from a graph in ONNX's text format. The keywords are its initializers."""
    model = parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), n) for n, a in stored.items()
    )
    return model


def gru_step():
    """The manual's model.onnx."""
    text = """g (float[1, batch, 12] x, float[1, batch, 8] h)
        => (float[1, 1, batch, 8] y, float[1, batch, 8] h_out) {
        y, h_out = GRU<hidden_size = 8>(x, w, r, "", "", h)
    }"""
    return parsed(text, w=normal(0, 1, 24, 12) / 4, r=normal(1, 1, 24, 8) / 4)


def port(name, array):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape)


def one_node(kind, inputs, *, given=(0,), outputs=1, opset=18, **attributes):
    """Returns a model of one node, and the values to feed it.

    `given` lists the positions of the graph's inputs. The other `inputs` become initializers.
    """
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    arrays = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    fed = {name: arrays.pop(name) for i, name in enumerate(names) if name and i in given}
    results = [f"out{i}" for i in range(outputs)]
    attributes = {name: value for name, value in attributes.items() if value is not None}
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **attributes)],
        kind,
        [port(name, array) for name, array in fed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets), [*fed.values()]


def loaded(message, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(path := f"{folder}/model.onnx").write_bytes(message.SerializeToString())
        return nnjax.onnx.load(path, **options)


def session(model):
    """Returns an ONNX Runtime session for a `ModelProto` or a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def in_runtime(model, *inputs):
    runtime = session(model)
    names = [info.name for info in runtime.get_inputs()]
    return runtime.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_same(actual, expected, atol=1e-5):
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == jax.dtypes.canonicalize_dtype(e.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(e), 1e-5, atol, False, strict=True)


def check(message, *inputs, atol=1e-5):
    """Loads a model, checks it against ONNX Runtime, and returns it.

    It runs with its own `params` and with a copy of them, which makes the weights arguments.
    """
    model, expected = loaded(message), in_runtime(message, *inputs)
    assert_same(model(model.params, *inputs)[0], expected, atol)
    if model.params:
        assert_same(model(jax.device_get(model.params), *inputs)[0], expected, atol)
    return model


def loss_of(model):
    return lambda params, *inputs: sum(
        (y * y).sum() for y in model(params, *inputs)[0] if y.dtype.kind == "f"
    )


def check_gradient(model, *inputs, step=1e-3):
    """Checks the gradient against central differences along it, computed by ONNX Runtime."""
    gradient = jax.device_get(jax.jit(jax.grad(loss_of(model)))(model.params, *inputs))
    norm = np.sqrt(sum(np.square(g).sum() for g in gradient.values()))
    assert norm > 0

    def loss_after(distance):
        with tempfile.TemporaryDirectory() as folder:
            moved = {
                n: np.asarray(w) + distance * gradient[n] / norm for n, w in model.params.items()
            }
            model.save(path := f"{folder}/moved.onnx", moved)
            outputs = in_runtime(path, *inputs)
        return sum(np.square(np.float64(y)).sum() for y in outputs if y.dtype.kind == "f")

    np.testing.assert_allclose((loss_after(step) - loss_after(-step)) / (2 * step), norm, 0.01)


def assert_on_kernel(model, *inputs):
    """Checks that all loops of the model and of its gradient run on the kernel."""
    for f in loss_of(model), jax.grad(loss_of(model)):
        with nnjax.implementation("kernel"):
            explanation = nnjax.explain(f, model.params, *inputs)
        assert explanation.loops, "it has no loop"
        assert explanation.on_kernel, str(explanation)
