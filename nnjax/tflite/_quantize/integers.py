"""Writing each float operator in its integer form, with conversions where two scales meet."""

import copy
from collections.abc import Collection
from typing import Any

from nnjax._graph.graph import Quantization
from nnjax.tflite._format import options
from nnjax.tflite._format.graph import File, FileOperator, FileSignature
from nnjax.tflite._format.kinds import COMPARISONS, PRODUCTS, main_input
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._load.operators import STRUCTURAL
from nnjax.tflite._quantize import forms, fused, products
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding


def written(plan: Plan, float_io: bool, ids: Collection[int]) -> File:
    """`ids` are the positions of the inputs that hold token ids, and were floats."""
    main, *others = (EncodedDraft(plan, g) for g in range(len(plan.file.graphs)))
    main.inputs = [
        main.for_ids(index, float_io) if i in ids else main.boundary(index, float_io, is_input=True)
        for i, index in enumerate(main.inputs)
    ]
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
        inputs, x = list(op.inputs), encodings[op.inputs[main_input(op)]]
        inputs[main_input(op)] = draft.read(inputs[main_input(op)], x)
        op = op._replace(inputs=tuple(inputs))
        op, results[op.outputs[0]] = _WITH_WEIGHTS[op.kind](draft, op, x)
    else:
        inputs = [draft.read(i, encodings[i]) if i in encodings else i for i in op.inputs]
        if op.kind in COMPARISONS:  # the runtimes would round codes further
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
    table = copy.copy(options.table_of(op) if op.kind in ("ADD", "SUB", *PRODUCTS) else op.options)
    for field in "asymmetricQuantizeInputs", "potScaleInt16", "quantizedBiasType":
        if hasattr(table, field):
            setattr(table, field, False)
    return table


def _plain(draft: EncodedDraft, index: int) -> int:
    if (codes := draft.tensors[index].data) is not None:
        return draft.constant(codes)
    return draft.emit("CAST", [index], draft.like(index, "codes", type="int32", quantization=None))


_WITH_WEIGHTS = {
    **dict.fromkeys(PRODUCTS, products.product),
    forms.LSTM: fused.lstm,
    "SVDF": fused.svdf,
}
