"""NNAPI's enums, without their `ANEURALNETWORKS_` prefix, and `NNAPIError`."""

import enum
from typing import Any, TypeVar

from nnjax._base import checks

E = TypeVar("E", bound=enum.IntEnum)


class ResultCode(enum.IntEnum):
    """The status that a call to NNAPI returns. `NNAPIError.code` is one of these."""

    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    INCOMPLETE = 2
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    OP_FAILED = 5
    BAD_STATE = 6
    UNMAPPABLE = 7
    OUTPUT_INSUFFICIENT_SIZE = 8


class OperandCode(enum.IntEnum):
    """The type of an operand."""

    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14
    MODEL = 15


class OperationCode(enum.IntEnum):
    """The operations that nnjax runs."""

    ADD = 0
    CONCATENATION = 2
    DEQUANTIZE = 6
    EMBEDDING_LOOKUP = 7
    FLOOR = 8
    FULLY_CONNECTED = 9
    LOGISTIC = 14
    LSTM = 16
    MUL = 18
    RELU = 19
    RELU1 = 20
    RELU6 = 21
    RESHAPE = 22
    RNN = 24
    SOFTMAX = 25
    SVDF = 27
    TANH = 28
    DIV = 30
    MEAN = 31
    PAD = 32
    SQUEEZE = 34
    STRIDED_SLICE = 35
    SUB = 36
    TRANSPOSE = 37
    ABS = 38
    ARGMAX = 39
    ARGMIN = 40
    BIDIRECTIONAL_SEQUENCE_LSTM = 42
    BIDIRECTIONAL_SEQUENCE_RNN = 43
    CAST = 45
    EQUAL = 48
    EXP = 49
    EXPAND_DIMS = 50
    GATHER = 51
    GREATER = 53
    GREATER_EQUAL = 54
    LESS = 58
    LESS_EQUAL = 59
    LOG = 60
    LOGICAL_AND = 61
    LOGICAL_NOT = 62
    LOGICAL_OR = 63
    LOG_SOFTMAX = 64
    MAXIMUM = 65
    MINIMUM = 66
    NEG = 67
    NOT_EQUAL = 68
    POW = 70
    PRELU = 71
    QUANTIZE = 72
    QUANTIZED_16BIT_LSTM = 73
    REDUCE_ALL = 75
    REDUCE_ANY = 76
    REDUCE_MAX = 77
    REDUCE_MIN = 78
    REDUCE_PROD = 79
    REDUCE_SUM = 80
    RSQRT = 83
    SELECT = 84
    SIN = 85
    SLICE = 86
    SPLIT = 87
    SQRT = 88
    TILE = 89
    TOPK_V2 = 90
    UNIDIRECTIONAL_SEQUENCE_LSTM = 92
    UNIDIRECTIONAL_SEQUENCE_RNN = 93
    QUANTIZED_LSTM = 95
    HARD_SWISH = 99


class FuseCode(enum.IntEnum):
    """A fused activation. The recurrent operations also take 4 for tanh and 6 for sigmoid."""

    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3


class NNAPIError(Exception):
    """Raised where NNAPI's C API would return an error code.

    Attributes:
        code: The `ResultCode` that NNAPI would return.
    """

    def __init__(self, code: ResultCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return f"{self.code.name}: {self.args[1]}"


def bad_data(message: str) -> NNAPIError:
    return NNAPIError(ResultCode.BAD_DATA, message)


def bad_state(message: str) -> NNAPIError:
    return NNAPIError(ResultCode.BAD_STATE, message)


def member(codes: type[E], value: Any) -> E:
    """Returns the member of `codes` for `value`, which is that member or its number."""
    try:
        if isinstance(value, codes) or not isinstance(value, enum.Enum):
            return codes(value)
    except ValueError:
        pass
    raise bad_data(f"{checks.describe(value)} is no {codes.__name__} that nnjax knows.")
