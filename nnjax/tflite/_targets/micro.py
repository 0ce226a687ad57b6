"""Checking whether TFLite Micro computes an operator correctly.

Micro lacks some operators and many types, and for some of those it gives wrong numbers with no
error. The checks here are for its reference kernels. `vendors.py` has the checks for the optimized
kernels that firmware uses.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from nnjax._base.checks import tallied
from nnjax._graph import operands
from nnjax._graph.tensor import describe
from nnjax.tflite._format.graph import CUSTOM, File, FileGraph, FileOperator
from nnjax.tflite._targets import fused_lstm, vendors
from nnjax.tflite._targets.operators import RECORDS, bias_type, main_input
from nnjax.tflite._targets.use import Use

# The custom operators that come with Micro, each with its name in Micro's op resolver. nnjax does
# not check their tensors.
_SHIPPED = {
    **{
        f"{CUSTOM}Signal{name}": name
        for name in """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSquareRoot
            FilterBankSpectralSubtraction Framer Irfft OverlapAdd PCAN Rfft Stacker
            Window""".split()  # noqa: SIM905
    },
    f"{CUSTOM}CIRCULAR_BUFFER": "CircularBuffer",
    f"{CUSTOM}TFLite_Detection_PostProcess": "DetectionPostprocess",
    f"{CUSTOM}ethos-u": "EthosU",
}
# For each operator that Micro has, the types of main input that it takes. Empty means unchecked.
TYPES: dict[str, tuple[str, ...]] = {
    **{kind: r.micro_types for kind, r in RECORDS.items() if r.micro_types is not None},
    **dict.fromkeys(_SHIPPED, ()),
}
MOST_PARTS = 10  # the most inputs that Micro's CONCATENATION takes


def problems(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Yields each reason why Micro's or a vendor's kernel cannot run `op` correctly."""
    found = list(reference_problems(op, graph))
    yield from found
    if not found and TYPES[op.kind]:
        yield from vendors.problems(Use(op, graph))


def reference_problems(op: FileOperator, graph: FileGraph) -> Iterator[str]:
    """Yields each reason why Micro's reference kernel cannot run `op` correctly."""
    if op.kind not in TYPES:
        usual = "write a kernel for it" if op.kind.startswith(CUSTOM) else _OTHERS
        yield op.kind + _advice(
            _OTHERS if "TensorList" in op.kind else _REMEDIES.get(op.kind, usual)
        )
        return
    inputs = [graph.tensors[i] if i >= 0 else None for i in op.inputs]
    outputs = [graph.tensors[i] for i in op.outputs]
    tensors = [t for t in (*inputs, *outputs) if t is not None]
    yield from (f"{op.kind} with {t.problem}" for t in tensors if t.problem)
    if any(t.open_axes for t in tensors):
        yield "an open size" + _advice("nnjax convert fixes it")
    if not TYPES[op.kind]:
        return
    main = dict(enumerate(inputs)).get(main_input(op))
    if main is None or not outputs:
        yield f"{op.kind} without its input or output"
    elif main.type not in TYPES[op.kind]:
        yield f"{op.kind} on {main.type}"
    else:
        use = Use(op, graph)
        checks = (check for kinds, check in _CHECKS if op.kind in kinds.split())
        yield from (f"{op.kind} {problem}" for check in checks for problem in check(use))


def registration(kind: str) -> str:
    """Returns the call of `MicroMutableOpResolver` that adds an operator, such as `AddTanh()`."""
    name = kind.title().replace("_", "")
    for spelling in "LSTM", "MatMul", "CumSum", "PadV2":
        name = name.replace(spelling.capitalize(), spelling)
    return f"Add{_SHIPPED.get(kind, name)}()"


def problems_of(file: File) -> list[str]:
    found = (p for graph in file.graphs for op in graph.operators for p in problems(op, graph))
    return tallied(found)


def _advice(remedy: str | None) -> str:
    return f": {remedy}" if remedy else ""


_CONVERT = "nnjax convert --target micro writes it as a loop"
_OTHERS = "nnjax convert --target micro may write it with other operators"
_REMEDIES = {
    **dict.fromkeys(("RNN", "LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"), _CONVERT),
    **dict.fromkeys(("BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM"), _CONVERT),
    "TOPK_V2": "use argmax, or sort the output outside the model",
    "POW": "use an integer exponent, or exp(y * log(x))",
}


_Check = Callable[[Use], Iterator[str]]
_CHECKS: list[tuple[str, _Check]] = []


def _check(kinds: str) -> Callable[[_Check], None]:
    """Registers a check for the operators in `kinds`, which are separated by spaces.

    A check yields phrases that follow the operator's kind in a message, such as "without a bias".
    """
    return lambda check: _CHECKS.append((kinds, check))


@_check("""BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SVDF TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM""")
def _hybrid(use: Use) -> Iterator[str]:
    if use.output.type == "float32" and {"int8", "uint8"} & set(map(use.type, use.inputs)):
        remedy = 'start from float weights, and quantize the file with the mode "int8"'
        yield "with hybrid weights" + _advice(remedy)


