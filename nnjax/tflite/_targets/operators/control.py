"""The records of the operators for control flow and variables."""

from nnjax.tflite._targets.operators.record import Record

RECORDS = {
    "ASSIGN_VARIABLE": Record(role="wires", micro_types=(), releases={1: "2.6"}),
    "CALL_ONCE": Record(role="wires", micro_types=(), releases={1: "2.5"}),
    "IF": Record(role="wires", micro_types=(), releases={1: "1.15"}),
    "READ_VARIABLE": Record(role="wires", micro_types=(), releases={1: "2.6"}),
    "VAR_HANDLE": Record(role="wires", micro_types=(), releases={1: "2.6"}),
    "WHILE": Record(role="wires", micro_types=(), releases={1: "1.15"}),
}
