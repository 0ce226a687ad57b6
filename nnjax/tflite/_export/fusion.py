"""Peephole fusion: replacing a chain of operators by the single one that TFLite has for it.

Each function in `_FUSIONS` takes the result type and the operands of an operator that is about to
be made. It returns the fused result, or None if its pattern does not match.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nnjax.tflite._export.builtin import Builtin, is_constant
from nnjax.tflite._export.nodes import Node, Operand, Value, emit, recomputed, reshaped
from nnjax.tflite._export.sizes import is_open

_WITH_BIAS = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"


def apply(call: Builtin, operands: Sequence[Operand]) -> list[Value]:
    """Makes an operator, fused with the ones before it if possible, and returns its results."""
    if call.kind in _FUSIONS and (fused := _FUSIONS[call.kind](call.results, *operands)):
        return [fused]
    # A named input, such as a weight, stays a constant even if it repeats itself.
    labels = filter(None, call.inputs)
    operands = [v if w.name else recomputed(v) for w, v in zip(labels, operands, strict=True)]
    return Node(call, operands).results


def _operands(value: Operand, *kinds: str) -> list[Any]:
    """Returns the operands of the operator that wrote `value`, or [] if it is not of `kinds`."""
    node = getattr(value, "node", None)
    return node.operands if node and node.call.kind in kinds else []


def unshaped(value: Operand) -> Any:
    """Returns the input of the RESHAPE that wrote `value`, or else `value` itself."""
    return (_operands(value, "RESHAPE") or [value])[0]


def _reshape(result: jax.ShapeDtypeStruct, x: Value, _: object) -> Value | None:
    """Merges two RESHAPEs into one, or into none if the second undoes the first."""
    if sum(map(is_open, result.shape)) > 1:
        return None
    x = unshaped(x)
    return x if x.shape == result.shape else reshaped(x, result.shape)


def _add_bias(result: jax.ShapeDtypeStruct, a: Operand, b: Operand) -> Value | None:
    """Turns an added constant into the bias of a dense layer or convolution whose bias is zero."""
    sums, bias = (b, a) if is_constant(a) else (a, b)
    product = unshaped(sums)
    if not (operands := _operands(product, *_WITH_BIAS)) or not is_constant(bias):
        return None
    x, weights, old = operands
    if not is_constant(old) or old.any():
        return None
    if sums.shape != result.shape or sums.shape[-1:] != old.shape:
        return None
    if bias.size != 1 and (bias.size,) != bias.shape[-1:]:
        return None
    bias = np.broadcast_to(bias.ravel(), old.shape)
    return _reshape(result, Node(product.node.call, [x, weights, bias]).results[0], None)


def _reduced(value: Operand, kind: str, x: Operand) -> bool:
    """Returns whether `value` is the reduction `kind` of x over its last axis, with keepdims."""
    operands = _operands(unshaped(value), kind)
    return bool(
        operands
        and operands[0] is x
        and operands[1].tolist() == [len(x.shape) - 1]
        and value.shape == (*x.shape[:-1], 1)
    )


def _divide(result: jax.ShapeDtypeStruct, a: Operand, b: Operand) -> Value | None:
    """Recognizes `exp(x - max) / sum` as a SOFTMAX, and `sum / count` as a MEAN."""
    if (exponent := _operands(a, "EXP")) and _reduced(b, "SUM", a):
        terms = _operands(exponent[0], "SUB")
        if terms and _reduced(terms[1], "REDUCE_MAX", terms[0]):
            return emit("SOFTMAX", [result], terms[0], beta=1.0)[0]
    total = unshaped(a)
    if (operands := _operands(total, "SUM")) and is_constant(b) and b.dtype == np.float32:
        x, axes = operands
        count = math.prod(x.shape[axis] for axis in axes)
        if not b.ndim and not is_open(count) and b == count:
            return _reshape(result, emit("MEAN", [total], x, axes)[0], None)
    return None


_FUSIONS: dict[str, Callable[..., Value | None]] = {
    "RESHAPE": _reshape,
    "ADD": _add_bias,
    "DIV": _divide,
}
