"""Making and reading an operator's options, which the schema holds in a table for each kind."""

from typing import Any

from nnjax.tflite._format.graph import FileOperator
from nnjax.tflite._format.schema import SchemaObject, field_name, schema

ACTIVATIONS = "identity", "relu", "relu1", "relu6", "tanh", "sign_bit"  # in the order of the schema

# The names of the option classes that do not follow from the kind in the usual way, in which
# FULLY_CONNECTED has `FullyConnectedOptionsT`.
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
# For each operator that calls subgraphs, the options that hold their indices.
CALLED = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "CALL_ONCE": ("initSubgraphIndex",),
}


def _class_of(kind: str) -> Any:
    """Returns the schema's class for the options of this kind of operator, or None."""
    return getattr(schema(), f"{_NAMES.get(kind, kind.title().replace('_', ''))}OptionsT", None)


def table(kind: str, **fields: Any) -> SchemaObject:
    """Returns a new table of options from `fields` in snake case, or None if none is needed."""
    cls = _class_of(kind)
    if not fields and (cls is None or kind in ("CAST", "RESHAPE") or not vars(cls())):
        return None
    return cls(**{field_name(name): value for name, value in fields.items()})


def table_of(op: FileOperator) -> SchemaObject:
    """Returns the operator's table of options, or the defaults if the file leaves it out."""
    cls = _class_of(op.kind)
    return op.options if cls is None or isinstance(op.options, cls) else cls()


def called(op: FileOperator) -> list[int]:
    """Returns the indices of the subgraphs that the operator calls, in the order of `CALLED`."""
    return [getattr(table_of(op), field) for field in CALLED.get(op.kind, ())]
