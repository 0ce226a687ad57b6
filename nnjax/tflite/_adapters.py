"""Where an operator of TFLite differs from the graph's."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from nnjax._graph.operators import OPERATORS
from nnjax._graph.tensor import Outputs, Tensor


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

    def full(r: Tensor) -> Tensor:
        return r._replace(value=jnp.diag(r.array)) if r.present and len(r.shape) == 1 else r

    tensors = *tensors[:5], *map(full, tensors[5:9]), *tensors[9:]
    return OPERATORS["UNIDIRECTIONAL_SEQUENCE_LSTM"](outputs, *tensors, **options)


def aliased_lstm(
    outputs: Outputs, x: Tensor, *tensors: Tensor, aliases: Any, time_major: bool, **options: Any
) -> tuple[Array, ...]:
    """The converter can merge all-zero weights with h, and LiteRT then reads h for them."""

    def step(state: Any, frame: Array) -> tuple[Any, Array]:
        values = {0: frame, **dict.fromkeys(aliases, state[0]), 19: state[1]}
        now = (t._replace(value=values.get(i, t.value)) for i, t in enumerate((x, *tensors)))
        y, *state = OPERATORS["LSTM"](outputs, *now, **options)
        return state, y

    axis = 0 if time_major else 1
    state, y = lax.scan(step, [t.array for t in tensors[17:19]], jnp.moveaxis(x.array, axis, 0))
    return jnp.moveaxis(y, 0, axis), *state


def basic_lstm(outputs: Outputs, *tensors: Tensor) -> tuple[Array, ...]:
    """Its outputs are h, c and two of scratch. The states follow."""
    _, h, c = OPERATORS["BASIC_LSTM"](outputs, *tensors, halves_up=True)
    return h, c, jnp.zeros(0), jnp.zeros(0), h, c


def top_k(outputs: Outputs, x: Tensor, *, k: Any) -> tuple[Array, Array]:
    return OPERATORS["TOPK_V2"](outputs, x, k=k, last_of_ties=False)
