"""The gated recurrent unit."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Affine, Apply, Cell, Port, Ports, Recurrence, Vectors
from nnjax._cells.fields import Fields
from nnjax._cells.weights import GATE_MATRICES, init_gates
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights, shape_of, take_rows


@public
@pytree
class GRUParams:
    """A GRU layer with I inputs and U units. Its state is h, `[..., U]`.

        r, z = sigmoid(b + W·x + R·h)                      each with its own rows
        n    = activation(b + W·x + r * (bn + R·h))        if reset_after
        n    = activation(b + W·x + bn + R·(r * h))        otherwise
        h'   = (1 - z) * n + z * h

    Rows are in the order r, z, n. `Waux·aux` is added wherever `W·x` is.

    Attributes:
        input_weights: W, `[3U, I]`.
        recurrent_weights: R, `[3U, U]`.
        bias: b, `[3U]`.
        aux_weights: Waux, `[3U, A]`, for a second input with A features.
        recurrent_bias: bn, `[U]`.
        activation: The activation's name. Static.
        reset_after: True as in PyTorch, cuDNN and Keras's default. Static.
    """

    input_weights: Weights
    recurrent_weights: Weights
    bias: Array | None = None
    aux_weights: Weights | None = None
    recurrent_bias: Array | None = None
    activation: Activation = static(default="tanh")
    reset_after: bool = static(default=True)


def init_gru(
    key: Array,
    input_size: int,
    units: int,
    *,
    reset_after: bool = True,
    aux_size: int | None = None,
    activation: Activation = "tanh",
    dtype: DTypeLike = jnp.float32,
) -> GRUParams:
    """Draws Glorot-uniform input weights and orthogonal recurrent weights, by gate.

    The biases are zero. With `aux_size`, the layer takes a second input of that width.
    """
    checks.choice("activation", activation, ACTIVATIONS)
    return GRUParams(
        **init_gates(key, 3, input_size, units, units, aux_size, dtype),
        recurrent_bias=jnp.zeros(units, dtype),
        activation=activation,
        reset_after=checks.flag("reset_after", reset_after),
    )


def _ports(params: GRUParams, name: str) -> Ports:
    fields = Fields(params, name)
    checks.flag(f"{name}.reset_after", params.reset_after)
    rows, units = fields.matrix("recurrent_weights")
    if rows != 3 * units:
        raise fields.misshapen("recurrent_weights", "be [3 * units, units]")
    fields.vector("recurrent_bias", units, "it belongs to the candidate n alone")
    return Ports(*fields.inputs(rows), output=Port(units), state=Port(units))


def _recurrence(params: GRUParams) -> Recurrence:
    activation, reset_after = ACTIVATIONS[params.activation], params.reset_after
    recurrent, bias = params.recurrent_weights, params.recurrent_bias
    units = shape_of(recurrent)[1]

    maps = {"input": Affine(params.bias, params.input_weights, params.aux_weights)}
    if reset_after:
        bias = None if bias is None else jnp.pad(bias, (2 * units, 0))
        maps["recurrent"] = Affine(bias, recurrent=recurrent)
    else:
        maps["gates"] = Affine(recurrent=take_rows(recurrent, slice(2 * units)))
        maps["candidate"] = Affine(bias, recurrent=take_rows(recurrent, slice(2 * units, None)))

    def step(apply: Apply, _: Vectors, h: Array) -> tuple[Array, Array]:
        xr, xz, xn = jnp.split(apply("input"), 3, axis=-1)
        if reset_after:
            hr, hz, hn = jnp.split(apply("recurrent", h), 3, axis=-1)
        else:
            hr, hz = jnp.split(apply("gates", h), 2, axis=-1)
        r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
        n = activation(xn + (r * hn if reset_after else apply("candidate", r * h)))
        h = (1 - z) * n + z * h
        return h, h

    return Recurrence(maps=maps, vectors={}, step=step)


GRU = Cell(_ports, _recurrence, lambda _: dict.fromkeys(GATE_MATRICES, 3))
