"""The plain recurrent cell."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec, input_sum
from nnjax._cells.fields import Fields
from nnjax._cells.weights import GATE_MATRICES, init_gates
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights


@public
@pytree
class RNNParams(Parameters):
    """A plain recurrent layer with I inputs and U units. Its state is h, `[..., U]`.

        h' = activation(b + W·x + Waux·aux + R·h)

    Attributes:
        input_weights: W, `[U, I]`.
        recurrent_weights: R, `[U, U]`.
        bias: b, `[U]`.
        aux_weights: Waux, `[U, A]`, for a second input with A features.
        activation: The activation's name. Static.
    """

    input_weights: Weights
    recurrent_weights: Weights
    bias: Array | None = None
    aux_weights: Weights | None = None
    activation: Activation = static(default="tanh")


def init_rnn(
    key: Array,
    input_size: int,
    units: int,
    *,
    aux_size: int | None = None,
    activation: Activation = "tanh",
    dtype: DTypeLike = jnp.float32,
) -> RNNParams:
    """Returns the parameters of a new plain RNN layer, with random weights and a zero bias.

    The input weights are Glorot-uniform, and the recurrent weights are orthogonal.

    Args:
        key: A PRNG key.
        input_size: The width of x.
        units: The width of the state and the output.
        aux_size: The width of a second input, if the layer is to take one.
        activation: The activation's name.
        dtype: The dtype of every array.
    """
    checks.choice("activation", activation, ACTIVATIONS)
    weights = init_gates(key, 1, input_size, units, units, aux_size, dtype)
    return RNNParams(**weights, activation=activation)


def _specs(params: RNNParams, name: str) -> CellSpecs:
    fields = Fields(params, name)
    rows, units = fields.matrix("recurrent_weights")
    if rows != units:
        raise fields.misshapen("recurrent_weights", "be [units, units]")
    return CellSpecs(*fields.inputs(rows), output=VectorSpec(units), state=VectorSpec(units))


def _step(
    p: RNNParams, use: Arithmetic, x: Array, aux: Array | None, h: Array
) -> tuple[Array, Array]:
    sums = input_sum(p, use, x, aux, p.bias) + use.matrix(p.recurrent_weights) @ use.dropped(h)
    h = ACTIVATIONS[p.activation](sums)
    return h, h


RNN = Cell(_specs, _step, lambda _: dict.fromkeys(GATE_MATRICES, 1))
