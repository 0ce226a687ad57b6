"""The arithmetic of each element-wise operator, on floats and on codes.

`COMPUTED` gathers the operators. `element_wise.py` replaces them by lookup tables where it can.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph.graph import Operand
from nnjax._graph.operators.codes import (
    centred,
    finish,
    is_coded,
    real,
    rescaled,
    store,
)
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import ACTIVATIONS, BOUNDS, Activation
from nnjax._numerics.fixed_activations import hard_swish8, reciprocal32
from nnjax._numerics.fixed_point import Multiplier, inverse_sqrt, leading_zeros, mul32, shift_right
from nnjax._numerics.quotient import exact_quotient
from nnjax._numerics.ratios import Ratio, is_traced


def broadcast(*tensors: Tensor) -> list[Tensor]:
    try:
        shape = jnp.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors)
        raise ValueError(f"the shapes of {shapes} do not broadcast.") from None
    return [
        t if t.shape == shape else t._replace(value=jnp.broadcast_to(t.array, shape))
        for t in tensors
    ]


def _via_reals(f: Callable[..., Array]) -> Callable[..., Array]:
    """Makes an operator that applies `f` and a fused activation to the inputs' real values.

    The inputs are broadcast first, and the result is quantized if the output holds codes.
    """

    def operator(
        outputs: Outputs, *tensors: Tensor, activation: Activation = "identity", **options: object
    ) -> Array:
        result = f(*map(real, broadcast(*tensors)), **options)
        if result.dtype.kind == "i" and activation != "identity":
            info = np.iinfo(result.dtype)
            return result.clip(*map(int, np.clip(BOUNDS[activation], info.min, info.max)))
        return store(ACTIVATIONS[activation](result), outputs[0])

    return operator


def _sum(
    combine: Callable[[Array, Array], Array],
    outputs: Outputs,
    a: Tensor,
    b: Tensor,
    *,
    activation: Activation = "identity",
) -> Array:
    if not is_coded(a):
        return _via_reals(combine)(outputs, a, b, activation=activation)
    common, terms = _at_one_scale(a, b, 15 if a.dtype == np.int16 else 20)
    return rescaled(combine(*terms), _ratio(outputs[0], common), outputs[0], activation)


def _at_one_scale(a: Tensor, b: Tensor, bits: int) -> tuple[float | Array, list[Array]]:
    """Rescales the codes of a and b to a common scale, with `bits` extra bits of precision.

    Returns that scale, and both inputs as broadcast int32 multiples of it.
    """
    common = 2 * (jnp.maximum if is_traced(a.scale, b.scale) else max)(a.scale, b.scale)
    terms = [Multiplier.of(Ratio(t.scale, common))(centred(t) << bits) for t in broadcast(a, b)]
    return common / 2**bits, terms


def _squared_difference(outputs: Outputs, a: Tensor, b: Tensor) -> Array:
    if not is_coded(a):
        return _via_reals(lambda a, b: jnp.square(a - b))(outputs, a, b)
    common, (left, right) = _at_one_scale(a, b, 0 if a.dtype == np.int16 else 7)
    return rescaled(jnp.square(left - right), _ratio(outputs[0], common, common), outputs[0])


def _ratio(output: Operand, scale: float | Array, factor: float | Array = 1.0) -> Ratio:
    """Returns the ratio `factor * scale / the output's scale`."""
    return Ratio(scale, per_tensor(output).scale, factor)


def _multiply(outputs: Outputs, a: Tensor, b: Tensor, *, activation: Activation) -> Array:
    if not is_coded(a):
        return _via_reals(jnp.multiply)(outputs, a, b, activation=activation)
    product = jnp.multiply(*map(centred, broadcast(a, b)))
    return rescaled(product, _ratio(outputs[0], a.scale, b.scale), outputs[0], activation)


def _divide(outputs: Outputs, a: Tensor, b: Tensor, *, activation: Activation) -> Array:
    """Divides a by b. For codes it multiplies by a fixed-point reciprocal, as TFLite does."""
    if not is_coded(a):
        return _via_reals(lax.div)(outputs, a, b, activation=activation)
    top, bottom = map(centred, broadcast(a, b))
    top = jnp.where(bottom < 0, -top, top)
    inverse, zeros = reciprocal32(jnp.maximum(abs(bottom), 1))
    headroom = leading_zeros(jnp.where(top < 0, ~top, top)) - 1
    ratio = np.float32(a.scale) / (np.float32(b.scale) * np.float32(per_tensor(outputs[0]).scale))
    mantissa, exponent = map(int, Multiplier.of(ratio))
    quotient = mul32(mul32(top << headroom, inverse), mantissa)
    shift = headroom + 31 - zeros - exponent
    steps = jnp.where(shift > 31, 0, shift_right(quotient, shift.clip(0, 31)))
    return finish(steps, outputs[0], activation)


def inverse_root_of_codes(outputs: Outputs, x: Tensor) -> Array:
    """Computes 1 / sqrt(x) in fixed point. An input of zero gives the highest code."""
    mantissa, exponent = inverse_sqrt(centred(x))
    roots = Multiplier(mantissa, exponent + 20)(jnp.ones_like(mantissa))
    ratio = 1 / (math.sqrt(x.scale) * per_tensor(outputs[0]).scale)
    mantissa, exponent = Multiplier.of(ratio)
    steps = Multiplier(mantissa, np.maximum(exponent - 20, -31))(roots)
    return finish(jnp.where(centred(x) == 0, 2**17, steps), outputs[0])


def _inverse_root(outputs: Outputs, x: Tensor) -> Array:
    return inverse_root_of_codes(outputs, x) if is_coded(x) else lax.rsqrt(real(x))


def _clamp(activation: Activation, outputs: Outputs, x: Tensor) -> Array:
    if is_coded(x):
        return rescaled(centred(x), _ratio(outputs[0], x.scale), outputs[0], activation)
    return _via_reals(jnp.asarray)(outputs, x, activation=activation)


def _absolute(outputs: Outputs, x: Tensor) -> Array:
    if is_coded(x):
        return rescaled(abs(centred(x)), _ratio(outputs[0], x.scale), outputs[0])
    return jnp.abs(x.array)


def _logarithm(outputs: Outputs, x: Tensor) -> Array:
    """Computes log(x). Codes cannot hold NaN, so a negative input gives the lowest code."""
    return store(jnp.log(jnp.maximum(real(x), 0) if is_coded(x) else real(x)), outputs[0])


def _root(outputs: Outputs, x: Tensor) -> Array:
    """Computes sqrt(x). Like TFLite, it rounds a quantized result down, not to the nearest code."""
    if not is_coded(x):
        return jnp.sqrt(real(x))
    steps = exact_quotient(jnp.sqrt(real(x)), per_tensor(outputs[0]).scale)
    return finish(steps.astype(jnp.int32), outputs[0])


def _unit_interval(outputs: Outputs, x: Tensor) -> Array:
    if not is_coded(x):
        return real(x).clip(0, 1)
    one = store(jnp.ones((), jnp.float32), outputs[0])
    return jnp.minimum(_clamp("relu", outputs, x), one)


def _leaky_relu(outputs: Outputs, x: Tensor, *, alpha: float) -> Array:
    if not is_coded(x):
        return jnp.where(real(x) >= 0, real(x), alpha * real(x))
    ratio = x.scale / per_tensor(outputs[0]).scale
    above = Multiplier.of(ratio)(centred(x))
    below = Multiplier.of(ratio * abs(alpha))(centred(x)) * (-1 if alpha < 0 else 1)
    return finish(jnp.where(centred(x) >= 0, above, below), outputs[0])


def _hard_swish(outputs: Outputs, x: Tensor) -> Array:
    if not is_coded(x):
        return jax.nn.hard_swish(real(x))
    return finish(hard_swish8(centred(x), x.scale, per_tensor(outputs[0]).scale), outputs[0])


def _prelu(outputs: Outputs, x: Tensor, slope: Tensor) -> Array:
    x, slope = broadcast(x, slope)
    if not is_coded(x):
        return jnp.where(real(x) >= 0, real(x), real(x) * real(slope))
    above = Multiplier.of(_ratio(outputs[0], x.scale))(centred(x))
    below = Multiplier.of(_ratio(outputs[0], x.scale, slope.scale))(centred(x) * centred(slope))
    return finish(jnp.where(centred(x) >= 0, above, below), outputs[0])


def _select(outputs: Outputs, condition: Tensor, a: Tensor, b: Tensor) -> Array:
    """SELECT, which differs from SELECT_V2 in that a vector of conditions chooses whole rows."""
    if len(condition.shape) == 1:
        condition = condition._replace(
            value=jnp.expand_dims(condition.array, range(1, len(a.shape)))
        )
    return COMPUTED["SELECT_V2"](outputs, condition, a, b)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ADD_N": lambda *terms: functools.reduce(jnp.add, terms),
    "CEIL": jnp.ceil,
    "COS": jnp.cos,
    "ELU": jax.nn.elu,
    "EQUAL": jnp.equal,
    "EXP": jnp.exp,
    "FLOOR": jnp.floor,
    "FLOOR_DIV": lambda a, b: (
        jnp.floor(a / b) if a.dtype.kind == "f" else jnp.where(b == 0, 0, a // b)
    ),
    "FLOOR_MOD": jnp.mod,
    "GELU": jax.nn.gelu,
    "GREATER": jnp.greater,
    "GREATER_EQUAL": jnp.greater_equal,
    "LESS": jnp.less,
    "LESS_EQUAL": jnp.less_equal,
    "LOGICAL_AND": jnp.logical_and,
    "LOGICAL_NOT": jnp.logical_not,
    "LOGICAL_OR": jnp.logical_or,
    "LOGISTIC": ACTIVATIONS["sigmoid"],
    "MAXIMUM": jnp.maximum,
    "MINIMUM": jnp.minimum,
    "NEG": jnp.negative,
    "NOT_EQUAL": jnp.not_equal,
    "POW": jnp.power,
    "ROUND": jnp.round,
    "SELECT_V2": jnp.where,
    "SIGN": jnp.sign,
    "SIN": jnp.sin,
    "SQUARE": jnp.square,
    "TANH": ACTIVATIONS["tanh"],
    "ZEROS_LIKE": jnp.zeros_like,
}

COMPUTED: dict[str, Callable[..., Array]] = {
    **{name: _via_reals(f) for name, f in _FUNCTIONS.items()},
    "ADD": functools.partial(_sum, jnp.add),
    "SUB": functools.partial(_sum, jnp.subtract),
    "MUL": _multiply,
    "DIV": _divide,
    "HARD_SWISH": _hard_swish,
    "RSQRT": _inverse_root,
    "ABS": _absolute,
    "LEAKY_RELU": _leaky_relu,
    "LOG": _logarithm,
    "PRELU": _prelu,
    "RELU_0_TO_1": _unit_interval,
    "SQRT": _root,
    "SQUARED_DIFFERENCE": _squared_difference,
    "RELU": functools.partial(_clamp, "relu"),
    "RELU_N1_TO_1": functools.partial(_clamp, "relu1"),
    "RELU6": functools.partial(_clamp, "relu6"),
    "SELECT": _select,
}
