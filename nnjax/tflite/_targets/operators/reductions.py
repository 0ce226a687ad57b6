"""The records of the operators that work along an axis, such as SUM, SOFTMAX and TOPK_V2."""

from nnjax._graph.graph import Quantization
from nnjax.tflite._targets.operators.record import Record

RECORDS = {
    "ARG_MAX": Record(
        micro_types=("float32", "int8"),
        integer_types=("int8",),
        shares_scale=True,
        type_versions={"int8": 2, "bool": 3},
        releases={3: "2.9"},
    ),
    "ARG_MIN": Record(
        micro_types=("float32", "int8"),
        integer_types=("int8",),
        shares_scale=True,
        type_versions={"int8": 2, "bool": 3},
        releases={3: "2.9"},
    ),
    "CUMSUM": Record(micro_types=("float32",), releases={1: "2.4"}),
    "L2_NORMALIZATION": Record(
        micro_types=("float32", "int8"),
        micro_max_rank=4,
        integer_types=("int8",),
        fixed_output={"int8": Quantization(2**-7)},
        type_versions={"int8": 2},
    ),
    "LOG_SOFTMAX": Record(
        micro_types=("float32", "int8"),
        integer_types=("int8",),
        fixed_output={"int8": Quantization(2**-4, 127)},
        type_versions={"int8": 2},
    ),
    "MEAN": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.4"},
    ),
    "REDUCE_ALL": Record(micro_types=("bool",), releases={1: "2.6"}),
    "REDUCE_ANY": Record(),
    "REDUCE_MAX": Record(
        role="moves",
        micro_types=("float32", "int8"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.5"},
    ),
    "REDUCE_MIN": Record(
        role="moves",
        micro_types=("float32", "int8"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.5"},
    ),
    "REDUCE_PROD": Record(type_versions={"int8": 2, "int16": 2}, releases={2: "2.6"}),
    "SOFTMAX": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        fixed_output={"int8": Quantization(2**-8, -128), "int16": Quantization(2**-15)},
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.3", 4: "2.23"},
    ),
    "SUM": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2},
        releases={2: "1.15"},
    ),
    "TOPK_V2": Record(
        integer_types=("int8", "int16"),
        shares_scale=True,
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.13"},
    ),
}