@_check("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(use: Use) -> Iterator[str]:
    variant = fused_lstm.LSTMVariant.of(use.op, use.graph)
    limits = fused_lstm.limits(variant, "micro", in_integers=use.main.type != "float32")
    extras = [limit.feature for limit in limits]
    if len(use.inputs) != len(operands.LSTM):
        extras.append(f"{len(use.inputs)} inputs")
    if extras:
        yield f"with {' and '.join(extras)}" + _advice(_CONVERT * (use.main.type == "float32"))
    h, c = map(use.inputs.get, operands.states(operands.LSTM))
    if h is None or c is None or not (h.variable and c.variable):
        yield "with a state that is not a variable"
    elif c.quantization and not _is_power_of_two(c.quantization.scale):
        yield "with a cell scale that is no power of two"


def _is_power_of_two(scale: object) -> bool:
    return isinstance(scale, float) and scale > 0 and abs((math.log2(scale) + 0.5) % 1 - 0.5) < 1e-3


@_check("DEPTHWISE_CONV_2D TRANSPOSE_CONV")
def _narrow_bias(use: Use) -> Iterator[str]:
    if use.main.type == "int16" and bias_type(use.op, use.graph) == "int32":
        yield "on int16 with an int32 bias"


@_check("SVDF")
def _svdf(use: Use) -> Iterator[str]:
    if use.type(3) is None:
        yield "without a bias"


@_check("ARG_MAX ARG_MIN BROADCAST_TO DYNAMIC_UPDATE_SLICE FILL GATHER GATHER_ND PAD PADV2")
def _indices(use: Use) -> Iterator[str]:
    indices = use.inputs.get({"FILL": 0, "DYNAMIC_UPDATE_SLICE": 2}.get(use.op.kind, 1))
    wide = use.op.kind in ("BROADCAST_TO", "DYNAMIC_UPDATE_SLICE", "FILL")
    if indices is None or (indices.type != "int32" and not wide):
        yield "with sizes or indices that are not int32"
    elif 0 in indices.shape:
        yield "on a scalar"
    if use.op.kind.startswith("ARG") and use.output.type != "int32":
        yield f"to {use.output.type}"


@_check(" ".join(kind for kind, record in RECORDS.items() if record.micro_constant_inputs))
def _constant_inputs(use: Use) -> Iterator[str]:
    values = [use.data(position) for position in RECORDS[use.op.kind].micro_constant_inputs]
    if any(value is None for value in values):
        yield "with sizes or axes that are computed" + _advice("nnjax convert works them out")
    elif use.op.kind == "TRANSPOSE" and (values[0] < 0).any():
        yield "with a negative axis"


@_check(" ".join(kind for kind, record in RECORDS.items() if record.micro_max_rank))
def _rank(use: Use) -> Iterator[str]:
    most = RECORDS[use.op.kind].micro_max_rank
    if most and max(len(use.main.shape), len(use.output.shape)) > most:
        yield f"on more than {most} axes"


@_check("STRIDED_SLICE")
def _strided_slice(use: Use) -> Iterator[str]:
    if use.options.offset or use.options.ellipsisMask or use.options.newAxisMask:
        yield "with an offset, an ellipsis or a new axis"
    elif not use.main.shape or np.size(use.data(1)) != len(use.main.shape):
        yield "without bounds for each axis"


@_check("AVERAGE_POOL_2D MAX_POOL_2D PAD PADV2 RELU6 CONCATENATION")
def _same_scale(use: Use) -> Iterator[str]:
    positions = {"CONCATENATION": use.inputs, "PADV2": (0, 2)}.get(use.op.kind, (0,))
    tensors = filter(None, map(use.inputs.get, positions))
    if any(tensor.quantization != use.output.quantization for tensor in tensors):
        yield "with a change of scale"


@_check("ADD SUB MUL DIV MAX_POOL_2D")
def _plain_integers(use: Use) -> Iterator[str]:
    if use.main.type == "int16" and not use.main.quantization:
        yield "on int16 without a scale"
    if (
        use.main.type == "int32"
        and use.op.kind in ("ADD", "SUB", "DIV")
        and use.output.quantization
    ):
        yield "on int32 with a scale"
    if use.main.type == "int32" and use.op.kind == "ADD" and use.options.fusedActivationFunction:
        yield "on int32, with an activation"


@_check("CONCATENATION")
def _concatenation(use: Use) -> Iterator[str]:
    if use.options.fusedActivationFunction:
        yield "with an activation"
    if len(use.inputs) > MOST_PARTS:
        yield f"of more than {MOST_PARTS} parts" + _advice("nnjax convert splits it")


@_check("LOGISTIC SOFTMAX TANH")
def _output_scale(use: Use) -> Iterator[str]:
    needed = RECORDS[use.op.kind].fixed_output["int8"]
    if use.output.type == "int8" and use.output.quantization != needed:
        yield f"without {describe(needed)} for its output"


# For each operator and each type of its input, the types that its output may have.
_CONVERSIONS = {
    "CAST": dict.fromkeys(TYPES["CAST"], " ".join(TYPES["CAST"])),
    "QUANTIZE": {
        "float32": "int8 int16",
        "int8": "int8 uint8 int16 int32",
        "int16": "int8 int16 int32",
        "int32": "int8 int16",
    },
    "BATCH_MATMUL": {name: name for name in ("float32", "int8", "int16")},
}


@_check(" ".join(_CONVERSIONS))
def _conversion(use: Use) -> Iterator[str]:
    if use.output.type not in _CONVERSIONS[use.op.kind][use.main.type].split():
        yield f"from {use.main.type} to {use.output.type}"
    if use.op.kind == "BATCH_MATMUL" and use.main.type == "int16" != use.type(1):
        yield f"of int16 and {use.type(1)}"
    if use.op.kind == "QUANTIZE" and (q := use.output.quantization) and q.axis is not None:
        yield "with a scale for each channel"
