"""Where an operator of TFLite differs from the graph's."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnjax._graph import operands
from nnjax._graph.failures import only_if
from nnjax._graph.operators import OPERATORS
from nnjax._graph.operators.codes import centred, finish, is_coded, scales
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.fixed_point import Multiplier, shift_right
from nnjax._numerics.quantized import QuantizedWeights

Operator = Callable[..., Any]


def svdf(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, Array]:
    """TFLite shifts the state before the step, and NNAPI after it."""
    *others, state = tensors
    filters, memory = others[2].sizes("filters", "memory")
    window = state.shaped("batch", filters * memory).reshape(-1, filters, memory)
    shifted = jnp.roll(window, -1, -1)
    y, after = OPERATORS["SVDF"](
        outputs, *others, state._replace(value=shifted.reshape(state.shape)), **options
    )
    window = jnp.concatenate([shifted[..., :1], after.reshape(window.shape)[..., :-1]], -1)
    return y, window.reshape(state.shape)


def sequence_lstm(outputs: Outputs, *tensors: Tensor, **options: Any) -> tuple[Array, ...]:
    """A recurrent weight that is a vector is a diagonal."""

    def full(name: str, t: Tensor) -> Tensor:
        diagonal = name.startswith("recurrent_weights") and t.present and len(t.shape) == 1
        return t._replace(value=jnp.diag(t.array)) if diagonal else t

    given = operands.named(operands.LSTM, tensors, Tensor("an operand"))
    return OPERATORS["LSTM"](outputs, *itertools.starmap(full, given.items()), **options)


def aliased_lstm(
    outputs: Outputs, *tensors: Tensor, aliases: Any, time_major: bool, **options: Any
) -> tuple[Array, ...]:
    """The converter can merge all-zero weights with h, and LiteRT then reads h for them."""

    given = operands.named(operands.LSTM, tensors, Tensor("an operand"))

    def step(state: Any, frame: Array) -> tuple[Any, Array]:
        values = {"x": frame, **dict.fromkeys(aliases, state[0]), "c": state[1]}
        now = (t._replace(value=values.get(name, t.value)) for name, t in given.items())
        y, *state = OPERATORS["LSTM"](outputs, *now, **options)
        return state, y

    axis, first = 0 if time_major else 1, [given[name].array for name in "hc"]
    state, y = lax.scan(step, first, jnp.moveaxis(given["x"].array, axis, 0))
    return jnp.moveaxis(y, 0, axis), *state


def basic_lstm(outputs: Outputs, *tensors: Tensor) -> tuple[Array, ...]:
    """Its outputs are h, c and two of scratch. The states follow."""
    _, h, c = OPERATORS["BASIC_LSTM"](outputs, *tensors, halves_up=True)
    return h, c, jnp.zeros(0), jnp.zeros(0), h, c


def hybrid(f: Operator, outputs: Outputs, *tensors: Tensor, **options: Any) -> Any:
    """For weights that arrive as codes. LiteRT takes their bytes as int8, even in uint8."""

    def as_weights(t: Tensor) -> Tensor:
        if t.quantization is None or not t.present or t.dtype.itemsize != 1:
            return t
        codes = lax.bitcast_convert_type(t.array, jnp.int8)
        scale = scales(t.quantization, codes.ndim)
        if scale.size == len(scale):
            return t._replace(value=QuantizedWeights(codes, scale.ravel()))
        return t._replace(value=codes.astype(jnp.float32) * scale)

    floats = outputs[0].dtype.kind == "f"
    return f(outputs, *(map(as_weights, tensors) if floats else tensors), **options)


def reshape(outputs: Outputs, x: Tensor, *, shape: Any, option: tuple[int, ...]) -> Array:
    return OPERATORS["RESHAPE"](outputs, x, shape=shape if np.ndim(shape) == 1 else option)


def on_codes(f: Operator, outputs: Outputs, *tensors: Tensor, **options: Any) -> Any:
    """LiteRT takes the codes as plain integers, whatever their scales."""
    plain = tuple(output._replace(quantization=None) for output in outputs)
    return f(plain, *(tensor._replace(quantization=None) for tensor in tensors), **options)


def sum_of_shifted(
    combine: Callable[[Array, Array], Array], outputs: Outputs, *terms: Tensor, activation: Any
) -> Array:
    """LiteRT's int16 sum, where every scale is a power of two: it rounds the terms."""
    scale = per_tensor(outputs[0]).scale
    shifts = [round(math.log2(scale / term.scale)) for term in terms]
    if not 0 == min(shifts) <= max(shifts) < 32:
        raise ValueError("one input must have the output's scale, and the other none larger.")
    a, b = (shift_right(centred(term), n) for term, n in zip(terms, shifts, strict=True))
    return finish(combine(*jnp.broadcast_arrays(a, b)), outputs[0], activation)


def equality(f: Operator, outputs: Outputs, *tensors: Tensor) -> Array:
    """LiteRT compares quantized numbers in steps of 1/256."""

    def in_steps(t: Tensor) -> Tensor:
        return Tensor(t.name, Multiplier.of(t.scale)(centred(t) << 8)) if is_coded(t) else t

    return f(outputs, *map(in_steps, tensors))


def order(f: Operator, outputs: Outputs, a: Tensor, b: Tensor) -> Array:
    """Likewise, but it orders 16-bit numbers by their codes."""
    return (on_codes if a.dtype == jnp.int16 else equality)(f, outputs, a, b)


def _failing(valid: Callable[[Array], Array], what: str) -> Operator:
    """An adapter for an operator that LiteRT stops at, if its last integer operand is not valid."""

    def adapter(f: Operator, outputs: Outputs, *tensors: Tensor, **options: Any) -> Array:
        result, last = f(outputs, *tensors, **options), tensors[-1]
        if last.dtype.kind == "f":
            return result
        values = centred(last) if is_coded(last) else last.array
        return only_if(valid(values).all(), result, f"{last.name} holds {what}.")

    return adapter


not_zero = _failing(lambda values: values != 0, "a zero")
not_negative = _failing(lambda values: values >= 0, "a negative number")


def floor_division(f: Operator, outputs: Outputs, a: Tensor, b: Tensor) -> Array:
    return on_codes(functools.partial(not_zero, f), outputs, a, b)
