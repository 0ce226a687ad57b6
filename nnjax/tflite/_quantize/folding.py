"""Folds a bias or a batch norm into the product before it, which saves a rounding."""

import math
from typing import NamedTuple

import numpy as np

from nnjax.tflite._format.draft import Draft, rewritten
from nnjax.tflite._format.graph import File, FileGraph, FileOperator, FileTensor, Key
from nnjax.tflite._format.options import table_of
from nnjax.tflite._load.constants import Constants
from nnjax.tflite._quantize.rearranging import moved, rearranged
from nnjax.tflite._targets.operators import PRODUCTS, bias_of, bias_position


class _Folded(NamedTuple):
    """A chain of constant ADDs and MULs, as the per-channel function `gain * y + offset`."""

    gain: np.ndarray
    offset: np.ndarray
    operators: list[FileOperator]  # the ADDs and MULs in the chain


def with_folded_constants(file: File) -> File:
    constants = Constants(file)
    dropped = set[Key]()  # the outputs of the folded operators
    aliases = dict[Key, int]()  # for each of those, the tensor to read in its place
    biases = dict[tuple[int, int, bytes], int]()  # by subgraph, weights and the bias's values

    def rewrite(draft: Draft, op: FileOperator) -> None:
        g = draft.index
        folded = _foldable_chain(constants, g, op) if _can_fold_into(op, draft.old) else None
        op = op._replace(inputs=tuple(aliases.get((g, i), i) for i in op.inputs))
        if op.outputs and (g, op.outputs[0]) in dropped:
            (x,) = (index for index in op.inputs if draft.tensors[index].data is None)
            aliases[g, op.outputs[0]] = x
        elif folded and folded.operators:
            dropped.update((g, other.outputs[0]) for other in folded.operators)
            op = _folded_product(draft, op, folded, biases)
        draft.operators.append(op)  # pruning later removes the folded operators

    return rewritten(file, rewrite)


def _can_fold_into(op: FileOperator, graph: FileGraph) -> bool:
    if op.kind not in PRODUCTS or table_of(op).fusedActivationFunction:
        return False
    constants = [graph.tensors[index] for index in (op.inputs[1], bias_of(op)) if index >= 0]
    return all(t.data is not None and t.type == "float32" and t.data.size for t in constants)


def _foldable_chain(constants: Constants, g: int, product: FileOperator) -> _Folded:
    """Returns the chain of constant ADDs and MULs after a product that can be folded into it.

    The chain continues while each result has a single reader, and may pass through operators that
    only rearrange elements, such as TRANSPOSE. A MUL would change the weights, so it ends the chain
    if another operator shares them.
    """
    graph = constants.file.graphs[g]
    (index,) = product.outputs
    shape = graph.tensors[index].shape
    is_shared = len(graph.readers[product.inputs[1]]) > 1
    # Each element is labelled with its channel, and the labels go through every rearrangement.
    channels = np.broadcast_to(np.arange(shape[-1], dtype=np.float32), shape)
    found = _Folded(np.ones(shape[-1]), np.zeros(shape[-1]), [])
    moves = list[FileOperator]()  # the rearrangements that `channels` has yet to go through
    while index not in graph.outputs and len(graph.readers.get(index, ())) == 1:
        ((op, position),) = graph.readers[index]
        if moved(op, graph) == [index] and len(op.outputs) == 1:
            moves.append(op)
        elif op.kind == "ADD" or (op.kind == "MUL" and not is_shared):
            data = graph.tensors[op.inputs[1 - position]].data
            result = graph.tensors[op.outputs[0]]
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
    """Returns the constant's value for each channel, or None if it varies within a channel."""
    if channels.shape != result.shape or not np.isfinite(data).all() or not math.prod(result.shape):
        return None
    where = channels.astype(int)
    spread = np.broadcast_to(data, result.shape)
    values = np.zeros(count)
    values[where] = spread
    return values if np.array_equal(values[where], spread) else None


def _folded_product(
    draft: Draft, op: FileOperator, folded: _Folded, biases: dict[tuple[int, int, bytes], int]
) -> FileOperator:
    """Returns the product with the gain folded into its weights, and the offset into its bias.

    `biases` lets the time steps of an unrolled model share one bias, as they share their weights.
    """
    inputs = list(op.inputs[: bias_position(op)])
    weights = draft.tensors[op.inputs[1]]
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
