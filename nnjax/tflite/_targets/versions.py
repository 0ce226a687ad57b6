"""The version that an operator needs, so that an older runtime refuses what it would get wrong.

Most of the numbers are in the operators' records. The cases here have conditions that a record's
fields cannot express. All follow LiteRT's `op_version.cc`.
"""

from collections.abc import Iterator

from nnjax.tflite._format.graph import FileGraph, FileOperator, FileTensor
from nnjax.tflite._format.options import table_of
from nnjax.tflite._targets.operators import record_of


def version(op: FileOperator, graph: FileGraph) -> int:
    inputs = [graph.tensors[i] for i in op.inputs if i >= 0]
    if not inputs or not op.outputs:
        return 1
    return max(_needs(op, inputs, graph.tensors[op.outputs[0]]))


def _needs(op: FileOperator, inputs: list[FileTensor], output: FileTensor) -> Iterator[int]:
    """Yields a version for each feature that this use of the operator has."""
    record, table = record_of(op.kind), table_of(op)
    main = inputs[record.main_input]
    by_channel = any(t.quantization and t.quantization.axis is not None for t in (*inputs, output))
    yield record.first_version
    yield record.type_versions.get(main.type, 1)
    yield from (n for field, n in record.option_versions.items() if getattr(table, field))
    if max(len(t.shape) for t in inputs) > 4:
        yield record.high_rank_version
        yield record.high_rank_broadcast_version if main.shape != inputs[-1].shape else 1
    if (hybrid := record.hybrid_versions) and main.type == "float32" and inputs[1].type == "int8":
        is_asymmetric = getattr(table, "asymmetricQuantizeInputs", False)
        yield hybrid.asymmetric if is_asymmetric else hybrid.plain
        yield hybrid.per_channel if by_channel else 1
    match op.kind:
        case "CAST" if output.type == "int8":
            yield 3
        case "CONV_2D" if main.shape[3] != inputs[1].shape[3]:
            yield 6
        case "DEPTHWISE_CONV_2D" if table.dilationHFactor * table.dilationWFactor > 1:
            yield 2
        case "DEQUANTIZE" if by_channel:
            yield 5
        case "DYNAMIC_UPDATE_SLICE" if inputs[2].type == "int64":
            yield 2
        case "EMBEDDING_LOOKUP" if by_channel:
            yield 4
        case "FULLY_CONNECTED" if len(op.inputs) == 2:
            yield 6
        case "MUL" if main.quantization and inputs[1].quantization and output.quantization:
            product = main.quantization.scale * inputs[1].quantization.scale
            yield 3 if product >= output.quantization.scale else 1
        case "QUANTIZE":
            yield 3 if by_channel else 2 if output.type == "int16" else 1
        case "TRANSPOSE_CONV":
            yield 3 if len(inputs) == 4 else 2 if inputs[1].type == "int8" else 1
