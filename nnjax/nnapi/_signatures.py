"""The operands of each operation, and how they map onto the graph's operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnjax._graph.graph import Operation, Read
from nnjax._graph.operators import OPERATORS
from nnjax.nnapi import _adapters
from nnjax.nnapi._codes import OperandCode as Type
from nnjax.nnapi._codes import OperationCode, bad_data


class Slot(NamedTuple):
    """An operand's place. One with a name becomes the option of that name."""

    # Its type, or a function from the type of input 0 to its type.
    type: Type | Callable[[Type], Type]
    name: str | None = None
    convert: Callable[[Any], Any] | None = None


class Signature(NamedTuple):
    types: tuple[Type, ...]  # of input 0
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    input_counts: tuple[int, ...] = ()  # where trailing operands may be left off
    output_counts: tuple[int, ...] = ()
    adapter: Callable[..., Any] | None = None  # where the graph's operator will not do as it is


def _among(choices: dict[int, Any]) -> Callable[[int], Any]:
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

T = Slot(lambda main: main)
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
    "ADD": Signature(
        NUMBERS, [T, T, FUSED], [T], adapter=functools.partial(_adapters.binary, "ADD")
    ),
}


def operation(
    name: str,
    code: OperationCode,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    type_of: Callable[[int], Type],
) -> Operation:
    """Checks the operands' counts and types, and returns the graph's operation."""
    signature = SIGNATURES[code.name]
    sides = [
        ("input", inputs, signature.inputs, signature.input_counts),
        ("output", outputs, signature.outputs, signature.output_counts),
    ]
    for side, indices, slots, counts in sides:
        if len(indices) not in (counts := counts or (len(slots),)):
            needed = " or ".join(map(str, counts))
            raise bad_data(f"{name} has {len(indices)} {side}s, but must have {needed}.")

    def check(side: str, position: int, index: int, allowed: Sequence[Type]) -> None:
        if type_of(index) not in allowed:
            raise bad_data(
                f"{name}: {side} {position} (operand {index}) is a {type_of(index).name}, "
                f"but must be a {' or '.join(kind.name for kind in allowed)}."
            )

    check("input", 0, inputs[0], signature.types)
    main = type_of(inputs[0])
    for side, indices, slots, _ in sides:
        for position, (index, slot) in enumerate(zip(indices, slots, strict=False)):
            check(side, position, index, [slot.type(main) if callable(slot.type) else slot.type])

    filled = list(zip(inputs, signature.inputs, strict=False))
    positions = tuple(i for i, (_, slot) in enumerate(filled) if slot.name is None)
    return Operation(
        name=name,
        operator=signature.adapter or OPERATORS[code.name],
        inputs=tuple(inputs[i] for i in positions),
        outputs=outputs,
        options=tuple((slot.name, Read(i, slot.convert)) for i, slot in filled if slot.name),
        positions=positions,
    )
