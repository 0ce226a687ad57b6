"""Writes SQRT, RSQRT and LOG in int16, in a form that keeps small values accurate.

The square of a 16-bit code has 30 bits, so most of a spectrum's powers would round to zero in
int16. A sum of squares is therefore computed again at up to two finer scales, at which its large
values saturate. The function is applied in each of these *ranges*, and each element takes its
result from the finest range that is valid for it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnjax._graph.graph import Quantization
from nnjax.tflite._format.graph import FileOperator, FileTensor
from nnjax.tflite._load import floats
from nnjax.tflite._quantize import squares
from nnjax.tflite._quantize.encoded import EncodedDraft
from nnjax.tflite._quantize.rounding import LARGEST_BIAS

# LiteRT computes LOG and RSQRT by linear interpolation in a table, with an entry every this many
# codes. That is far off for the first few hundred codes, which therefore get a range of their own.
_TABLE_STEP = 128


class _Range(NamedTuple):
    """The function's input at one scale."""

    tensor: int
    is_valid: int | None  # a boolean tensor, true where `tensor` is usable; None if everywhere


def write(draft: EncodedDraft, op: FileOperator) -> None:
    """Adds the operators that compute an int16 SQRT, RSQRT or LOG."""
    (x,), (y,) = op.inputs, op.outputs
    ranges = [_Range(x, None), *_computed_again(draft, x)]
    is_native = (op.kind, draft.plan.target) == ("SQRT", "litert")
    if op.kind == "LOG" or (len(ranges) == 1 and not is_native):
        ranges.append(_stretched(draft, ranges[-1].tensor, op.kind))
    *coarser, (finest, is_valid) = ranges
    result = _apply(draft, op.kind, finest, draft.like(y, "case") if coarser else y, 1)
    for tensor, next_is_valid in reversed(coarser):
        case = _apply(draft, op.kind, tensor, draft.like(y, "case"), 16)
        chosen = y if tensor == x else draft.like(y, "chosen")
        assert is_valid is not None
        result, is_valid = draft.emit("SELECT_V2", [is_valid, result, case], chosen), next_is_valid


def _apply(draft: EncodedDraft, kind: str, x: int, y: int, least_code: int) -> int:
    """Adds `y = kind(x)`, and returns y.

    Micro has no integer SQRT, so it gets `x * rsqrt(x)`. The reciprocal root then saturates for
    codes of x below `least_code`.
    """
    if (kind, draft.plan.target) != ("SQRT", "micro"):
        return draft.emit(kind, [x], y)
    largest = (least_code * _scale(draft.tensors[x])) ** -0.5
    inverse = draft.like(x, "inverse root", quantization=_quantization(largest / 32767))
    return draft.emit("MUL", [x, draft.emit("RSQRT", [x], inverse)], y)


