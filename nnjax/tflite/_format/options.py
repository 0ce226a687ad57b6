"""The table of options that each kind of operator has."""

from typing import Any

from nnjax.tflite._format.graph import FileOperator
from nnjax.tflite._format.schema import field_name, schema

ACTIVATIONS = "identity", "relu", "relu1", "relu6", "tanh", "sign_bit"  # by code

# The others are named after their operators.
_NAMES = {
    **{kind: kind for kind in ("RNN", "LSTM", "SVDF")},
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "BIDIRECTIONAL_SEQUENCE_RNN": "BidirectionalSequenceRNN",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTM",
    "BATCH_MATMUL": "BatchMatMul",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"), "Reducer"),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}
# The fields that are the indices of subgraphs.
CALLED = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "CALL_ONCE": ("initSubgraphIndex",),
}


def _class_of(kind: str) -> Any:
    return getattr(schema(), f"{_NAMES.get(kind, kind.title().replace('_', ''))}OptionsT", None)


def table(kind: str, **fields: Any) -> Any:
    """A new table, from fields in snake case. None for an operator that needs none."""
    cls = _class_of(kind)
    if not fields and (cls is None or kind in ("CAST", "RESHAPE") or not vars(cls())):
        return None
    return cls(**{field_name(name): value for name, value in fields.items()})


def table_of(op: FileOperator) -> Any:
    """A file may leave out a table that holds only defaults."""
    cls = _class_of(op.kind)
    return op.options if cls is None or isinstance(op.options, cls) else cls()


def called(op: FileOperator) -> list[int]:
    return [getattr(table_of(op), field) for field in CALLED.get(op.kind, ())]
