"""Finds the sums of squares under a root or a logarithm: magnitudes, norms and log powers."""

from collections.abc import Mapping, Sequence

from nnjax.tflite._format.graph import FileOperator, FileTensor

FUNCTIONS = "LOG", "RSQRT", "SQRT"
FINER = 128  # the largest ratio between successive scales at which `powers` computes such a sum
REARRANGING = set(
    "EXPAND_DIMS GATHER RESHAPE SLICE SQUEEZE STRIDED_SLICE TRANSPOSE".split()  # noqa: SIM905
)
_OF_ONE_INPUT = {*REARRANGING, "MEAN", "QUANTIZE", "RELU", "SUM"}
_MOST_OPERATORS = 32


def is_square(op: FileOperator) -> bool:
    return op.kind == "MUL" and op.inputs[0] == op.inputs[1]


def terms(op: FileOperator, tensors: Sequence[FileTensor]) -> list[int] | None:
    """Returns the computed inputs of an operator that can be part of a sum of squares, or None.

    Such an operator only rearranges or adds its inputs, or combines them with constants that are
    not negative.
    """
    computed = [i for i in op.inputs if i >= 0 and tensors[i].data is None]
    constants = [data for i in op.inputs if i >= 0 and (data := tensors[i].data) is not None]
    if op.kind in _OF_ONE_INPUT:
        return [op.inputs[0]] if op.inputs[0] in computed else None
    is_weighted = op.kind in ("FULLY_CONNECTED", "MAXIMUM", "MUL") and len(computed) == 1
    if (is_weighted or op.kind == "ADD") and all((data >= 0).all() for data in constants):
        return computed
    return None


def chain(
    tensors: Sequence[FileTensor], writers: Mapping[int, FileOperator], index: int
) -> list[FileOperator]:
    """Returns the operators from the squares to the tensor `index`, in running order.

    The list is empty if the tensor is not a sum of squares, or if the chain is too long.
    """
    found: list[FileOperator] = []
    pending = [index]
    while pending:
        op = writers.get(pending.pop(0))
        if op is None or len(found) == _MOST_OPERATORS:
            return []
        if (inputs := [] if is_square(op) else terms(op, tensors)) is None:
            return []
        found.append(op)
        pending += inputs
    # An operator that is met twice must come before both of its readers.
    return list({op.outputs: op for op in reversed(found)}.values())
