"""One record for each of TFLite's operators: its types on Micro, its versions and its integer form.

The records hold plain facts. A rule that must look at an operator's tensors is a function, in
`micro.py`, `vendors.py` or `versions.py`. How nnjax itself runs an operator is in
`_load/operators.py`.
"""

from nnjax.tflite._format.graph import FileGraph, FileOperator
from nnjax.tflite._targets.operators import arrays, control, element_wise, layers, reductions
from nnjax.tflite._targets.operators.record import Record

RECORDS = {
    **arrays.RECORDS,
    **control.RECORDS,
    **element_wise.RECORDS,
    **layers.RECORDS,
    **reductions.RECORDS,
}

MOVING = {kind for kind, record in RECORDS.items() if record.role == "moves"}
COMPARISONS = {kind for kind, record in RECORDS.items() if record.role == "compares"}
STRUCTURAL = {kind for kind, record in RECORDS.items() if record.role == "wires"}
# The dense layer and the convolutions, each with the channel axis of its weights.
PRODUCTS = {kind: r.channel_axis for kind, r in RECORDS.items() if r.channel_axis is not None}

_UNKNOWN = Record()


def record_of(kind: str) -> Record:
    """Returns the operator's record, or the default record if nnjax does not know the kind."""
    return RECORDS.get(kind, _UNKNOWN)


def main_input(op: FileOperator) -> int:
    """Returns the position of the input whose type decides which kernel a runtime uses."""
    return record_of(op.kind).main_input


def main_type(op: FileOperator, graph: FileGraph) -> str:
    """Returns the type of the main input. If a file omits that input, another tensor stands in."""
    indices = (*op.inputs, *op.outputs)
    return next(graph.tensors[i].type for i in (*indices[main_input(op) :], *indices) if i >= 0)


def bias_position(op: FileOperator) -> int:
    """Returns the position of the bias among the inputs of a dense layer or a convolution."""
    position = record_of(op.kind).bias_input
    assert position is not None, op.kind
    return position


def bias_of(op: FileOperator) -> int:
    """Returns the index of the bias's tensor, or -1 if the bias is omitted."""
    return next(iter(op.inputs[bias_position(op) :]), -1)


def bias_type(op: FileOperator, graph: FileGraph) -> str | None:
    return graph.tensors[index].type if (index := bias_of(op)) >= 0 else None
