"""The records of the element-wise operators."""

from nnjax._graph.graph import Quantization
from nnjax.tflite._targets.operators.record import Record

RECORDS = {
    "ABS": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "uint8": 2, "int16": 3, "int32": 5},
        releases={2: "2.4", 3: "2.5", 4: "2.6", 5: "2.12"},
    ),
    "ADD": Record(
        micro_types=("float32", "int8", "int16", "int32"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3, "int64": 4},
        releases={3: "2.4", 4: "2.6", 5: "2.13", 6: "2.23"},
    ),
    "ADD_N": Record(micro_types=("float32",)),
    "CEIL": Record(micro_types=("float32",)),
    "COS": Record(micro_types=("float32",), releases={2: "2.23"}),
    "DEQUANTIZE": Record(
        micro_types=("int8", "uint8", "int16"),
        type_versions={"float16": 3, "int8": 2, "int16": 3},
        releases={3: "1.15", 4: "2.2", 5: "2.7", 6: "2.18", 7: "2.21", 8: "2.22", 9: "2.23"},
    ),
    "DIV": Record(
        micro_types=("float32", "int8", "int32"), high_rank_broadcast_version=2, releases={2: "2.3"}
    ),
    "ELU": Record(micro_types=("float32", "int8"), integer_types=("int8",)),
    "EQUAL": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64", "bool"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 5},
        releases={3: "2.3", 4: "2.13", 5: "2.21"},
    ),
    "EXP": Record(
        micro_types=("float32",),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 2},
        releases={2: "2.12"},
    ),
    "FLOOR": Record(micro_types=("float32",)),
    "FLOOR_DIV": Record(
        micro_types=("float32",),
        type_versions={"float32": 2, "int8": 3, "int16": 3},
        releases={3: "2.13"},
    ),
    "FLOOR_MOD": Record(
        micro_types=("float32",), type_versions={"int8": 2, "int16": 2}, releases={2: "2.13"}
    ),
    "GELU": Record(
        integer_types=("int8",),
        type_versions={"int8": 2, "uint8": 2},
        releases={1: "2.9", 3: "2.23"},
    ),
    "GREATER": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2},
    ),
    "GREATER_EQUAL": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.13"},
    ),
    "HARD_SWISH": Record(
        micro_types=("float32", "int8"), integer_types=("int8",), releases={1: "1.15"}
    ),
    "LEAKY_RELU": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int16": 2},
        releases={2: "2.3"},
    ),
    "LESS": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.13"},
    ),
    "LESS_EQUAL": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2},
    ),
    "LOG": Record(
        micro_types=("float32",),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 2},
        releases={2: "2.15"},
    ),
    "LOGICAL_AND": Record(micro_types=("bool",)),
    "LOGICAL_NOT": Record(micro_types=("bool",)),
    "LOGICAL_OR": Record(micro_types=("bool",)),
    "LOGISTIC": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        fixed_output={"int8": Quantization(2**-8, -128), "int16": Quantization(2**-15)},
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.3"},
    ),
    "MAXIMUM": Record(
        role="moves",
        micro_types=("float32", "int8", "int16", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 4},
        high_rank_broadcast_version=3,
        releases={3: "2.3"},
    ),
    "MINIMUM": Record(
        role="moves",
        micro_types=("float32", "int8", "int16", "int32", "int64"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 4},
        high_rank_broadcast_version=3,
        releases={3: "2.3"},
    ),
    "MUL": Record(
        micro_types=("float32", "int8", "int16", "int32"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 4, "int64": 5},
        releases={3: "1.15", 4: "2.3", 5: "2.6", 6: "2.11", 7: "2.13", 8: "2.23"},
    ),
    "NEG": Record(micro_types=("float32",)),
    "NOT_EQUAL": Record(
        role="compares",
        micro_types=("float32", "int8", "int32", "int64", "bool"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 4},
        releases={3: "2.3", 4: "2.21"},
    ),
    "POW": Record(),
    "PRELU": Record(micro_types=("float32", "int8"), micro_max_rank=4, integer_types=("int8",)),
    "QUANTIZE": Record(
        micro_types=("float32", "int8", "int16", "int32"), releases={2: "1.15", 3: "2.7", 4: "2.21"}
    ),
    "RELU": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "uint8": 2, "int16": 3},
        releases={2: "2.1", 3: "2.5"},
    ),
    "RELU6": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        shares_scale=True,
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.5"},
    ),
    "RELU_0_TO_1": Record(integer_types=("int8",), releases={1: "2.10"}),
    "RELU_N1_TO_1": Record(integer_types=("int8",)),
    "ROUND": Record(micro_types=("float32",)),
    "RSQRT": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={2: "2.5", 3: "2.15"},
    ),
    "SELECT": Record(
        role="moves", integer_types=("int8", "int16"), high_rank_version=3, releases={3: "2.12"}
    ),
    "SELECT_V2": Record(
        role="moves",
        main_input=1,
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        releases={1: "2.2", 2: "2.12"},
    ),
    "SIGN": Record(type_versions={"int32": 2}, releases={1: "2.11", 2: "2.12"}),
    "SIN": Record(micro_types=("float32",), releases={2: "2.23"}),
    "SQRT": Record(
        micro_types=("float32",),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 2},
        releases={2: "2.21"},
    ),
    "SQUARE": Record(micro_types=("float32",)),
    "SQUARED_DIFFERENCE": Record(
        micro_types=("float32", "int8", "int16", "int32"),
        type_versions={"int8": 2},
        releases={2: "2.5"},
    ),
    "SUB": Record(
        micro_types=("float32", "int8", "int16", "int32"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 5, "int64": 4},
        high_rank_broadcast_version=3,
        releases={3: "2.3", 4: "2.4"},
    ),
    "TANH": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        fixed_output={"int8": Quantization(2**-7), "int16": Quantization(2**-15)},
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.3"},
    ),
    "ZEROS_LIKE": Record(micro_types=("float32", "int32", "int64")),
}
