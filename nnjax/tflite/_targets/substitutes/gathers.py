"""A GATHER as SLICEs. Micro's GATHER takes only float32 and int8, and its SLICE takes more."""

import numpy as np

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileOperator
from nnjax.tflite._format.options import table_of
from nnjax.tflite._targets.operators import record_of

_MOST_RUNS = 16


def as_slices(draft: Draft, op: FileOperator) -> None:
    """Rewrites a GATHER that has one index, or constant indices that form a few runs.

    Sliding windows have such runs, as in [0, 1, 2, 1, 2, 3]. For any other GATHER, nothing is
    written.
    """
    x, indices = (draft.tensors[i] for i in op.inputs)
    table = table_of(op)
    if table.batchDims or not 0 < len(x.shape) <= (record_of("SLICE").micro_max_rank or 0):
        return
    axis = table.axis % len(x.shape)
    is_axis = np.arange(len(x.shape)) == axis

    def sizes(count: int) -> tuple[int, ...]:
        return *x.shape[:axis], count, *x.shape[axis + 1 :]

    def sliced(corner: int, count: int, name: str) -> int:
        part = draft.like(op.inputs[0], name, shape=sizes(count))
        return draft.emit("SLICE", [op.inputs[0], corner, draft.constant(sizes(count))], part)

    if not indices.shape:
        corner = draft.like(op.inputs[1], "corner", shape=is_axis.shape)
        draft.emit("MUL", [op.inputs[1], draft.constant(is_axis)], corner)
        draft.reshape(sliced(corner, 1, "row"), *op.outputs)
        return
    if indices.data is None or not indices.data.size:
        return
    flat = indices.data.ravel()
    runs = np.split(flat, 1 + np.flatnonzero(np.diff(flat) != 1))
    if len(runs) > _MOST_RUNS or flat.min() < 0 or flat.max() >= x.shape[axis]:
        return
    parts = [sliced(draft.constant(run[0] * is_axis), len(run), "run") for run in runs]
    if len(parts) > 1:
        whole = draft.like(op.inputs[0], "runs", shape=sizes(len(flat)))
        parts = [draft.emit("CONCATENATION", parts, whole, axis=axis)]
    draft.reshape(parts[0], *op.outputs)
