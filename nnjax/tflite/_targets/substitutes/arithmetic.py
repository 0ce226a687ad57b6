"""Substitutes that compute the same numbers by another element-wise operator."""

import numpy as np

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._targets.use import Use


def certainty(draft: Draft, use: Use) -> None:
    """The softmax of one class is the highest code."""
    (y,), code = use.op.outputs, np.array(np.iinfo(use.output.dtype).max, use.output.dtype)
    draft.broadcast(draft.like(y, "one", shape=(), data=code), y)


def negated_sum(draft: Draft, use: Use) -> None:
    """An int32 SUB as an ADD, which applies no activation in that type."""
    a, b = use.op.inputs
    if use.options.fusedActivationFunction:
        return
    if (data := use.data(1)) is not None:
        opposite = draft.constant(-data)
    else:
        opposite = draft.emit("MUL", [b, draft.constant(-1)], draft.like(b, "opposite"))
    draft.emit("ADD", [a, opposite], *use.op.outputs)


def not_zero(draft: Draft, use: Use) -> None:
    """A CAST to bool. Micro compares no plain 8-bit or 16-bit integers."""
    (x,), (y,) = use.op.inputs, use.op.outputs
    if use.main.type in ("int8", "int16"):
        x = draft.emit("CAST", [x], draft.like(x, "int32", type="int32", quantization=None))
    draft.emit("NOT_EQUAL", [x, draft.constant(0, draft.tensors[x].dtype)], y)
