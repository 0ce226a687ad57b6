"""Writing each float operator in its integer form, with conversions where two scales meet."""

import copy
from typing import Any

import numpy as np

from nnjax.tflite._convert.simplify import pruned
from nnjax.tflite._format import options
from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import File, FileOperator, FileSignature, FileTensor
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms, fused, rounding
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding


def written(plan: Plan, float_io: bool) -> File:
    writers = [_Writer(plan, g) for g in range(len(plan.file.graphs))]
    main = writers[0]
    main.inputs = [main.port(index, float_io, is_input=True) for index in main.inputs]
    for writer in writers:
        for op in writer.old.operators:
            writer.write(op)
    main.outputs = [main.port(index, float_io, is_input=False) for index in main.outputs]

    moves = [
        dict(zip(*side, strict=True))
        for side in ((main.old.inputs, main.inputs), (main.old.outputs, main.outputs))
    ]
    signatures = {
        name: FileSignature(
            0, *({n: m[i] for n, i in s.items()} for s, m in zip(sides, moves, strict=True))
        )
        for name, (_, *sides) in plan.file.signatures.items()
    }
    graphs = tuple(writer.finish() for writer in writers)
    return pruned(plan.file._replace(graphs=graphs, signatures=signatures))


class _Writer(Draft):
    def __init__(self, plan: Plan, index: int) -> None:
        super().__init__(index, plan.file.graphs[index])
        self.plan, self._converted = plan, dict[tuple[int, Encoding], int]()
        for i, tensor in enumerate(self.tensors):
            if tensor.type == "float32":
                self.tensors[i] = plan.home((index, i)).applied(tensor)
                self._converted[i, plan.home((index, i))] = i

    def port(self, index: int, in_float: bool, *, is_input: bool) -> int:
        """A tensor for the caller, which takes over the name."""
        tensor, key = self.old.tensors[index], (0, index)
        if tensor.type != "float32":
            return index
        if not in_float:
            is_state = any(key in ports for ports in self.plan.state_ports)
            if is_state or self.plan.home(key).type == self.plan.narrow:
                return index
            tensor = self.plan.encoding(key, self.plan.narrow).applied(tensor)
        port = self.add(tensor._replace(data=None))
        self.tensors[index] = self.tensors[index]._replace(name=f"{tensor.name}/inside")
        if is_input:
            self.emit("QUANTIZE", [port], index)
        else:
            self.emit("DEQUANTIZE" if in_float else "QUANTIZE", [index], port)
        return port

    def read(self, index: int, encoding: Encoding) -> int:
        """The tensor's values in this encoding."""
        if (index, encoding) not in self._converted:
            new = self._converted[index, encoding] = self._encoded(index, encoding)
            if self.tensors[new].data is None:
                self.emit("QUANTIZE", [index], new)
        return self._converted[index, encoding]

    def _encoded(self, index: int, encoding: Encoding) -> int:
        tensor = encoding.applied(self.old.tensors[index])
        suffix = f"/{encoding.type}" * (tensor.data is None)
        return self.add(tensor._replace(name=tensor.name + suffix, variable=False))

    def write(self, op: FileOperator) -> None:
        floats = set(forms.floats(op, self.old))
        if op.kind in STRUCTURAL or not floats:
            self.operators.append(op)
            return
        type = self.plan.type_of(self.index, op)

        encodings = {i: self.plan.encoding((self.index, i), type) for i in floats}
        results = {i: encodings[i] for i in op.outputs if i in floats}
        if fixed := forms.FIXED.get((op.kind, type)):
            results = {op.outputs[0]: Encoding(type, fixed)}
        op = op._replace(options=copy.copy(op.options), version=None)
        if op.kind in forms.PRODUCTS:
            op = self._product(op, encodings[op.inputs[0]])
        elif op.kind in (forms.LSTM, "SVDF"):
            x, write = encodings[op.inputs[0]], fused.lstm if op.kind == forms.LSTM else fused.svdf
            op = op._replace(inputs=(self.read(op.inputs[0], x), *op.inputs[1:]))
            op, results[op.outputs[0]] = write(self, op, x, self.plan)
        else:
            inputs = (self.read(i, encodings[i]) if i in floats else i for i in op.inputs)
            op = op._replace(inputs=tuple(inputs))
        if op.kind in forms.COMPARISONS:  # on codes the runtimes would round them further
            op = op._replace(inputs=tuple(map(self._plain, op.inputs)))
        if op.kind in ("ADD", "SUB"):
            table = options.table_of(op)
            table.potScaleInt16 = False
            op = op._replace(options=table)

        made = {i: self._result(i, e) for i, e in results.items()}
        self.operators.append(op._replace(outputs=tuple(made.get(i, i) for i in op.outputs)))
        for index, own in made.items():
            if own != index:
                self.emit("QUANTIZE", [own], index)

    def _result(self, index: int, encoding: Encoding) -> int:
        if (index, encoding) not in self._converted:
            self._converted[index, encoding] = self._encoded(index, encoding)
        return self._converted[index, encoding]

    def _plain(self, index: int) -> int:
        if (codes := self.tensors[index].data) is not None:
            return self.constant(codes)
        return self.emit(
            "CAST", [index], self.like(index, "codes", type="int32", quantization=None)
        )

    def _product(self, op: FileOperator, x: Encoding) -> FileOperator:
        first, weights, *rest = op.inputs
        bias = next((self.old.tensors[i] for i in rest if i >= 0), None)
        values: Any = self.old.tensors[weights].data
        if bias is None or bias.data is None:
            size = values.shape[forms.PRODUCTS[op.kind]]
            name = f"{self.old.tensors[weights].name}/bias"
            bias = FileTensor(name, "float32", (size,), data=np.zeros(size, np.float32))
        sums: Any = np.ravel(np.asarray(bias.data))
        least = abs(sums) / (x.scale * rounding.LARGEST_BIAS)
        w = rounding.for_weights(values, "int8", forms.PRODUCTS[op.kind], least)
        b = rounding.for_bias(x.scale, w, "int32" if x.type == "int8" else "int64")
        bias = b.applied(bias._replace(data=sums, shape=sums.shape))
        if op.kind == "FULLY_CONNECTED" and op.options:
            op.options.asymmetricQuantizeInputs = False
        return op._replace(inputs=(self.read(first, x), self.read(weights, w), self.add(bias)))
