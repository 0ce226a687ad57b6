"""Rewriting an integer LSTM as plain operators, which round as TFLite Micro's fused one does.

CMSIS-NN's fused LSTM loses its state between invocations, so an LSTM that keeps one needs this.

The arithmetic is that of `nnjax._cells.micro_lstm`. It runs in int16, on "images" of the shape `[1,
1, batch, n]`. The matrix products are 1x1 convolutions, for two reasons. Only those round their
int16 results as the int8 kernels do, with every vendor. And their per-channel scales let each gate
keep its own scale.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax._graph import operands
from nnjax._graph.graph import Quantization
from nnjax.tflite._format import options, variables
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor
from nnjax.tflite._targets import micro, vendors
from nnjax.tflite._targets.use import Use

_SUM, _GATE = 2**-12, 2**-15  # the scales before and after an activation


def with_unfused_streams(file: File) -> File:
    """Rewrites each integer LSTM that keeps its state. Resource variables then hold it."""
    graphs = list(file.graphs)
    for g, graph in enumerate(file.graphs):
        draft, initial = Draft(g, graph), dict[str, FileTensor]()
        for op in graph.operators:
            if _is_wanted(op, graph):
                initial |= _unfuse(draft, op, graphs)
            else:
                draft.operators.append(op)
        if initial:
            graphs.append(variables.set_up(draft, len(graphs), initial))
        graphs[g] = draft.finish()
    return file._replace(graphs=tuple(graphs))


def _is_wanted(op: FileOperator, graph: FileGraph) -> bool:
    """Returns whether `op` is an LSTM whose only fault is its kept state, and can be unfused."""
    if op.kind != "UNIDIRECTIONAL_SEQUENCE_LSTM" or any(micro.reference_problems(op, graph)):
        return False
    if list(vendors.faults(Use(op, graph))) != [vendors.kept_state]:
        return False
    tensors = [graph.tensors[i] for i in op.inputs if i >= 0]
    # The fused operator updates its state tensors in place. The rewrite does not, so nothing else
    # may read them.
    states = [op.inputs[position] for position in operands.states(operands.LSTM)]
    return (
        all(len(graph.readers[i]) == 1 and i not in graph.outputs for i in states)
        and len(tensors[0].shape) == 3
        and all(t.quantization for t in tensors if t.type in ("int8", "int16"))
    )


def _unfuse(draft: Draft, op: FileOperator, graphs: list[FileGraph]) -> dict[str, FileTensor]:
    """Appends the LSTM's replacement to the draft, and any new subgraphs to `graphs`.

    Returns the initial value of each new resource variable, by its name.
    """
    layer = _Layer(op, draft.old)
    state, handles, initial = [], {}, {}
    for position, name in enumerate("hc"):
        index = layer.indices[name]
        draft.tensors[index] = draft.tensors[index]._replace(variable=False)
        if index in draft.old.writers or index in draft.inputs:
            state.append(layer.widened(draft, index))
            continue
        # In int16 the zero point is 0, so that Micro's Reset() gives a state of zeros.
        tensor = layer.image(name, layer.units, layer.scale(name))
        variable = f"{layer.tensors[name].name}/{variables.UNFUSED}_{draft.index}_{index}"
        initial[variable] = tensor._replace(data=np.zeros(tensor.shape, np.int16))
        handles[position] = variables.handle(draft, variable)
        state.append(draft.emit("READ_VARIABLE", [handles[position]], draft.add(tensor)))
    if layer.steps == 1:
        y, *state = layer.step(draft, op.inputs[0], *state)
        draft.reshape(y, *op.outputs)
    else:
        state = _loop(draft, op, layer, state, graphs)
    for position, resource in handles.items():
        variables.assign(draft, resource, state[position])
    return initial


def _loop(
    draft: Draft, op: FileOperator, layer: "_Layer", state: list[int], graphs: list[FileGraph]
) -> list[int]:
    """Writes the operator's output with a WHILE, and returns the final state."""
    (y,), time = op.outputs, np.arange(3) == layer.time_axis
    zero = np.array(layer.tensors["h"].quantization.zero_point, draft.tensors[y].dtype)
    empty = draft.broadcast(draft.like(y, "zero", shape=(), data=zero), draft.like(y, "empty"))
    carried = [draft.constant(0, name=f"{layer.name}/step"), empty, *state, op.inputs[0]]

    cond, body = Draft.empty(len(graphs)), Draft.empty(len(graphs) + 1)
    for inner in cond, body:
        inner.inputs = [inner.add(draft.tensors[i]._replace(data=None)) for i in carried]
    goes_on = cond.like(cond.inputs[0], "goes on", type="bool")
    cond.outputs = [cond.emit("LESS", [cond.inputs[0], cond.constant(layer.steps)], goes_on)]

    t, ys, h, c, xs = body.inputs
    corner = body.emit("MUL", [t, body.constant(time)], body.like(t, "corner", shape=(3,)))
    frame, row = (
        body.like(i, "frame", shape=tuple(np.where(time, 1, body.tensors[i].shape).tolist()))
        for i in (xs, ys)
    )
    body.emit("SLICE", [xs, corner, body.constant(body.tensors[frame].shape)], frame)
    output, h, c = layer.step(body, frame, h, c)
    written = [ys, body.reshape(output, row), corner]
    ys = body.emit("DYNAMIC_UPDATE_SLICE", written, body.like(ys, "next"))
    body.outputs = [body.emit("ADD", [t, body.constant(1)], body.like(t, "next")), ys, h, c, xs]

    graphs += cond.finish(), body.finish()
    results = [y if i == empty else draft.like(i, "final") for i in carried]
    table = options.table("WHILE", cond_subgraph_index=cond.index, body_subgraph_index=body.index)
    draft.operators.append(FileOperator("WHILE", tuple(carried), tuple(results), table))
    return results[2:4]


