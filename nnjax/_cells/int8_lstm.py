"""The int8 LSTM: NNAPI's QUANTIZED_LSTM, and TFLite's fully integer one."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec
from nnjax._cells.fields import Fields
from nnjax._cells.lstm import LSTMState, by_gate, clip, measure
from nnjax._numerics.fixed_activations import layer_norm16, sigmoid16, tanh16
from nnjax._numerics.fixed_point import Multiplier, saturate, saturating_add, shift_right
from nnjax._numerics.integer_matrix import IntegerMatrix

GateScales = float | tuple[float, ...]


@public
@pytree
class Int8LSTMParams(Parameters):
    """A tanh LSTM in integers. x and h are int8, and c is int16.

    The arrays have the shapes and gate order of `LSTMParams`, and no zero points. All other fields
    are static. A scale "by gate" is a tuple with one scale for each gate that the array has, or
    one number for them all.

    This is NNAPI's QUANTIZED_LSTM and LiteRT's fully integer LSTM. Below, a name that starts with
    s is a scale and one that starts with z is a zero point, so sx and zx belong to x. sm and zm
    are `hidden_scale` and `hidden_zero_point`, sk is the scale of gate k's sum, and c has the
    scale 2**n.

        pre(k, c):  a = sat16(rescale(Wk·(x - zx) + bk, sWk * sx / sk))
                    a = sat16(a + rescale(Rk·(h - zh), sRk * sh / sk))
                    a = sat16(a + rescale(Pk * c, 2**n * sPk / sk))
        f  = sigmoid(pre(f, c));   i = sigmoid(pre(i, c)), or 32767 - f;   g = tanh(pre(g))
        c' = clip(sat16(rsh(f * c, 15) + rsh(i * g, 30 + n)))
        m  = rescale(sigmoid(pre(o, c')) * tanh(c'), 2**-30 / sm)
        h' = sat8(m + zm)                                           without a projection
        h' = clip(sat8(rescale(Wp·(sat8(m - zm) + zm) + bp, sWp * sm / sh) + zh))   with one

    `satN` clamps to N signed bits, and `rsh` shifts right with halves away from zero. `rescale`
    multiplies by a 31-bit fraction and shifts, and rounds after each. `sigmoid` and `tanh` are
    LiteRT's own approximations, in units of 2**-15. With layer norm, `pre` ends with an
    integer normalization, and bk is added there and not in the first line.

    Attributes:
        input_weights: int8.
        recurrent_weights: int8.
        bias: int32. Its scale is `input_weights_scale * input_scale`, or with layer norm
            `layer_norm_weights_scale / 1024`.
        peephole_weights: int16.
        layer_norm_weights: int16.
        projection_weights: int8.
        projection_bias: int32, with scale `projection_weights_scale * hidden_scale`.
        input_weights_scale: The scale of `input_weights`, by gate.
        recurrent_weights_scale: The scale of `recurrent_weights`, by gate.
        peephole_weights_scale: The scale of `peephole_weights` by gate, if there are any.
        layer_norm_weights_scale: The scale of `layer_norm_weights` by gate, if there are any.
        projection_weights_scale: The scale of `projection_weights`, if there are any.
        input_scale: The scale of x.
        input_zero_point: The zero point of x.
        output_scale: The scale of h and y.
        output_zero_point: The zero point of h and y.
        cell_scale: The scale of c, a power of two from 2**-15 to 2**-9.
        gate_scale: The scale of the int16 sums that layer norm reads, by gate. Without layer
            norm the sums' scale is 2**-12, and this is ignored.
        hidden_scale: The scale of `m = o * tanh(c)`, which a projection reads. None means
            `output_scale`.
        hidden_zero_point: The zero point of m. None means `output_zero_point`.
        cell_clip: The bound on the real value of |c|, or 0 for none.
        proj_clip: Bounds a projected h to the codes within `±proj_clip / output_scale`. 0 means
            no bound.
    """

    input_weights: Array
    recurrent_weights: Array
    bias: Array | None = None
    peephole_weights: Array | None = None
    layer_norm_weights: Array | None = None
    projection_weights: Array | None = None
    projection_bias: Array | None = None
    input_weights_scale: GateScales = static()
    recurrent_weights_scale: GateScales = static()
    peephole_weights_scale: GateScales | None = static(default=None)
    layer_norm_weights_scale: GateScales | None = static(default=None)
    projection_weights_scale: float | None = static(default=None)
    input_scale: float = static()
    input_zero_point: int = static(default=0)
    output_scale: float = static()
    output_zero_point: int = static(default=0)
    cell_scale: float = static()
    gate_scale: GateScales | None = static(default=None)
    hidden_scale: float | None = static(default=None)
    hidden_zero_point: int | None = static(default=None)
    cell_clip: float = static(default=0.0)
    proj_clip: float = static(default=0.0)


@pytree
class TinyCellParams(Int8LSTMParams):
    """An int8 LSTM with a cell scale below 2**-15, which TFLite's converter can write.

    LiteRT has no tanh for a c of that scale, and computes `o * i` in place of `o * tanh(c)`.
    """


_DTYPES = {
    **dict.fromkeys(("input_weights", "recurrent_weights", "projection_weights"), "int8"),
    **dict.fromkeys(("peephole_weights", "layer_norm_weights"), "int16"),
    **dict.fromkeys(("bias", "projection_bias"), "int32"),
}


def check_cell_scale(name: str, scale: float) -> None:
    # Files store 2**-15 as 3.05176e-05, so a scale that is nearly a power of two is accepted.
    power = math.log2(scale)
    if abs(power - round(power)) >= 1e-3 or not -15 <= round(power) <= -9:
        raise ValueError(
            f"{name} must be a power of two from 2**-15 to 2**-9, "
            f"got {scale:g}, which is 2**{power:.3f}."
        )


def _specs(params: Int8LSTMParams, name: str) -> CellSpecs:
    fields = Fields(params, name, dtypes=_DTYPES)
    gates, units, outputs = measure(fields)
    fields.scales("input_weights_scale", gates)
    fields.scales("recurrent_weights_scale", gates)
    if params.peephole_weights is not None:
        fields.scales("peephole_weights_scale", gates - 1)
    if params.layer_norm_weights is not None:
        fields.scales("layer_norm_weights_scale", gates)
        fields.scales("gate_scale", gates)
    if params.projection_weights is not None:
        fields.scale("projection_weights_scale")
    if params.hidden_scale is not None:
        fields.scale("hidden_scale")
    if params.hidden_zero_point is not None:
        fields.zero_point("hidden_zero_point", "int8")
    cell_scale = fields.scale("cell_scale")
    if type(params) is Int8LSTMParams:
        check_cell_scale(f"{name}.cell_scale", cell_scale)

    def spec(width: int, role: str) -> VectorSpec:
        zero_point = fields.zero_point(f"{role}_zero_point", "int8")
        return VectorSpec(width, "int8", fields.scale(f"{role}_scale"), zero_point)

    x, _ = fields.inputs(gates * units)
    h, c = spec(outputs, "output"), VectorSpec(units, "int16", params.cell_scale)
    return CellSpecs(spec(x.width, "input"), None, h, LSTMState(h, c))  # type: ignore[arg-type]


def _step(
    p: Int8LSTMParams, _: Arithmetic, x: Array, __: None, state: LSTMState
) -> tuple[Array, LSTMState]:
    f32 = np.float32
    units = len(state.c)
    normalized = p.layer_norm_weights is not None
    gates = "ifgo"[-(len(p.recurrent_weights) // units) :]
    power = round(math.log2(p.cell_scale))
    hidden_scale = f32(p.output_scale if p.hidden_scale is None else p.hidden_scale)
    hidden_zero = int(p.output_zero_point if p.hidden_zero_point is None else p.hidden_zero_point)
    cell_bound = int(np.minimum(f32(p.cell_clip) / f32(p.cell_scale), 32767))
    output_bound = int(np.minimum(f32(p.proj_clip) / f32(p.output_scale), 127))

    def gate_scale(scales: GateScales | None, gate: str, among: str = gates) -> np.float32:
        return np.broadcast_to(np.asarray(scales, f32), len(among))[among.index(gate)]

    def to_gate(gate: str, term: Array, scale: np.float32) -> Array:
        """Rescales a term from units of `scale` to the units of the gate's sum."""
        unit = gate_scale(p.gate_scale if normalized else 2**-12, gate)
        return Multiplier.of(scale / unit)(term)

    def affine(weights: Array, v: Array, zero_point: int, bias: Array | None = None) -> Array:
        sums = IntegerMatrix.of(weights, input_zero_point=int(zero_point)) @ v
        return sums if bias is None else bias + sums

    bias, late_bias = (None, p.bias) if normalized else (p.bias, None)
    from_x = by_gate(affine(p.input_weights, x, p.input_zero_point, bias), "ifgo", units)
    from_h = by_gate(affine(p.recurrent_weights, state.h, p.output_zero_point), "ifgo", units)
    peephole = by_gate(p.peephole_weights, "ifo", units)
    weights = by_gate(p.layer_norm_weights, "ifgo", units)
    shift = by_gate(late_bias, "ifgo", units)

    def pre(gate: str, c: Array) -> Array:
        scale = gate_scale(p.input_weights_scale, gate) * f32(p.input_scale)
        z = saturate(to_gate(gate, from_x[gate], scale), 16)
        scale = gate_scale(p.recurrent_weights_scale, gate) * f32(p.output_scale)
        z = saturating_add(to_gate(gate, from_h[gate], scale), z, 16)
        if gate in peephole:
            scale = f32(2**power) * gate_scale(p.peephole_weights_scale, gate, "".join(peephole))
            term = peephole[gate].astype(jnp.int32) * c
            z = saturating_add(to_gate(gate, term, scale), z, 16)
        if normalized:
            scale = gate_scale(p.layer_norm_weights_scale, gate)
            z = layer_norm16(z, weights[gate], shift.get(gate, 0), float(scale))
        return z

    c = state.c.astype(jnp.int32)
    f = sigmoid16(pre("f", c))
    i = sigmoid16(pre("i", c)) if "i" in gates else 32767 - f
    c = saturate(shift_right(f * c, 15) + shift_right(i * tanh16(pre("g", c)), 30 + power), 16)
    c = clip(c, cell_bound)
    m = sigmoid16(pre("o", c)) * (tanh16(c, 15 + power) if power >= -15 else i)
    m = Multiplier.of(f32(2**-30) / hidden_scale)(m)
    if p.projection_weights is not None:
        # NNAPI and LiteRT give the hidden zero point the opposite sign here.
        hidden = saturating_add(m, -hidden_zero, 8).astype(jnp.int8)
        sums = affine(p.projection_weights, hidden, -hidden_zero, p.projection_bias)
        ratio = f32(p.projection_weights_scale) * hidden_scale / f32(p.output_scale)
        h = saturating_add(Multiplier.of(ratio)(sums), int(p.output_zero_point), 8)
        h = clip(h, output_bound).astype(jnp.int8)
    else:
        h = saturating_add(m, hidden_zero, 8).astype(jnp.int8)
    return h, LSTMState(h, c.astype(jnp.int16))


INT8_LSTM = Cell(_specs, _step, is_integer=True)
