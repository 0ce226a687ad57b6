"""Element-wise operators, activations and products."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax.onnx._messages import DTYPES
from nnjax.onnx._operators.values import (
    Known,
    Namespace,
    Tensor,
    Value,
    cast,
    is_float,
    is_known,
    root,
)


def _named(name: str) -> Callable[..., Tensor]:
    """Returns an operator that calls the function `name` of NumPy or of `jax.numpy`."""
    return lambda *operands, xp: getattr(xp, name)(*operands)


def _chained(name: str) -> Callable[..., Tensor]:
    return lambda *operands, xp: functools.reduce(getattr(xp, name), operands)


def _div(a: Tensor, b: Tensor, *, xp: Namespace) -> Tensor:
    """Divides, and rounds an integer quotient towards zero."""
    if is_float(a):
        return xp.divide(a, b)
    return (a - np.fmod(a, b)) // b if xp is np else lax.div(*jnp.broadcast_arrays(a, b))


def _mod(a: Tensor, b: Tensor, *, xp: Namespace, fmod: int = 0) -> Tensor:
    if fmod:
        return xp.fmod(a, b)
    # The result must have the sign of `b`, but JAX gives a zero remainder the sign of `a`.
    return xp.copysign(xp.remainder(a, b), b) if is_float(a) else xp.remainder(a, b)


def _pow(x: Tensor, y: Tensor, *, xp: Namespace) -> Tensor:
    """Computes `x ** y`.

    A known integer exponent from 0 to 4 becomes multiplications, which are more exact than `pow`
    and which every runtime supports.
    """
    if is_known(y) and y.size == 1 and y.ndim <= x.ndim:
        if (exponent := float(y.item())) in range(5):
            return xp.asarray(x) ** int(exponent)
        if 0 < exponent < 1 and is_float(x) and xp is jnp:
            return root(x, exponent)
    return xp.power(x, y).astype(x.dtype)


def _clip(
    x: Tensor, min: Tensor | None = None, max: Tensor | None = None, *, xp: Namespace
) -> Tensor:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return (jnp.isneginf(x) & bool(detect_negative)) | (jnp.isposinf(x) & bool(detect_positive))


# `saturate` and `round_mode` only matter for 8-bit floats, which are refused.
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, DTYPES[to])


def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype)


def _dropout(
    x: Tensor, ratio: Known = 0.5, training_mode: Known = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and (ratio is None or ratio):
        raise ValueError("in training mode it draws random numbers. Export the model for inference")
    return x, np.broadcast_to(True, x.shape)


def _selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Array:
    return gamma * jax.nn.elu(x, alpha)


def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(x) > lambd, x - jnp.sign(x) * bias, 0).astype(x.dtype)


def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x)
    return x * (1 + lax.erf(x * 0.5**0.5)) / 2


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = jnp.einsum("...k,jk->...j" if transB else "...k,kj->...j", a.mT if transA else a, b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y += c if beta == 1 else beta * c
    return y.astype(a.dtype)


# These operators can also be named in the `activations` attribute of a recurrent node.
ACTIVATIONS: dict[str, Any] = {
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Relu": lambda x: jax.nn.relu(x),
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Softsign": lambda x: jax.nn.soft_sign(x),
    "Tanh": lambda x: jnp.tanh(x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: jnp.where(x > alpha, x, 0),
}

_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater
    IsNaN Less Log Log1p MatMul Reciprocal Sign Sin Sinh Tan Where"""
_OTHER_NAME = {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Round": "round",
    "Sub": "subtract",
    "Xor": "logical_xor",
}

OPERATORS: dict[str, Callable[..., Value]] = {
    **{kind: _named(kind.lower()) for kind in _SAME_NAME.split()},
    **{kind: _named(name) for kind, name in _OTHER_NAME.items()},
    **ACTIVATIONS,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Celu": lambda x, *, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": _clip,
    "Div": _div,
    "Dropout": _dropout,
    "Einsum": lambda *operands, equation: jnp.einsum(equation.replace(" ", ""), *operands),
    "Erf": lambda x: lax.erf(x),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "HardSwish": lambda x: jax.nn.hard_swish(x),
    "IsInf": _is_inf,
    "Max": _chained("maximum"),
    "Mean": lambda *operands, xp: functools.reduce(xp.add, operands) / len(operands),
    "Min": _chained("minimum"),
    "Mish": lambda x: jax.nn.mish(x),
    "Mod": _mod,
    "Pow": _pow,
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sqrt": lambda x, *, xp: np.sqrt(x) if xp is np else root(x),
    "Sum": _chained("add"),
    "Swish": lambda x, *, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
}
