"""Substitutes that compute the same numbers by another element-wise operator."""

import numpy as np

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._targets.use import Use


def certainty(draft: Draft, use: Use) -> None:
    """Replaces a SOFTMAX over one class by its constant result, which is the highest code."""
    (y,), code = use.op.outputs, np.array(np.iinfo(use.output.dtype).max, use.output.dtype)
    draft.broadcast(draft.like(y, "one", shape=(), data=code), y)


def negated_sum(draft: Draft, use: Use) -> None:
    """Writes an int32 `a - b` as `a + -b`, unless it has an activation, which that ADD ignores."""
    a, b = use.op.inputs
    if use.options.fusedActivationFunction:
        return
    if (data := use.data(1)) is not None:
        opposite = draft.constant(-data)
    else:
        opposite = draft.emit("MUL", [b, draft.constant(-1)], draft.like(b, "opposite"))
    draft.emit("ADD", [a, opposite], *use.op.outputs)


def not_zero(draft: Draft, use: Use) -> None:
    """Writes a CAST to bool as `x != 0`. Micro cannot compare unquantized int8 or int16."""
    (x,), (y,) = use.op.inputs, use.op.outputs
    if use.main.type in ("int8", "int16"):
        x = draft.emit("CAST", [x], draft.like(x, "int32", type="int32", quantization=None))
    draft.emit("NOT_EQUAL", [x, draft.constant(0, draft.tensors[x].dtype)], y)
