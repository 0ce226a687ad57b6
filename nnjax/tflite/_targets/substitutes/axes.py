"""Substitutes that run an operator on fewer axes, or on fewer inputs."""

import itertools
import math
from collections.abc import Sequence

from nnjax.tflite._format.draft import Draft
from nnjax.tflite._format.graph import FileOperator
from nnjax.tflite._format.options import table_of
from nnjax.tflite._targets.micro import MOST_PARTS
from nnjax.tflite._targets.use import Use


def in_shape(draft: Draft, use: Use, inputs: Sequence[int], shape: Sequence[int]) -> int:
    """Appends the operator with other inputs, and returns its new output, which has `shape`."""
    return draft.again(use.op, inputs, draft.like(use.op.outputs[0], "part", shape=tuple(shape)))


def broadcast(draft: Draft, index: int, shape: Sequence[int]) -> int:
    """Returns a tensor broadcast to `shape`. If no element repeats, that is only a reshape."""
    if math.prod(draft.tensors[index].shape) == math.prod(shape):
        return draft.reshaped(index, shape)
    return draft.broadcast(index, draft.like(index, "broadcast", shape=tuple(shape)))


def short_concatenations(draft: Draft, op: FileOperator) -> None:
    """Splits a CONCATENATION with too many inputs for Micro into groups, and joins the groups."""
    if len(op.inputs) <= MOST_PARTS:
        return
    axis, parts = table_of(op).axis, []
    for start in range(0, len(op.inputs), MOST_PARTS):
        group, shape = op.inputs[start : start + MOST_PARTS], [*draft.tensors[op.outputs[0]].shape]
        shape[axis] = sum(draft.tensors[part].shape[axis] for part in group)
        joined = draft.like(op.outputs[0], "part", shape=tuple(shape))
        parts.append(draft.emit("CONCATENATION", group, joined, axis=axis))
    draft.operators.append(op._replace(inputs=tuple(parts)))


def element_wise(draft: Draft, use: Use) -> None:
    """Runs an element-wise operator on at most two axes.

    Adjacent axes are merged if the same operands are broadcast along them. If more than two axes
    remain, the operands are broadcast in full and flattened.
    """
    shape, inputs = use.output.shape, use.op.inputs
    sizes = [((1,) * len(shape) + draft.tensors[i].shape)[-len(shape) :] for i in inputs]
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    runs = [[*run] for _, run in itertools.groupby(axes, lambda a: [s[a] == 1 for s in sizes])]

    def merged(sizes: Sequence[int]) -> list[int]:
        return [math.prod(sizes[axis] for axis in run) for run in runs] or [1]

    whole = merged(shape)
    operands = [draft.reshaped(i, merged(s)) for i, s in zip(inputs, sizes, strict=True)]
    if len(runs) > 2:
        flat = [math.prod(whole)]
        operands, whole = [draft.reshaped(broadcast(draft, i, whole), flat) for i in operands], flat
    draft.reshape(in_shape(draft, use, operands, whole), *use.op.outputs)


def transpose(draft: Draft, use: Use) -> None:
    """Writes a TRANSPOSE as a series of transposes of four axes.

    Each one moves a run of adjacent axes to its final place, by viewing the tensor as `[placed,
    skipped, run, rest]` and swapping the middle two.
    """
    x, shape = use.op.inputs[0], use.main.shape
    wanted = [axis for axis in use.data(1).tolist() if shape[axis] != 1]
    order = sorted(wanted)
    for place, axis in enumerate(wanted):
        if (start := order.index(axis)) == place:
            continue
        pairs = zip(order[start:], wanted[place:], strict=False)
        end = start + len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
        parts = order[:place], order[place:start], order[start:end], order[end:]
        a, b, c, d = (math.prod(shape[axis] for axis in part) for part in parts)
        inputs = draft.reshaped(x, (a, b, c, d)), draft.constant([0, 2, 1, 3])
        x = in_shape(draft, use, inputs, (a, c, b, d))
        order = parts[0] + parts[2] + parts[1] + parts[3]
    draft.reshape(x, *use.op.outputs)


def pad(draft: Draft, use: Use) -> None:
    """Pads one axis at a time, by viewing that axis as the height of a batch of images."""
    (x, _, *value), shape = use.op.inputs, list(use.main.shape)
    for axis, widths in enumerate(use.data(1).tolist()):
        if any(widths):
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            images = draft.reshaped(x, (before, shape[axis], 1, after))
            shape[axis] += sum(widths)
            inputs = images, draft.constant([(0, 0), widths, (0, 0), (0, 0)]), *value
            x = in_shape(draft, use, inputs, (before, shape[axis], 1, after))
    draft.reshape(x, *use.op.outputs)


def softmax_of_rows(draft: Draft, use: Use) -> None:
    """Runs a SOFTMAX on its input reshaped to a matrix."""
    shape = math.prod(use.main.shape[:-1]), math.prod(use.main.shape[-1:])
    rows = draft.reshaped(use.op.inputs[0], shape)
    draft.reshape(in_shape(draft, use, [rows], shape), *use.op.outputs)
