"""Folding a bias or a batch norm into the product before it, which saves it a rounding."""

import math
from typing import NamedTuple

import numpy as np

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.kinds import PRODUCTS, bias_of, bias_position
from nnjax.tflite._format.options import table_of
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._quantize.rearranging import moved, rearranged


class _Folded(NamedTuple):
    gain: np.ndarray  # for each channel
    offset: np.ndarray
    operators: list[FileOperator]  # the ADDs and MULs that these stand for


def with_folded_constants(file: File) -> File:
    constants, dropped = Constants(file), set[Key]()
    aliases, biases = dict[Key, int](), dict[tuple[int, int, bytes], int]()

    def rewrite(draft: Draft, op: FileOperator) -> None:
        g = draft.index
        folded = _following(constants, g, op) if _can_fold_into(op, draft.old) else None
        op = op._replace(inputs=tuple(aliases.get((g, i), i) for i in op.inputs))
        if op.outputs and (g, op.outputs[0]) in dropped:
            (x,) = (index for index in op.inputs if draft.tensors[index].data is None)
            aliases[g, op.outputs[0]] = x
        elif folded and folded.operators:
            dropped.update((g, other.outputs[0]) for other in folded.operators)
            op = _with(draft, op, folded, biases)
        draft.operators.append(op)  # pruning removes those that were folded

    return rewritten(file, rewrite)


def _can_fold_into(op: FileOperator, graph: FileGraph) -> bool:
    if op.kind not in PRODUCTS or table_of(op).fusedActivationFunction:
        return False
    constants = [graph.tensors[index] for index in (op.inputs[1], bias_of(op)) if index >= 0]
    return all(t.data is not None and t.type == "float32" and t.data.size for t in constants)


def _following(constants: Constants, g: int, product: FileOperator) -> _Folded:
    """Follows the product's result for as long as it has one reader that is of use."""
    graph, (index,) = constants.file.graphs[g], product.outputs
    shape, is_shared = graph.tensors[index].shape, len(graph.readers[product.inputs[1]]) > 1
    channels = np.broadcast_to(np.arange(shape[-1], dtype=np.float32), shape)
    found, moves = _Folded(np.ones(shape[-1]), np.zeros(shape[-1]), []), list[FileOperator]()
    while index not in graph.outputs and len(graph.readers.get(index, ())) == 1:
        ((op, position),) = graph.readers[index]
        if moved(op, graph) == [index] and len(op.outputs) == 1:
            moves.append(op)
        elif op.kind == "ADD" or (op.kind == "MUL" and not is_shared):
            data, result = graph.tensors[op.inputs[1 - position]].data, graph.tensors[op.outputs[0]]
            is_plain = (
                not table_of(op).fusedActivationFunction and op.outputs[0] not in graph.outputs
            )
            if data is None or not is_plain or result.shape != graph.tensors[index].shape:
                break
            while moves:
                move = moves.pop(0)
                (channels,) = rearranged(constants, g, move, {moved(move, graph)[0]: channels})
            if (values := _by_channel(data, channels, shape[-1], result)) is None:
                break
            gain, offset, operators = found
            if op.kind == "ADD":
                found = _Folded(gain, offset + values, [*operators, op])
            else:
                found = _Folded(gain * values, offset * values, [*operators, op])
        else:
            break
        (index,) = op.outputs
    return found


def _by_channel(
    data: np.ndarray, channels: np.ndarray, count: int, result: FileTensor
) -> np.ndarray | None:
    """The constant's value for each channel, or None if it varies within one."""
    if channels.shape != result.shape or not np.isfinite(data).all() or not math.prod(result.shape):
        return None
    values, where, spread = (
        np.zeros(count),
        channels.astype(int),
        np.broadcast_to(data, result.shape),
    )
    values[where] = spread
    return values if np.array_equal(values[where], spread) else None


def _with(
    draft: Draft, op: FileOperator, folded: _Folded, biases: dict[tuple[int, int, bytes], int]
) -> FileOperator:
    """The steps of an unrolled model get one bias between them, as they have one weight tensor."""
    inputs, weights = list(op.inputs[: bias_position(op)]), draft.tensors[op.inputs[1]]
    if (folded.gain != 1).any():
        others = [axis for axis in range(len(weights.shape)) if axis != PRODUCTS[op.kind]]
        data = (np.expand_dims(folded.gain, others) * weights.data).astype(np.float32)
        inputs[1] = draft.add(weights._replace(data=data, stored=None))
    old = draft.tensors[bias_of(op)] if bias_of(op) >= 0 else None
    before = np.asarray(old.data).ravel() if old else 0
    bias = (folded.offset + folded.gain * before).astype(np.float32)
    if (key := (draft.index, inputs[1], bias.tobytes())) not in biases:
        added = (i for o in folded.operators if o.kind == "ADD" for i in o.inputs)
        named = next((draft.tensors[i] for i in added if draft.tensors[i].data is not None), old)
        biases[key] = draft.constant(bias, np.float32, (old or named or weights).name)
    return op._replace(inputs=(*inputs, biases[key]), version=None)
