"""Writes each float operator in its integer form, and requantizes where two encodings meet."""

from collections.abc import Collection, Mapping

import numpy as np

from nnjax.tflite._format.graph import File, FileOperator, FileSignature, Key
from nnjax.tflite._format.pruning import pruned
from nnjax.tflite._quantize import forms, fused, powers, products, squares
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.plan import Plan
from nnjax.tflite._quantize.rounding import Encoding
from nnjax.tflite._targets.operators import COMPARISONS, PRODUCTS, STRUCTURAL, main_input, record_of


def written(plan: Plan, rounded: Mapping[Key, np.ndarray], ids: Collection[int]) -> File:
    """Returns the integer file for a plan.

    `rounded` has the weights and biases from `compensation`. `ids` are the positions of the inputs
    that hold token ids, which were floats in the original model.
    """
    main, *others = (EncodedDraft(plan, g, rounded) for g in range(len(plan.file.graphs)))
    main.inputs = [
        main.for_ids(index, plan.float_io) if i in ids else main.boundary(index, is_input=True)
        for i, index in enumerate(main.inputs)
    ]
    for draft in main, *others:
        for op in draft.old.operators:
            _write(draft, op)
    main.outputs = [main.boundary(index, is_input=False) for index in main.outputs]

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
    """Adds one operator in its planned type, with any conversions of its inputs and outputs."""
    if op.kind in STRUCTURAL or not (floats := forms.floats(op, draft.old)):
        draft.operators.append(op)
        return
    plan, g = draft.plan, draft.index
    type = plan.type_of(g, op)
    encodings = {i: plan.read_as(g, op, i) for i in op.inputs if i in floats}
    results = {i: plan.for_group((g, i), type) for i in op.outputs if i in floats}
    if fixed := record_of(op.kind).fixed_output.get(type):
        results = {op.outputs[0]: Encoding(type, fixed)}
    op = op._replace(options=forms.integer_options(op), version=None)

    if op.kind in _WITH_WEIGHTS and type != "float32":
        inputs = list(op.inputs)
        x = encodings[op.inputs[main_input(op)]]
        inputs[main_input(op)] = draft.read(inputs[main_input(op)], x)
        op = op._replace(inputs=tuple(inputs))
        op, results[op.outputs[0]] = _WITH_WEIGHTS[op.kind](draft, op, x)
    else:
        inputs = [draft.read(i, encodings[i]) if i in encodings else i for i in op.inputs]
        if op.kind in COMPARISONS and type != "float32":
            inputs = list(map(draft.plain, inputs))
        op = op._replace(inputs=tuple(inputs))

    made = {index: draft.form(index, encoding) for index, encoding in results.items()}
    op = op._replace(outputs=tuple(made.get(i, i) for i in op.outputs))
    if op.kind in squares.FUNCTIONS and type == "int16":
        powers.write(draft, op)
    elif (op.kind, type) == ("LOGISTIC", "float32"):
        _clamped_logistic(draft, op)
    else:
        draft.operators.append(op)
    for index, form in made.items():
        if form != index:
            draft.convert(form, index)


def _clamped_logistic(draft: EncodedDraft, op: FileOperator) -> None:
    """Writes a float LOGISTIC with its input clamped, since XNNPACK fails on huge floats.

    `preparation` removed the original clamp, which the integer form does not need.
    """
    (x,) = op.inputs
    for kind, bound in ("MAXIMUM", -100), ("MINIMUM", 100):
        x = draft.emit(kind, [x, draft.constant(bound, np.float32)], draft.like(x, "clamped"))
    draft.emit("LOGISTIC", [x], *op.outputs)


_WITH_WEIGHTS = {
    **dict.fromkeys(PRODUCTS, products.product),
    forms.LSTM: fused.lstm,
    "SVDF": fused.svdf,
}
