"""Writing each float operator in its integer form, with conversions where two scales meet."""

import copy
from typing import Any

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._convert.simplify import pruned
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileOperator, FileSignature
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms, fused
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import LARGEST_BIAS, Encoding, for_bias, for_weights


def written(plan: Plan, float_io: bool) -> File:
    main, *others = (EncodedDraft(plan, g) for g in range(len(plan.file.graphs)))
    main.inputs = [main.boundary(index, float_io, is_input=True) for index in main.inputs]
    for draft in main, *others:
        for op in draft.old.operators:
            _write(draft, op)
    main.outputs = [main.boundary(index, float_io, is_input=False) for index in main.outputs]

    inputs = dict(zip(main.old.inputs, main.inputs, strict=True))
    outputs = dict(zip(main.old.outputs, main.outputs, strict=True))
    signatures = {
        key: FileSignature(
            0,
            {name: inputs[i] for name, i in old.inputs.items()},
            {name: outputs[i] for name, i in old.outputs.items()},
        )
        for key, old in plan.file.signatures.items()
    }
    graphs = tuple(draft.finish() for draft in (main, *others))
    return pruned(plan.file._replace(graphs=graphs, signatures=signatures))


def _write(draft: EncodedDraft, op: FileOperator) -> None:
    if op.kind in STRUCTURAL or not (floats := forms.floats(op, draft.old)):
        draft.operators.append(op)
        return
    type = draft.plan.type_of(draft.index, op)
    for_reading = draft.plan.for_group if op.kind in forms.OF_ONE_SCALE else draft.plan.for_reader
    encodings = {i: for_reading((draft.index, i), type) for i in floats}
    results = {i: draft.plan.for_group((draft.index, i), type) for i in op.outputs if i in floats}
    if fixed := forms.FIXED.get((op.kind, type)):
        results = {op.outputs[0]: Encoding(type, fixed)}
    op = op._replace(options=_integer_options(op), version=None)

    if op.kind in _WITH_WEIGHTS:
        x = encodings[op.inputs[0]]
        op = op._replace(inputs=(draft.read(op.inputs[0], x), *op.inputs[1:]))
        op, results[op.outputs[0]] = _WITH_WEIGHTS[op.kind](draft, op, x)
    else:
        inputs = [draft.read(i, encodings[i]) if i in encodings else i for i in op.inputs]
        if op.kind in forms.COMPARISONS:  # the runtimes would round codes further
            inputs = [_plain(draft, index) for index in inputs]
        op = op._replace(inputs=tuple(inputs))

    made = {index: draft.form(index, encoding) for index, encoding in results.items()}
    op = op._replace(outputs=tuple(made.get(i, i) for i in op.outputs))
    if op.kind in ("LOG", "RSQRT") and type == "int16":
        _in_two_ranges(draft, op, encodings[floats[0]].scale)
    else:
        draft.operators.append(op)
    for index, form in made.items():
        if form != index:
            draft.emit("QUANTIZE", [form], index)


def _in_two_ranges(draft: EncodedDraft, op: FileOperator, scale: float) -> None:
    """LiteRT draws a line through each 128 codes, so small inputs get a finer table."""
    (x,), (y,), finer = op.inputs, op.outputs, 64
    small = draft.emit(
        "QUANTIZE", [x], draft.like(x, "small", quantization=Quantization(scale / finer))
    )
    cases = [draft.emit(op.kind, [v], draft.like(y, "case")) for v in (small, x)]
    which = draft.like(x, "is small", type="bool", quantization=None)
    draft.emit("LESS", [_plain(draft, x), draft.constant(2**15 // finer)], which)
    draft.emit("SELECT_V2", [which, *cases], y)


def _integer_options(op: FileOperator) -> Any:
    table = copy.copy(options.table_of(op) if op.kind in ("ADD", "SUB") else op.options)
    for field in "asymmetricQuantizeInputs", "potScaleInt16":
        if hasattr(table, field):
            setattr(table, field, False)
    return table


def _plain(draft: EncodedDraft, index: int) -> int:
    if (codes := draft.tensors[index].data) is not None:
        return draft.constant(codes)
    return draft.emit("CAST", [index], draft.like(index, "codes", type="int32", quantization=None))


def _product(draft: EncodedDraft, op: FileOperator, x: Encoding) -> tuple[FileOperator, Encoding]:
    first, weights, bias, *_ = *op.inputs, -1
    values: Any = draft.old.tensors[weights].data
    added: Any = draft.old.tensors[bias].data if bias >= 0 else 0
    axis, least = forms.PRODUCTS[op.kind], np.ravel(abs(added)) / (x.scale * LARGEST_BIAS)
    w = for_weights(values, "int8", axis, least)
    b = for_bias(x.scale, w, "int32" if x.type == "int8" else "int64")
    inputs = first, draft.read(weights, w), draft.bias(bias, values.shape[axis], b)
    return op._replace(inputs=inputs), draft.plan.for_group((draft.index, op.outputs[0]), x.type)


_WITH_WEIGHTS = {
    **dict.fromkeys(forms.PRODUCTS, _product),
    forms.LSTM: fused.lstm,
    "SVDF": fused.svdf,
}
