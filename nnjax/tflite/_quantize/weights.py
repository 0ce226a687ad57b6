"""The two modes that quantize only weights, and so need no calibration: float16 and hybrid."""

import copy
import functools

import numpy as np

from nnjax._base.checks import printable
from nnjax._graph import operands
from nnjax.tflite import _convert
from nnjax.tflite._convert.expansion import expanded
from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileOperator, FileTensor
from nnjax.tflite._format.options import table_of
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.weights import find_weights
from nnjax.tflite._quantize import forms
from nnjax.tflite._quantize.rounding import for_weights
from nnjax.tflite._targets.operators import PRODUCTS

# The names of each fused operator's inputs, in order.
_ORDERS = {
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), operands.RNN),
    **dict.fromkeys(("LSTM", forms.LSTM), operands.LSTM),
    "SVDF": operands.SVDF,
}


def in_float16(file: File) -> File:
    """Returns the file with its weights stored in float16, each followed by a DEQUANTIZE."""
    file = _convert.convert(file, {}, "litert")
    weights = {weight.key for weight in find_weights(file).values()}

    @functools.cache
    def widened(draft: Draft, index: int) -> int:
        tensor = draft.tensors[index]
        if (draft.index, index) not in weights or tensor.data is None or tensor.type != "float32":
            return index
        _check_range(tensor, float(np.finfo(np.float16).max), infinite=True)
        half = tensor._replace(type="float16", data=tensor.data.astype(np.float16), stored=None)
        return draft.emit("DEQUANTIZE", [draft.add(half)], draft.like(index, "float32"))

    def rewrite(draft: Draft, op: FileOperator) -> None:
        inputs = tuple(widened(draft, index) for index in op.inputs)
        draft.operators.append(op._replace(inputs=inputs))

    return pruned(rewritten(file, rewrite))


def in_hybrid_form(file: File) -> File:
    """Returns the file with int8 weights and float activations, for LiteRT's hybrid kernels."""
    # LiteRT's hybrid bidirectional operators have faults, and its basic LSTM has no such form.
    file = expanded(
        _convert.convert(file, {}, "litert"),
        lambda op, _: op.kind.startswith("BIDI") or bool(getattr(op.options, "kernelType", 0)),
        "litert",
    )

    @functools.cache
    def rounded(draft: Draft, index: int, axis: int | None) -> int:
        tensor = draft.tensors[index]
        _check_range(tensor, float(np.finfo(np.float32).max))
        return draft.add(for_weights(np.asarray(tensor.data), "int8", axis).applied(tensor))

    def rewrite(draft: Draft, op: FileOperator) -> None:
        names = _ORDERS.get(op.kind, ("x", "weights") if op.kind in PRODUCTS else ())
        names = {"GATHER": ("weights",), "EMBEDDING_LOOKUP": ("ids", "weights")}.get(op.kind, names)
        given = enumerate(zip(names, op.inputs, strict=False))
        chosen = {p: i for p, (n, i) in given if "weights" in n and "norm" not in n and i >= 0}
        tensors = [draft.tensors[i] for i in chosen.values() if all(draft.tensors[i].shape)]
        if not tensors or any(t.data is None or t.type != "float32" for t in tensors):
            return
        inputs = tuple(
            rounded(draft, i, PRODUCTS.get(op.kind))
            if p in chosen and all(draft.tensors[i].shape)
            else i
            for p, i in enumerate(op.inputs)
        )
        table = copy.copy(table_of(op))
        if hasattr(table, "asymmetricQuantizeInputs"):
            table.asymmetricQuantizeInputs = True
        op = op._replace(inputs=inputs, options=table, version=None)
        if op.kind != "GATHER":
            draft.operators.append(op)
            return
        quantization = draft.tensors[inputs[0]].quantization
        codes = draft.like(op.outputs[0], "codes", type="int8", quantization=quantization)
        draft.operators.append(op._replace(outputs=(codes,)))
        draft.emit("DEQUANTIZE", [codes], *op.outputs)

    return pruned(rewritten(file, rewrite))


def _check_range(tensor: FileTensor, largest: float, infinite: bool = False) -> None:
    """Refuses weights that are NaN or beyond ±`largest`. With `infinite`, ±inf is allowed."""
    sizes = abs(np.asarray(tensor.data))
    if not ((sizes <= largest) | (infinite & np.isinf(sizes))).all():
        name = printable(tensor.name)
        raise ValueError(f"its weights '{name}' hold NaN, or a value beyond ±{largest:g}.")