def _stretched(draft: EncodedDraft, x: int, kind: str) -> _Range:
    """Returns a range that spreads the smallest codes of x out, one to each entry of the table.

    Zero has no logarithm, so for LOG it is treated as the code 1.
    """
    finer = _quantization(_scale(draft.tensors[x]) / _TABLE_STEP)
    small = draft.emit("QUANTIZE", [x], draft.like(x, "small", quantization=finer))
    if kind == "LOG":
        floor = draft.like(small, "floor", shape=(), data=np.array(_TABLE_STEP, np.int16))
        small = draft.emit("MAXIMUM", [small, floor], draft.like(small, "positive"))
    return _Range(small, _less(draft, draft.plain(x), draft.constant(2**15 // _TABLE_STEP)))


def _computed_again(draft: EncodedDraft, x: int) -> Iterator[_Range]:
    """Yields up to two finer ranges of x, coarsest first, if x is a sum of squares in int16."""
    writers = {index: op for op in draft.operators for index in op.outputs}
    chain = squares.chain(draft.tensors, writers, x)
    if not chain or any(draft.tensors[op.outputs[0]].type != "int16" for op in chain):
        return
    # The largest useful factor: a square's scale cannot be finer than its input's scale squared.
    finest = min(
        _scale(draft.tensors[op.outputs[0]]) / _scale(draft.tensors[op.inputs[0]]) ** 2
        for op in chain
        if squares.is_square(op)
    )
    tolerance = math.ceil(_rounding_error(draft.tensors, chain) / _scale(draft.tensors[x])) + 1
    coarse = draft.plain(x)
    factor = 1
    for _ in range(2):
        if (ratio := min(squares.FINER, int(0.99 * finest / factor))) < 4:
            return
        factor *= ratio
        tensor = _finer_chain(draft, chain, factor)
        fine = draft.plain(tensor)
        # The finer sum is valid where the coarser one is small enough to fit, unless it falls short
        # of the coarser one by more than rounding explains, because a term has saturated.
        is_small = _less(draft, coarse, draft.constant(2**15 // ratio - 2))
        expected = draft.emit("MUL", [coarse, draft.constant(ratio)], draft.like(fine, "expected"))
        slack = draft.constant(min(tolerance, 2**15) * ratio)
        agrees = _less(draft, expected, draft.emit("ADD", [fine, slack], draft.like(fine, "most")))
        is_valid = draft.emit("LOGICAL_AND", [is_small, agrees], draft.like(agrees, "is valid"))
        yield _Range(tensor, is_valid)
        coarse = fine


def _finer_chain(draft: EncodedDraft, chain: Sequence[FileOperator], factor: int) -> int:
    """Copies the chain with each result's scale divided by `factor`. Returns the last result."""
    made: dict[int, int] = {}
    for op in chain:
        (y,) = op.outputs
        inputs = list(op.inputs)
        quantization = _quantization(_scale(draft.tensors[y]) / factor)
        made[y] = draft.like(y, f"{factor} times finer", quantization=quantization)
        for position, index in enumerate(() if squares.is_square(op) else op.inputs):
            tensor = draft.tensors[index]
            if tensor.data is None:
                inputs[position] = made.get(index, index)
            elif op.kind in ("ADD", "MAXIMUM"):
                codes = floats.codes("int16", quantization, floats.real(tensor, tensor.data))
                data = np.asarray(codes, np.int16)
                inputs[position] = draft.add(tensor._replace(quantization=quantization, data=data))
            elif (op.kind, position) == ("FULLY_CONNECTED", 2):
                inputs[position] = draft.add(_finer_bias(tensor, factor))
        draft.again(op, inputs, made[y])
    return made[chain[-1].outputs[0]]


def _finer_bias(bias: FileTensor, factor: int) -> FileTensor:
    assert bias.quantization is not None
    assert bias.data is not None
    scales = (np.array(bias.quantization.scale) / factor).astype(np.float32).tolist()
    scales = tuple(scales) if isinstance(scales, list) else scales
    data = np.minimum(bias.data * factor, LARGEST_BIAS)
    return bias._replace(quantization=bias.quantization._replace(scale=scales), data=data)


def _rounding_error(tensors: Sequence[FileTensor], chain: Sequence[FileOperator]) -> float:
    """Returns a bound, in real units, on the rounding error in the chain's result."""
    errors: dict[int, float] = {}
    for op in chain:
        result = tensors[op.outputs[0]]
        gain = 1.0  # by how much the operator can amplify its inputs' errors
        if op.kind == "SUM":
            gain = math.prod(tensors[op.inputs[0]].shape) / math.prod(result.shape)
        elif op.kind in ("FULLY_CONNECTED", "MUL") and not squares.is_square(op):
            constant = next(tensors[i] for i in op.inputs if tensors[i].data is not None)
            weights = floats.real(constant, constant.data)
            gain = float(np.max(weights if op.kind == "MUL" else weights.sum(1)))
        own = 0 if op.kind in squares.REARRANGING else _scale(result) / 2
        errors[op.outputs[0]] = own + gain * sum(errors.get(i, 0) for i in op.inputs)
    return errors[chain[-1].outputs[0]]


def _less(draft: EncodedDraft, a: int, b: int) -> int:
    return draft.emit("LESS", [a, b], draft.like(a, "is less", type="bool"))


def _scale(tensor: FileTensor) -> float:
    assert tensor.quantization is not None
    return tensor.quantization.scale


def _quantization(scale: float) -> Quantization:
    return Quantization(float(np.float32(scale)))
