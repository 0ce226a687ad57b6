"""The operands of each operation, and how they map onto the graph's operators."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nnjax.nnapi import _adapters
from nnjax.nnapi._adapters import plain
from nnjax.nnapi._codes import OperandCode as Type
from nnjax.nnapi._operands import PER_CHANNEL
from nnjax.nnapi._slots import Signature, Slot


def _among(choices: Mapping[int, object]) -> Callable[[int], object]:
    def convert(value: int) -> Any:
        if value not in choices:
            raise ValueError(f"is {value}, but must be one of {list(choices)}.")
        return choices[value]

    return convert


def _not_negative(value: float) -> float:
    if not value >= 0:
        raise ValueError(f"is {value}, but must not be negative.")
    return value


def _positive(value: float) -> float:
    if not value > 0:
        raise ValueError(f"is {value}, but must be positive.")
    return value


def _float(main: Type) -> Type:
    return Type.FLOAT16 if main == Type.TENSOR_FLOAT16 else Type.FLOAT32


FLOATS = Type.TENSOR_FLOAT32, Type.TENSOR_FLOAT16
QUANT8 = Type.TENSOR_QUANT8_ASYMM, Type.TENSOR_QUANT8_ASYMM_SIGNED
NUMBERS = *FLOATS, *QUANT8, Type.TENSOR_INT32

T = Slot(lambda main: main)  # a tensor of the same type as the main input
INTS, SYMM8, SYMM16 = map(
    Slot, (Type.TENSOR_INT32, Type.TENSOR_QUANT8_SYMM, Type.TENSOR_QUANT16_SYMM)
)

_FUSED = {0: "identity", 1: "relu", 2: "relu1", 3: "relu6"}
FUSED = Slot(Type.INT32, "activation", _among(_FUSED))
ACTIVATION = Slot(Type.INT32, "activation", _among(_FUSED | {4: "tanh", 6: "sigmoid"}))
CLIPS = [Slot(_float, name, _not_negative) for name in ("cell_clip", "proj_clip")]
TIME_MAJOR, MERGE = Slot(Type.BOOL, "time_major"), Slot(Type.BOOL, "merge_outputs")

SIGNATURES = {
    "RNN": Signature(FLOATS, [T] * 5 + [ACTIVATION], [T, T], adapter=_adapters.rnn),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Signature(
        FLOATS,
        [T] * 5 + [ACTIVATION, Slot(Type.INT32, "time_major", _among({0: False, 1: True}))],
        [T, T],
        output_counts=(1, 2),
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Signature(
        FLOATS,
        [T] * 12 + [ACTIVATION, TIME_MAJOR, MERGE],
        [T] * 4,
        output_counts=(1, 2, 3, 4),
        adapter=functools.partial(_adapters.bidirectional, "BIDIRECTIONAL_SEQUENCE_RNN", 2),
    ),
    "SVDF": Signature(
        FLOATS,
        [T] * 5 + [Slot(Type.INT32, "rank", _positive), ACTIVATION],
        [T, T],
        adapter=_adapters.svdf,
    ),
    "LSTM": Signature(
        FLOATS, [T] * 20 + [ACTIVATION, *CLIPS] + [T] * 4, [T] * 4, (23, 27), adapter=_adapters.lstm
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        FLOATS, [T] * 20 + [ACTIVATION, *CLIPS, TIME_MAJOR] + [T] * 4, [T] * 3, output_counts=(1, 3)
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        FLOATS,
        [T] * 48 + [ACTIVATION, *CLIPS, MERGE, TIME_MAJOR] + [T] * 8,
        [T] * 6,
        output_counts=(1, 2, 5, 6),
        adapter=functools.partial(_adapters.bidirectional, "BIDIRECTIONAL_SEQUENCE_LSTM", 4),
    ),
    "QUANTIZED_16BIT_LSTM": Signature(
        (Type.TENSOR_QUANT8_ASYMM,),
        [T] * 9 + [INTS] * 4 + [SYMM16, T],
        [SYMM16, T],
        adapter=_adapters.uint8_lstm,
    ),
    "QUANTIZED_LSTM": Signature(
        (Type.TENSOR_QUANT8_ASYMM_SIGNED,),
        [
            *[T, *[SYMM8] * 8, *[SYMM16] * 3, *[INTS] * 4, SYMM8, INTS, T, *[SYMM16] * 5, *CLIPS],
            *(Slot(Type.FLOAT32, f"{gate}_scale") for gate in "ifgo"),
            Slot(Type.INT32, "hidden_zero_point"),
            Slot(Type.FLOAT32, "hidden_scale", _positive),
        ],
        [T, SYMM16, T],
        adapter=_adapters.int8_lstm,
    ),
    "TOPK_V2": Signature(
        NUMBERS, [T, Slot(Type.INT32, "k", _positive)], [T, INTS], adapter=_adapters.top_k
    ),
}

BOOLS, MASK = (Type.TENSOR_BOOL8,), Slot(Type.TENSOR_BOOL8)
REALS, AXIS, BETA = (*FLOATS, *QUANT8), Slot(Type.INT32, "axis"), Slot(_float, "beta", _positive)
CASTS = *FLOATS, Type.TENSOR_INT32, Type.TENSOR_QUANT8_ASYMM
TENSORS = tuple(kind for kind in Type if kind.name.startswith("TENSOR"))


def _ints(name: str, optional: bool = False) -> Slot:
    return Slot(Type.TENSOR_INT32, name, optional=optional)


def _add(
    names: str, types: tuple[Type, ...], inputs: list[Slot], output: Slot = T, **options: Any
) -> None:
    """Adds a signature for each of the space-separated `names`. `options` go to `plain`.

    An entry "NAME:OTHER" means that the graph's operator for NAME is called OTHER.
    """
    for name, _, other in (entry.partition(":") for entry in names.split()):
        SIGNATURES[name] = Signature(
            types, inputs, [output], adapter=plain(other or name, **options)
        )


for _name, _types in {"ADD": NUMBERS, "SUB": NUMBERS, "MUL": NUMBERS, "DIV": CASTS[:3]}.items():
    SIGNATURES[_name] = Signature(
        _types, [T, T, FUSED], [T], adapter=functools.partial(_adapters.binary, _name)
    )
_add("LOGISTIC TANH RELU RELU1:RELU_N1_TO_1 RELU6", REALS, [T], max_rank=4)
_add("EXP FLOOR LOG SIN SQRT", FLOATS, [T])
_add("ABS NEG", CASTS[:3], [T])
_add("HARD_SWISH RSQRT", REALS, [T])
_add("MAXIMUM MINIMUM", NUMBERS, [T, T])
_add("POW", FLOATS, [T, T])
_add("PRELU", REALS, [T, T])
_add("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", (*NUMBERS, *BOOLS), [T, T], MASK)
_add("LOGICAL_AND LOGICAL_OR", BOOLS, [T, T])
_add("LOGICAL_NOT", BOOLS, [T])
_add("ARGMAX:ARG_MAX ARGMIN:ARG_MIN", NUMBERS, [T, AXIS], INTS)
_add("LOG_SOFTMAX", FLOATS, [T, BETA, AXIS])
_add("MEAN", REALS, [T, _ints("axes"), Slot(Type.INT32, "keep_dims", lambda n: n > 0)], max_rank=4)
for _names, _types in {
    "REDUCE_ALL REDUCE_ANY": BOOLS,
    "REDUCE_MAX REDUCE_MIN": REALS,
    "REDUCE_PROD REDUCE_SUM:SUM": FLOATS,
}.items():
    _add(_names, _types, [T, _ints("axes"), Slot(Type.BOOL, "keep_dims")], max_rank=4)
_add("QUANTIZE", FLOATS, [T], Slot(QUANT8))
_add("DEQUANTIZE", (*QUANT8, Type.TENSOR_QUANT8_SYMM, PER_CHANNEL), [T], Slot(FLOATS), max_rank=4)
_bias = Slot(lambda main: main if main in FLOATS else Type.TENSOR_INT32)
_add("EXPAND_DIMS", NUMBERS, [T, AXIS], moves=True)
_add("GATHER", NUMBERS, [T, AXIS, INTS], moves=True)
_add("PAD", REALS, [T, _ints("paddings")], max_rank=4, moves=True)
_add("RESHAPE", NUMBERS, [T, _ints("shape")], max_rank=4, moves=True)
_add("SQUEEZE", REALS, [T, _ints("axes", optional=True)], max_rank=4, moves=True)
_add("TILE", NUMBERS, [T, _ints("multiples")], moves=True)
_add("TRANSPOSE", REALS, [T, _ints("order", optional=True)], max_rank=4, moves=True)
_masks = [Slot(Type.INT32, f"{name}_mask") for name in ("begin", "end", "shrink_axis")]
SIGNATURES |= {
    "CAST": Signature(
        TENSORS, [T], [Slot(lambda main: CASTS if main in CASTS else main)], adapter=_adapters.cast
    ),
    "CONCATENATION": Signature(
        REALS, [T, AXIS], [T], repeats="input", adapter=plain("CONCATENATION", max_rank=4)
    ),
    "EMBEDDING_LOOKUP": Signature(
        NUMBERS, [INTS, T], [T], main=1, adapter=plain("EMBEDDING_LOOKUP", moves=True)
    ),
    "FULLY_CONNECTED": Signature(
        REALS, [T, T, _bias, FUSED], [T], adapter=_adapters.fully_connected
    ),
    "SELECT": Signature(NUMBERS, [MASK, T, T], [T], main=1, adapter=plain("SELECT_V2")),
    "SLICE": Signature(NUMBERS, [T, _ints("begin"), _ints("size")], [T], adapter=_adapters.slice_),
    "SOFTMAX": Signature(REALS, [T, BETA, AXIS], [T], (2, 3), adapter=plain("SOFTMAX", max_rank=4)),
    "SPLIT": Signature(
        NUMBERS,
        [T, AXIS, Slot(Type.INT32, "count")],
        [T],
        repeats="output",
        adapter=_adapters.split,
    ),
    "STRIDED_SLICE": Signature(
        REALS,
        [T, *map(_ints, ("begin", "end", "strides")), *_masks],
        [T],
        adapter=_adapters.strided_slice,
    ),
}
