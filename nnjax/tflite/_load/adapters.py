"""Wrappers that give the graph's operators TFLite's behaviour, where the two differ.

An adapter whose first argument is `f` wraps that operator. `operators.py` binds it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from nnjax._graph import operands
from nnjax._graph.failures import only_if
from nnjax._graph.graph import Operator
from nnjax._graph.operators import OPERATORS
from nnjax._graph.operators.codes import centred, finish, is_coded, scales
from nnjax._graph.tensor import Outputs, Tensor, per_tensor
from nnjax._numerics.activations import Activation
from nnjax._numerics.fixed_point import Multiplier, shift_right
from nnjax._numerics.quantized import QuantizedWeights

T = TypeVar("T")


def svdf(outputs: Outputs, *tensors: Tensor, **options: object) -> tuple[Array, Array]:
    """Takes one SVDF step, with the state in TFLite's layout.

    TFLite shifts each filter's window before the step. The graph's operator, like NNAPI, shifts it
    afterwards.
    """
    *others, state = tensors
    filters, memory = others[2].sizes("filters", "memory")
    window = state.shaped("batch", filters * memory).reshape(-1, filters, memory)
    shifted = jnp.roll(window, -1, -1)
    y, after = OPERATORS["SVDF"](
        outputs, *others, state._replace(value=shifted.reshape(state.shape)), **options
    )
    window = jnp.concatenate([shifted[..., :1], after.reshape(window.shape)[..., :-1]], -1)
    return y, window.reshape(state.shape)


def sequence_lstm(outputs: Outputs, *tensors: Tensor, **options: object) -> tuple[Array, ...]:
    """Runs an LSTM in which a recurrent weight may be a vector, meaning a diagonal matrix."""

    def full(name: str, t: Tensor) -> Tensor:
        diagonal = name.startswith("recurrent_weights") and t.present and len(t.shape) == 1
        return t._replace(value=jnp.diag(t.array)) if diagonal else t

    given = operands.named(operands.LSTM, tensors, Tensor("an operand"))
    return OPERATORS["LSTM"](outputs, *itertools.starmap(full, given.items()), **options)


def aliased_lstm(
    outputs: Outputs, *tensors: Tensor, aliases: Sequence[str], time_major: bool, **options: object
) -> tuple[Array, ...]:
    """Runs a sequence LSTM in which the inputs named in `aliases` are all the same tensor as h.

    The converter can merge all-zero weights with the all-zero h. LiteRT then reads the current h
    for those weights at every step, and so does this.
    """
    given = operands.named(operands.LSTM, tensors, Tensor("an operand"))

    def step(state: list[Array], frame: Array) -> tuple[list[Array], Array]:
        values = {"x": frame, **dict.fromkeys(aliases, state[0]), "c": state[1]}
        now = (t._replace(value=values.get(name, t.value)) for name, t in given.items())
        y, *state = OPERATORS["LSTM"](outputs, *now, **options)
        return state, y

    axis = 0 if time_major else 1
    first = [given[name].array for name in "hc"]
    state, y = lax.scan(step, first, jnp.moveaxis(given["x"].array, axis, 0))
    return jnp.moveaxis(y, 0, axis), *state


def basic_lstm(outputs: Outputs, *tensors: Tensor) -> tuple[Array, ...]:
    """Returns TFLite's four outputs (h, c and two scratch tensors), then the new states h and c."""
    _, h, c = OPERATORS["BASIC_LSTM"](outputs, *tensors, halves_up=True)
    return h, c, jnp.zeros(0), jnp.zeros(0), h, c


def hybrid(f: Callable[..., T], outputs: Outputs, *tensors: Tensor, **options: object) -> T:
    """Calls `f`, with any 8-bit quantized inputs as hybrid weights if the output is float.

    This handles weights that arrive as plain codes. LiteRT reads their bytes as int8, even if the
    tensor's type is uint8.
    """

    def as_weights(t: Tensor) -> Tensor:
        if t.quantization is None or not t.present or t.dtype.itemsize != 1:
            return t
        codes = lax.bitcast_convert_type(t.array, jnp.int8)
        scale = scales(t.quantization, codes.ndim)
        if scale.size == len(scale):  # one scale, or one for each row
            return t._replace(value=QuantizedWeights(codes, scale.ravel()))
        return t._replace(value=codes.astype(jnp.float32) * scale)

    floats = outputs[0].dtype.kind == "f"
    return f(outputs, *(map(as_weights, tensors) if floats else tensors), **options)


def reshape(outputs: Outputs, x: Tensor, *, shape: ArrayLike, option: tuple[int, ...]) -> Array:
    """Reshapes x to the input `shape` if that is a vector, and otherwise to the file's `option`."""
    return OPERATORS["RESHAPE"](outputs, x, shape=shape if np.ndim(shape) == 1 else option)


def on_codes(f: Callable[..., T], outputs: Outputs, *tensors: Tensor, **options: object) -> T:
    """Calls `f` on the codes as plain integers, ignoring their scales, as LiteRT does."""
    plain = tuple(output._replace(quantization=None) for output in outputs)
    return f(plain, *(tensor._replace(quantization=None) for tensor in tensors), **options)


def sum_of_shifted(
    combine: Callable[[Array, Array], Array],
    outputs: Outputs,
    *terms: Tensor,
    activation: Activation,
) -> Array:
    """Adds or subtracts int16 codes as LiteRT does when every scale is a power of two.

    Each term is rounded to the output's scale by a right shift, before the terms are combined.
    """
    scale = per_tensor(outputs[0]).scale
    shifts = [round(math.log2(scale / term.scale)) for term in terms]
    if not 0 == min(shifts) <= max(shifts) < 32:
        raise ValueError("one input must have the output's scale, and the other none larger.")
    a, b = (shift_right(centred(term), n) for term, n in zip(terms, shifts, strict=True))
    return finish(combine(*jnp.broadcast_arrays(a, b)), outputs[0], activation)


def equality(f: Operator, outputs: Outputs, *tensors: Tensor) -> Array:
    """Calls the comparison `f` on quantized numbers rounded to steps of 1/256, as LiteRT does."""

    def in_steps(t: Tensor) -> Tensor:
        return Tensor(t.name, Multiplier.of(t.scale)(centred(t) << 8)) if is_coded(t) else t

    return f(outputs, *map(in_steps, tensors))


def order(f: Operator, outputs: Outputs, a: Tensor, b: Tensor) -> Array:
    """Calls the comparison `f` as `equality` does, except that LiteRT orders int16 by raw codes."""
    return (on_codes if a.dtype == jnp.int16 else equality)(f, outputs, a, b)


def _failing(valid: Callable[[Array], Array], what: str) -> Operator:
    """Makes an adapter that reports a failure unless `valid` holds for all of the last input.

    LiteRT stops at such an input, for example an integer divisor of zero. Floats are not checked.
    """

    def adapter(f: Operator, outputs: Outputs, *tensors: Tensor, **options: object) -> Array:
        result = f(outputs, *tensors, **options)
        last = tensors[-1]
        if last.dtype.kind == "f":
            return result
        values = centred(last) if is_coded(last) else last.array
        return only_if(valid(values).all(), result, f"{last.name} holds {what}.")

    return adapter


not_zero = _failing(lambda values: values != 0, "a zero")
not_negative = _failing(lambda values: values >= 0, "a negative number")


def floor_division(f: Operator, outputs: Outputs, a: Tensor, b: Tensor) -> Array:
    return on_codes(functools.partial(not_zero, f), outputs, a, b)
