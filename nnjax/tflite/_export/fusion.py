"""Runs of operators for which TFLite has a single one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjax.tflite._export.builtin import Builtin, is_constant
from nnjax.tflite._export.nodes import Node, Value, emit, recomputed, reshaped
from nnjax.tflite._export.sizes import is_open

_WITH_BIAS = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"


def apply(call: Builtin, operands: Sequence[Any]) -> list[Value]:
    """The results of an operator, which may be merged into those before it."""
    if call.kind in _FUSIONS and (fused := _FUSIONS[call.kind](call.results, *operands)):
        return [fused]
    labels = filter(None, call.inputs)
    operands = [v if w.name else recomputed(v) for w, v in zip(labels, operands, strict=True)]
    return Node(call, operands).results


def _operands(value: Any, *kinds: str) -> list[Any]:
    """What a value is computed from, if by one of these kinds of operator."""
    node = getattr(value, "node", None)
    return node.operands if node and node.call.kind in kinds else []


def unshaped(value: Any) -> Any:
    return (_operands(value, "RESHAPE") or [value])[0]


def _reshape(result: Any, x: Value, _: Any) -> Value | None:
    if sum(map(is_open, result.shape)) > 1:
        return None
    x = unshaped(x)
    return x if x.shape == result.shape else reshaped(x, result.shape)


def _add_bias(result: Any, a: Any, b: Any) -> Value | None:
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


def _reduced(value: Any, kind: str, x: Any) -> bool:
    """Whether `value` is x, reduced along its last axis and left with a size of 1 there."""
    operands = _operands(unshaped(value), kind)
    return bool(
        operands
        and operands[0] is x
        and operands[1].tolist() == [len(x.shape) - 1]
        and value.shape == (*x.shape[:-1], 1)
    )


def _divide(result: Any, a: Any, b: Any) -> Value | None:
    """Finds a softmax, and a mean."""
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


_FUSIONS: dict[str, Any] = {"RESHAPE": _reshape, "ADD": _add_bias, "DIV": _divide}
