"""Building small .tflite models, and running any in LiteRT."""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnjax


class Tensor(NamedTuple):
    """A constant, unless it has another role: "input", "variable" or "result"."""

    value: Any
    scale: Any = None
    zero_point: int = 0
    axis: int = 0
    role: str = "constant"


def given(value, *quantization):
    return Tensor(value, *quantization)._replace(role="input")


def variable(value, *quantization):
    return Tensor(value, *quantization)._replace(role="variable")


def result(dtype="float32", *quantization, shape=()):
    return Tensor(np.zeros(shape, dtype), *quantization)._replace(role="result")


def options(name, **fields):
    return getattr(schema, f"{name}OptionsT")(**fields)


class Builder:
    def __init__(self):
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.feeds = []
        self.start_subgraph()

    def start_subgraph(self):
        self.graph = schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.graph)

    def tensor(self, t, name=None):
        """Takes a `Tensor`, a constant's value, or None for an omitted one. Returns its index."""
        if t is None:
            return -1
        t, index = t if isinstance(t, Tensor) else Tensor(t), len(self.graph.tensors)
        value = np.asarray(t.value)
        if not isinstance(t.value, np.ndarray) and value.itemsize == 8:
            value = value.astype(f"{value.dtype.kind}4")
        tensor = schema.TensorT(
            list(value.shape), getattr(schema.TensorType, value.dtype.name.upper())
        )
        tensor.name = name or f"t{len(self.model.subgraphs) - 1}.{index}"
        tensor.isVariable = t.role == "variable"
        if t.scale is not None:
            scales = np.ravel(t.scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[t.zero_point] * len(scales), quantizedDimension=t.axis
            )
        if t.role == "constant":
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(value.tobytes(), np.uint8)))
        if t.role == "input":
            self.graph.inputs.append(index)
            self.feeds += [value] * (len(self.model.subgraphs) == 1)
        self.graph.tensors.append(tensor)
        return index

    def op(self, kind, inputs, outputs=None, table=None, intermediates=None):
        """Adds an operator, given its inputs' indices and its result `Tensor`s.

        Returns the results' indices.
        """
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None, 1 + (kind == "BROADCAST_TO"), code)
        )
        written = [self.tensor(t) for t in ([result()] if outputs is None else outputs)]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, list(inputs), [*written])
        if table is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(table).__name__[:-1])
            operator.builtinOptions = table
        operator.intermediates = intermediates and [self.tensor(t) for t in intermediates]
        self.graph.operators.append(operator)
        return written

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def load(self, folder, **options):
        (folder / "model.tflite").write_bytes(self.content())
        return nnjax.tflite.load(folder / "model.tflite", **options)


def one_operator(kind, inputs, outputs=None, table=None, intermediates=None):
    builder = Builder()
    indices = [builder.tensor(t) for t in inputs]
    builder.graph.outputs = builder.op(kind, indices, outputs, table, intermediates)
    return builder


def litert(content, *invocations, kernels=OpResolverType.BUILTIN_REF):
    """Returns the outputs of each invocation of one interpreter."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    results = []
    for inputs in invocations:
        for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], np.asarray(value))
        interpreter.invoke()
        results.append(
            [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]
        )
    return results


def chained(model, *invocations, params=None):
    """Like `litert`, for a loaded model: each invocation gets the state of the one before."""
    results, state = [], None
    for inputs in invocations:
        outputs, state = model(model.params if params is None else params, *inputs, state=state)
        results.append(list(outputs))
    return results


def loop_model(trips=4, limit_is_input=False):
    """h = tanh(W·h + x[i]), with each h written as a row in the way that converters write it."""
    rng, b, ints = np.random.default_rng(0), Builder(), result("int32")
    x, zeros = rng.normal(size=(4, 1, 3)).astype(np.float32), np.zeros((4, 1, 3), np.float32)
    values = [0, given(trips) if limit_is_input else trips, zeros, zeros[0], given(x)]
    arrays = [np.int32(0), np.int32(0), zeros, zeros[0], x]
    table = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    results = [result(a.dtype, shape=a.shape) for a in arrays]
    b.graph.outputs = b.op("WHILE", map(b.tensor, values), results, table)[2:4]

    b.start_subgraph()
    i, limit, *_ = (b.tensor(given(np.asarray(a))) for a in arrays)
    b.graph.outputs = b.op("LESS", [i, limit], [result("bool")])

    b.start_subgraph()
    i, limit, rows, h, x = (b.tensor(given(np.asarray(a))) for a in arrays)
    w = b.tensor(rng.normal(size=(3, 3)).astype(np.float32), "w")
    terms = b.op("FULLY_CONNECTED", [h, w, -1]) + b.op("GATHER", [x, i], table=options("Gather"))
    (h,) = b.op("TANH", b.op("ADD", terms, table=options("Add")))
    (after,) = b.op("ADD", [i, b.tensor(1)], [ints], options("Add"))

    def vector(first, others):
        parts = [*b.op("RESHAPE", [first, b.tensor([1])], [ints]), b.tensor([others] * 2)]
        return b.op("CONCATENATION", parts, [ints], options("Concatenation"))[0]

    parts = b.op("SLICE", [rows, b.tensor([0, 0, 0]), vector(i, -1)])
    parts += b.op("EXPAND_DIMS", [h, b.tensor(0)])
    parts += b.op("SLICE", [rows, vector(after, 0), b.tensor([-1, -1, -1])])
    b.graph.outputs = [
        after,
        limit,
        *b.op("CONCATENATION", parts, table=options("Concatenation")),
        h,
        x,
    ]
    return b
