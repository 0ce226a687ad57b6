"""Following elements through the operators that only put them in other places."""

import numpy as np

from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._load.constants import Constants

_KINDS = set(
    """CONCATENATION DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER PACK RESHAPE REVERSE_V2 SLICE SPLIT
    SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)


def moved(op: FileOperator, graph: FileGraph) -> list[int]:
    """The float inputs whose elements an operator puts in places that never change, if any."""
    tensors = {index: graph.tensors[index] for index in op.inputs if index >= 0}
    if op.kind not in _KINDS or any(graph.tensors[i].open_axes for i in (*tensors, *op.outputs)):
        return []
    is_fixed = all(t.type == "float32" or t.data is not None for t in tensors.values())
    return [index for index, t in tensors.items() if is_fixed and t.type == "float32"]


def rearranged(
    constants: Constants, g: int, op: FileOperator, labels: dict[int, np.ndarray]
) -> list[np.ndarray]:
    """Runs the operator on labels for the elements of its `moved` inputs.

    The labels are float32, so there can be 2**24 of them.
    """
    tensors = constants.file.graphs[g].tensors
    inputs = [labels.get(index, tensors[index].data) for index in op.inputs]
    return list(map(np.asarray, constants.call(g, op, inputs)))