class _Layer:
    """A fused operator's weights and scales, from which its step can be written in any graph."""

    def __init__(self, op: FileOperator, graph: FileGraph) -> None:
        self.indices = operands.named(operands.LSTM, op.inputs, -1)
        self.tensors: dict[str, Any] = {n: graph.tensors[i] for n, i in self.indices.items()}
        self.name, self.table = graph.tensors[op.outputs[0]].name, options.table_of(op)
        self.time_axis = int(not self.table.timeMajor)
        shape = self.tensors["x"].shape
        self.steps, self.batch = shape[self.time_axis], shape[1 - self.time_axis]
        self.units = self.tensors["recurrent_weights_f"].shape[0]

    def scale(self, name: str) -> float:
        return self.tensors[name].quantization.scale

    def image(self, name: str, width: int, scale: float) -> FileTensor:
        shape = 1, 1, self.batch, width
        return FileTensor(f"{self.name}/{name}", "int16", shape, Quantization(scale))

    def widened(self, draft: Draft, index: int) -> int:
        """Returns a tensor's values as an int16 image, at the same scale and a zero point of 0."""
        tensor: Any = draft.tensors[index]
        width = math.prod(tensor.shape) // self.batch
        image = self.image("widened", width, tensor.quantization.scale)
        index = draft.reshaped(index, image.shape)
        return (
            index if tensor.type == "int16" else draft.emit("QUANTIZE", [index], draft.add(image))
        )

    def step(self, draft: Draft, x: int, h: int, c: int) -> tuple[int, int, int]:
        """Appends one step. Returns y in the LSTM's output type, and the next h and c in int16."""

        def new(name: str, scale: float, gates: int = 1) -> int:
            return draft.add(self.image(name, gates * self.units, scale))

        def emit(kind: str, inputs: Sequence[int], name: str, scale: float) -> int:
            fields = {"pot_scale_int16": False} if kind == "ADD" else {}
            return draft.emit(kind, inputs, new(name, scale), **fields)

        terms = [
            self._product(draft, self.widened(draft, x), "input_weights", new("from x", _SUM, 4)),
            self._product(draft, h, "recurrent_weights", new("from h", _SUM, 4)),
        ]
        sums = draft.emit("ADD", terms, new("sums", _SUM, 4), pot_scale_int16=False)
        parts = tuple(new(f"sum_{gate}", _SUM) for gate in "ifgo")
        draft.split(sums, 3, parts)
        i, f, g, o = (
            emit("TANH" if gate == "g" else "LOGISTIC", [part], gate, _GATE)
            for gate, part in zip("ifgo", parts, strict=True)
        )
        unit = self.scale("c")
        terms = [emit("MUL", [f, c], "kept", unit), emit("MUL", [i, g], "added", unit)]
        c = emit("ADD", terms, "c", unit)
        if (bound := int(min(self.table.cellClip / unit, 32767))) > 0:
            for kind, code in ("MINIMUM", bound), ("MAXIMUM", -bound):
                limit = draft.like(c, "limit", shape=(), data=np.array(code, np.int16))
                c = emit(kind, [c, limit], "clipped", unit)
        # The cell's scale should be a power of two, but a file's may be off in its last digits.
        power = 2.0 ** round(math.log2(unit))
        exact = c if unit == power else draft.reshape(c, new("c", power))
        h = emit("MUL", [o, emit("TANH", [exact], "squashed", _GATE)], "h", self.scale("h"))
        if self.tensors["h"].type == "int16":
            return h, h, c
        y = draft.like(h, "int8", type="int8", quantization=self.tensors["h"].quantization)
        return draft.emit("QUANTIZE", [h], y), self.widened(draft, y), c

    def _product(self, draft: Draft, v: int, field: str, output: int) -> int:
        """Appends the product of v with all four gates' weights. Only x's product adds the bias."""
        gates, from_x = operands.by_gate(field), field == "input_weights"
        codes = np.concatenate([self.tensors[name].data for name in gates])[:, None, None]
        scales = np.repeat([self.scale(name) for name in gates], self.units)
        bias = np.concatenate([self.tensors[name].data for name in operands.by_gate("bias")])
        constants = (
            (field, codes, scales),
            (f"{field}/bias", bias * from_x, scales * self.scale("x" if from_x else "h")),
        )
        inputs = [v]
        for name, data, by_row in constants:
            quantization = Quantization(tuple(by_row.tolist()), axis=0)
            tensor = FileTensor(f"{self.name}/{name}", data.dtype.name, data.shape, quantization)
            inputs.append(draft.add(tensor._replace(data=data)))
        return draft.pointwise_convolution(inputs, output)
