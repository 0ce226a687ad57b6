"""Tracks elements through operators that only rearrange them, such as RESHAPE and SLICE.

Each element gets a number as its label, and the operator is run on the labels.
"""

import numpy as np

from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._load.constants import Constants

_KINDS = set(
    """CONCATENATION DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER PACK RESHAPE REVERSE_V2 SLICE SPLIT
    SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)


def moved(op: FileOperator, graph: FileGraph) -> list[int]:
    """Returns the float inputs of an operator that rearranges elements in a fixed pattern.

    The list is empty for any other operator, such as one with computed indices or open axes.
    """
    tensors = {index: graph.tensors[index] for index in op.inputs if index >= 0}
    if op.kind not in _KINDS or any(graph.tensors[i].open_axes for i in (*tensors, *op.outputs)):
        return []
    is_fixed = all(t.type == "float32" or t.data is not None for t in tensors.values())
    return [index for index, t in tensors.items() if is_fixed and t.type == "float32"]


def rearranged(
    constants: Constants, g: int, op: FileOperator, labels: dict[int, np.ndarray]
) -> list[np.ndarray]:
    """Returns the labels of the operator's outputs, given those of its `moved` inputs.

    Labels are float32, so they are exact only up to 2**24.
    """
    tensors = constants.file.graphs[g].tensors
    inputs = [labels.get(index, tensors[index].data) for index in op.inputs]
    return list(map(np.asarray, constants.call(g, op, inputs)))
