"""TFLite Micro's integer LSTM, which rounds in its own way and also takes 16-bit x and h."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.pytree import pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs
from nnjax._cells.int8_lstm import INT8_LSTM, Int8LSTMParams
from nnjax._cells.lstm import LSTMState, clip
from nnjax._numerics import interpolation
from nnjax._numerics.fixed_point import Multiplier, saturate, saturating_add
from nnjax._numerics.integer_matrix import IntegerMatrix
from nnjax._numerics.ratios import Ratio
from nnjax._numerics.wide_sums import WideSums

_SUM, _GATE = 2**-12, 2**-15  # the scales before and after an activation


@pytree
class MicroLSTMParams(Int8LSTMParams):
    """An LSTM as TFLite Micro runs it: four gates, and no peepholes, projection or layer norm."""

    dtype: str = static(default="int8")  # of x and h


def _specs(params: MicroLSTMParams, name: str) -> CellSpecs:
    specs = INT8_LSTM.specs(params, name)
    x, h = (dataclasses.replace(spec, dtype=params.dtype) for spec in (specs.input, specs.output))
    return CellSpecs(x, None, h, specs.state._replace(h=h))


def _step(
    p: MicroLSTMParams, _: Arithmetic, x: Array, __: None, state: LSTMState
) -> tuple[Array, LSTMState]:
    def sums(weights: Array, scales: np.ndarray, v: Array, zero_point: int, bias: Array) -> Array:
        ratios = Ratio(np.repeat(np.broadcast_to(scales, 4), len(state.c)), _SUM)
        if p.dtype == "int16":
            wide = WideSums.of_product(weights, v).with_bias(bias)
            return saturate(wide.times_short(ratios), 16)
        total = IntegerMatrix.of(weights, input_zero_point=zero_point) @ v + bias
        return saturate(Multiplier.of(ratios)(total), 16)

    def product(a: Array, b: Array, ratio: float) -> Array:
        return Multiplier.of(ratio)(a * b)

    zeros = jnp.zeros(len(p.input_weights), jnp.int32)
    scales = np.multiply(p.input_weights_scale, p.input_scale)
    z = sums(p.input_weights, scales, x, p.input_zero_point, zeros if p.bias is None else p.bias)
    scales = np.multiply(p.recurrent_weights_scale, p.output_scale)
    z += sums(p.recurrent_weights, scales, state.h, p.output_zero_point, zeros)
    i, f, g, o = jnp.split(saturate(z, 16), 4)
    i, f, o = (interpolation.sigmoid(gate, _SUM) for gate in (i, f, o))
    added = saturate(product(i, interpolation.tanh(g, _SUM), _GATE**2 / p.cell_scale), 16)
    c = saturate(product(f, state.c.astype(jnp.int32), _GATE) + added, 16)
    c = clip(c, int(min(p.cell_clip / p.cell_scale, 32767)))
    squashed = interpolation.tanh(c, 2.0 ** round(np.log2(p.cell_scale)))
    h = product(o, squashed, _GATE**2 / p.output_scale)
    h = saturating_add(h, p.output_zero_point, np.iinfo(p.dtype).bits).astype(p.dtype)
    return h, LSTMState(h, c.astype(jnp.int16))


MICRO_LSTM = Cell(_specs, _step, is_integer=True)
