"""The uint8 LSTM: NNAPI's QUANTIZED_16BIT_LSTM, and TFLite's basic kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec
from nnjax._cells.fields import Fields
from nnjax._cells.lstm import LSTMState
from nnjax._numerics.fixed_activations import sigmoid16, tanh16
from nnjax._numerics.fixed_point import Multiplier, multiply, saturate, shift_right
from nnjax._numerics.integer_matrix import IntegerMatrix


@public
@pytree
class Uint8LSTMParams(Parameters):
    """A plain tanh LSTM in integers, with I inputs and U units.

    x and h are uint8 with scale 1/128 and zero point 128, and c is int16 with scale 2**-11.
    The weights' rows are in the order i, f, g, o. This is NNAPI's QUANTIZED_16BIT_LSTM, and with
    `halves_up` it is TFLite's basic kernel. In the notation of `Int8LSTMParams`, and with
    `mul(a, b) = (a * b + 2**14) >> 15`:

        a  = sat16(rescale((W - zw)·(x - 128) + (R - zw)·(h - 128) + b, 32 * sw))
        c' = sat16(rsh(mul(sigmoid(ai), tanh(ag)), 4) + mul(sigmoid(af), c))
        h' = 128 + sat8(rsh(mul(sigmoid(ao), tanh(sat16(2 * c'))), 8))

    Attributes:
        input_weights: uint8, `[4U, I]`.
        recurrent_weights: uint8, `[4U, U]`.
        bias: int32, `[4U]`, with scale `weights_scale / 128`.
        weights_scale: sw, the scale of both matrices. Static.
        weights_zero_point: zw, the zero point of both matrices. Static.
        halves_up: When the gates' sums are rescaled, round halves up as LiteRT does. By default
            they go away from zero, as in NNAPI. Static.
    """

    input_weights: Array
    recurrent_weights: Array
    bias: Array | None = None
    weights_scale: float = static()
    weights_zero_point: int = static(default=128)
    halves_up: bool = static(default=False)


_DTYPES = {"input_weights": "uint8", "recurrent_weights": "uint8", "bias": "int32"}


def _specs(params: Uint8LSTMParams, name: str) -> CellSpecs:
    fields = Fields(params, name, dtypes=_DTYPES)
    rows, units = fields.matrix("recurrent_weights")
    if rows != 4 * units:
        raise fields.misshapen("recurrent_weights", "be [4 * units, units]")
    fields.scale("weights_scale")
    fields.zero_point("weights_zero_point", "uint8")
    x, _ = fields.inputs(rows)
    h = VectorSpec(units, "uint8", 1 / 128, 128)
    state = LSTMState(h, VectorSpec(units, "int16", 2**-11))  # type: ignore[arg-type]
    return CellSpecs(VectorSpec(x.width, "uint8", 1 / 128, 128), None, h, state)


def _step(
    p: Uint8LSTMParams, _: Arithmetic, x: Array, __: None, state: LSTMState
) -> tuple[Array, LSTMState]:
    to_q3 = Multiplier.of(32 * float(np.float32(p.weights_scale)))
    w, r = (
        IntegerMatrix.of(weights, zero_point=int(p.weights_zero_point), input_zero_point=128)
        for weights in (p.input_weights, p.recurrent_weights)
    )
    sums = w @ x + r @ state.h + (0 if p.bias is None else p.bias)
    i, f, g, o = jnp.split(saturate(to_q3(sums, halves_up=p.halves_up), 16), 4)
    added = shift_right(multiply(sigmoid16(i), tanh16(g)), 4)
    c = saturate(added + multiply(sigmoid16(f), state.c.astype(jnp.int32)), 16)
    h = shift_right(multiply(sigmoid16(o), tanh16(saturate(2 * c, 16))), 8)
    h = (saturate(h, 8) + 128).astype(jnp.uint8)
    return h, LSTMState(h, c.astype(jnp.int16))


UINT8_LSTM = Cell(_specs, _step, is_integer=True)
