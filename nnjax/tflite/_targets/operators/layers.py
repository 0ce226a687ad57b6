"""The records of the operators with weights or windows: dense, convolutional and recurrent."""

from nnjax.tflite._targets.operators.record import ALL_TYPES, HybridVersions, Record

RECORDS = {
    "AVERAGE_POOL_2D": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        shares_scale=True,
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.3"},
    ),
    "BATCH_MATMUL": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8",),
        type_versions={"int8": 2, "int16": 3},
        hybrid_versions=HybridVersions(1, asymmetric=4, per_channel=1),
        releases={1: "2.3", 3: "2.4", 4: "2.5"},
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Record(
        hybrid_versions=HybridVersions(2, asymmetric=3, per_channel=2)
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Record(
        hybrid_versions=HybridVersions(2, asymmetric=3, per_channel=2), releases={3: "2.3"}
    ),
    "CONV_2D": Record(
        channel_axis=0,
        bias_input=2,
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 3, "int16": 4},
        hybrid_versions=HybridVersions(2, asymmetric=2, per_channel=5),
        releases={4: "2.3", 5: "2.4", 6: "2.9", 7: "2.11", 8: "2.15"},
    ),
    "DEPTHWISE_CONV_2D": Record(
        channel_axis=3,
        bias_input=2,
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 3, "int16": 5},
        hybrid_versions=HybridVersions(4, asymmetric=4, per_channel=6),
        releases={4: "2.2", 5: "2.3", 7: "2.11"},
    ),
    "FULLY_CONNECTED": Record(
        channel_axis=0,
        bias_input=2,
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 4, "int16": 7},
        option_versions={"keepNumDims": 5, "quantizedBiasType": 11},
        hybrid_versions=HybridVersions(3, asymmetric=9, per_channel=12),
        releases={
            5: "2.0",
            6: "2.1",
            7: "2.3",
            10: "2.11",
            11: "2.15",
            12: "2.17",
            13: "2.18",
            14: "2.21",
        },
    ),
    "L2_POOL_2D": Record(micro_types=ALL_TYPES),
    "LSTM": Record(
        option_versions={"kernelType": 2},
        hybrid_versions=HybridVersions(3, asymmetric=4, per_channel=3),
        releases={4: "2.3"},
    ),
    "MAX_POOL_2D": Record(
        role="moves",
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int8": 2, "int16": 3},
        releases={3: "2.3"},
    ),
    "RESIZE_BILINEAR": Record(micro_types=ALL_TYPES),
    "RESIZE_NEAREST_NEIGHBOR": Record(micro_types=ALL_TYPES),
    "RNN": Record(
        hybrid_versions=HybridVersions(2, asymmetric=3, per_channel=2), releases={3: "2.3"}
    ),
    "SVDF": Record(
        micro_types=("float32", "int8"),
        integer_types=("int8",),
        type_versions={"int8": 3},
        hybrid_versions=HybridVersions(2, asymmetric=4, per_channel=2),
        releases={3: "2.2", 4: "2.3"},
    ),
    "TRANSPOSE_CONV": Record(
        main_input=2,
        channel_axis=0,
        bias_input=3,
        micro_types=("float32", "int8", "int16"),
        micro_constant_inputs=(0,),
        integer_types=("int8", "int16"),
        option_versions={"fusedActivationFunction": 4, "quantizedBiasType": 5},
        releases={2: "2.2", 3: "2.3", 4: "2.13", 5: "2.15"},
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Record(
        micro_types=("float32", "int8", "int16"),
        integer_types=("int8", "int16"),
        type_versions={"int16": 5},
        option_versions={"diagonalRecurrentTensors": 4},
        hybrid_versions=HybridVersions(2, asymmetric=3, per_channel=2),
        releases={3: "2.3", 4: "2.12"},
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Record(
        hybrid_versions=HybridVersions(2, asymmetric=3, per_channel=2), releases={3: "2.3"}
    ),
}
