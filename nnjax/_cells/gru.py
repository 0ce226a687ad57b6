"""The gated recurrent unit."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec, input_sum
from nnjax._cells.fields import Fields
from nnjax._cells.weights import GATE_MATRICES, init_gates
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights, take_rows


@public
@pytree
class GRUParams(Parameters):
    """A GRU layer with I inputs and U units. Its state is h, `[..., U]`.

        r, z = sigmoid(b + W·x + R·h)                      each with its own rows
        n    = activation(b + W·x + r * (bn + R·h))        if reset_after
        n    = activation(b + W·x + bn + R·(r * h))        otherwise
        h'   = (1 - z) * n + z * h

    The weights' rows are in the order r, z, n. `Waux·aux` is added wherever `W·x` is.

    Attributes:
        input_weights: W, `[3U, I]`.
        recurrent_weights: R, `[3U, U]`.
        bias: b, `[3U]`.
        aux_weights: Waux, `[3U, A]`, for a second input with A features.
        recurrent_bias: bn, `[U]`.
        activation: The activation's name. Static.
        reset_after: Whether r is applied after the recurrent product, as in PyTorch, cuDNN and
            Keras's default. Static.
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
    """Returns the parameters of a new GRU layer, with random weights and zero biases.

    Each gate's input weights are Glorot-uniform, and its recurrent weights are orthogonal.

    Args:
        key: A PRNG key.
        input_size: The width of x.
        units: The width of the state and the output.
        reset_after: Apply the reset gate after the recurrent product, and not before it.
        aux_size: The width of a second input, if the layer is to take one.
        activation: The activation of the candidate n. Gates always use the sigmoid.
        dtype: The dtype of every array.
    """
    checks.choice("activation", activation, ACTIVATIONS)
    return GRUParams(
        **init_gates(key, 3, input_size, units, units, aux_size, dtype),
        recurrent_bias=jnp.zeros(units, dtype),
        activation=activation,
        reset_after=checks.flag("reset_after", reset_after),
    )


def _specs(params: GRUParams, name: str) -> CellSpecs:
    fields = Fields(params, name)
    checks.flag(f"{name}.reset_after", params.reset_after)
    rows, units = fields.matrix("recurrent_weights")
    if rows != 3 * units:
        raise fields.misshapen("recurrent_weights", "be [3 * units, units]")
    fields.vector("recurrent_bias", units, "it belongs to the candidate n alone")
    return CellSpecs(*fields.inputs(rows), output=VectorSpec(units), state=VectorSpec(units))


def _step(
    p: GRUParams, use: Arithmetic, x: Array, aux: Array | None, h: Array
) -> tuple[Array, Array]:
    xr, xz, xn = jnp.split(input_sum(p, use, x, aux, p.bias), 3)
    seen = use.dropped(h)
    if p.reset_after:
        hr, hz, hn = jnp.split(use.matrix(p.recurrent_weights) @ seen, 3)
    else:
        gates = use.matrix(take_rows(p.recurrent_weights, slice(2 * len(h))))
        hr, hz = jnp.split(gates @ seen, 2)
    r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
    if p.reset_after:
        recalled = r * use.biased(hn, p.recurrent_bias)
    else:
        candidate = use.matrix(take_rows(p.recurrent_weights, slice(2 * len(h), None)))
        recalled = use.biased(candidate @ (r * seen), p.recurrent_bias)
    h = (1 - z) * ACTIVATIONS[p.activation](xn + recalled) + z * h
    return h, h


GRU = Cell(_specs, _step, lambda _: dict.fromkeys(GATE_MATRICES, 3))
