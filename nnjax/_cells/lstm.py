"""The LSTM, in all the variants of NNAPI and TFLite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnjax._base import checks
from nnjax._base.pytree import public, pytree, static
from nnjax._cells.base import Arithmetic, Cell, CellSpecs, Parameters, VectorSpec, input_sum
from nnjax._cells.fields import Fields
from nnjax._cells.weights import GATE_MATRICES, glorot, init_gates, split_key
from nnjax._numerics.activations import ACTIVATIONS, Activation
from nnjax._numerics.quantized import Weights

_LAYER_NORM_EPSILON = 1e-8  # TFLite's; the usual 1e-5 fails NNAPI's tests


@public
class LSTMState(NamedTuple):
    """The state of an LSTM: its latest output h, `[..., O]`, and its cell c, `[..., U]`.

    The operators refuse a plain tuple in its place, since frameworks differ in the order of h
    and c.
    """

    h: Array
    c: Array


@public
@pytree
class LSTMParams(Parameters):
    """An LSTM layer with I inputs, U units and O outputs. Its state is an `LSTMState`.

        pre(k, s) = norm(Wk·x + Waux_k·aux + Rk·h + Pk * s) * Lk + bk
        i  = sigmoid(pre(i, c))            or 1 - f, with CIFG
        f  = sigmoid(pre(f, c))
        c' = clip(f * c + i * activation(pre(g)), cell_clip)
        m  = sigmoid(pre(o, c')) * activation(c')
        h' = clip(Wp·m + bp, proj_clip)    or m, without a projection

    A term whose weights are None is left out, and without L there is no `norm`. The weights' rows
    are in the order i, f, g, o, so there are G = 4 gates. Weights for only f, g, o (G = 3) give
    the layer coupled input and forget gates (CIFG).

    `norm(z)` is `(z - mean(z)) / sqrt(var(z) + 1e-8)` over one gate. The cell c is never
    normalized, and no constant is added to the forget gate's bias.

    Attributes:
        input_weights: W, `[G*U, I]`.
        recurrent_weights: R, `[G*U, O]`. O is U unless there is a projection.
        bias: b, `[G*U]`.
        aux_weights: Waux, `[G*U, A]`, for a second input with A features.
        peephole_weights: P, `[(G-1)*U]`, in the order i, f, o.
        layer_norm_weights: L, `[G*U]`. Each gate is normalized on its own.
        projection_weights: Wp, `[O, U]`.
        projection_bias: bp, `[O]`.
        activation: The activation's name. Static.
        cell_clip: The bound on |c|, or 0 for none. Static.
        proj_clip: The bound on a projected |h|, or 0 for none. Static.
    """

    input_weights: Weights
    recurrent_weights: Weights
    bias: Array | None = None
    aux_weights: Weights | None = None
    peephole_weights: Weights | None = None
    layer_norm_weights: Array | None = None
    projection_weights: Weights | None = None
    projection_bias: Array | None = None
    activation: Activation = static(default="tanh")
    cell_clip: float = static(default=0.0)
    proj_clip: float = static(default=0.0)


def init_lstm(
    key: Array,
    input_size: int,
    units: int,
    *,
    cifg: bool = False,
    peephole: bool = False,
    projection: int | None = None,
    layer_norm: bool = False,
    aux_size: int | None = None,
    activation: Activation = "tanh",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    forget_bias: float = 1.0,
    dtype: DTypeLike = jnp.float32,
) -> LSTMParams:
    """Returns the parameters of a new LSTM layer, with random weights.

    Each gate's recurrent weights are orthogonal, layer-norm weights are ones, and all other weights
    are Glorot-uniform. Biases are zero, with two exceptions: the forget gate's is `forget_bias`,
    and with layer norm the candidate's is small noise.

    Args:
        key: A PRNG key.
        input_size: The width of x.
        units: The width of the cell, and of the output unless it is projected.
        cifg: Couple the input gate to the forget gate, as 1 - f.
        peephole: Add peephole connections from the cell c to the gates.
        projection: The width to project the output to.
        layer_norm: Normalize each gate before its bias is added.
        aux_size: The width of a second input, if the layer is to take one.
        activation: The activation of the candidate and the cell. Gates always use the sigmoid.
        cell_clip: The bound on the cell's magnitude, or 0 for none.
        proj_clip: The bound on the projected output's magnitude, or 0 for none.
        forget_bias: The initial value of the forget gate's bias.
        dtype: The dtype of every array.
    """
    checks.choice("activation", activation, ACTIVATIONS)
    gates = 3 if checks.flag("cifg", cifg) else 4
    outputs = units if projection is None else checks.count("projection", projection)
    gates_key, peephole_key, projection_key = split_key(key, 3)

    weights = init_gates(gates_key, gates, input_size, units, outputs, aux_size, dtype)
    forget = slice(-3 * units, -2 * units)
    weights["bias"] = weights["bias"].at[forget].set(checks.number("forget_bias", forget_bias))
    if checks.flag("peephole", peephole):
        weights["peephole_weights"] = glorot(peephole_key, units, units, dtype, gates - 1)[:, 0]
    if checks.flag("layer_norm", layer_norm):
        weights["layer_norm_weights"] = jnp.ones(gates * units, dtype)
        # With a zero bias, frames of zeros leave h at zero. Every gate's variance is then zero,
        # and each such step multiplies the gradient by 1 / sqrt(epsilon).
        noise = jax.random.uniform(
            jax.random.fold_in(peephole_key, 1), (units,), jnp.float32, -0.1, 0.1
        )
        weights["bias"] = weights["bias"].at[-2 * units : -units].set(noise.astype(dtype))
    if projection is not None:
        weights["projection_weights"] = glorot(projection_key, outputs, units, dtype)
        weights["projection_bias"] = jnp.zeros(outputs, dtype)
    return LSTMParams(
        **weights,
        activation=activation,
        cell_clip=_check_clip("cell_clip", cell_clip),
        proj_clip=_check_clip("proj_clip", proj_clip),
    )


def _check_clip(name: str, value: object) -> float:
    bound = checks.number(name, value)
    if not bound >= 0:
        raise ValueError(f"{name} must be positive, or 0 for no clipping; got {value}.")
    return bound


def measure(fields: Fields) -> tuple[int, int, int]:
    """Checks the fields that float and int8 LSTMs share. Returns (gates, units, outputs)."""
    name = fields.name
    _check_clip(f"{name}.cell_clip", fields.get("cell_clip"))
    _check_clip(f"{name}.proj_clip", fields.get("proj_clip"))

    rows, outputs = fields.matrix("recurrent_weights")
    if fields.get("projection_weights") is not None:
        why = "one for each column of recurrent_weights"
        units = fields.columns("projection_weights", outputs, why)
        fields.vector("projection_bias", outputs, why)
        source = "projection_weights"
    elif fields.get("projection_bias") is None:
        units, source = outputs, "recurrent_weights, since there are no projection_weights"
    else:
        raise ValueError(
            f"{name}.projection_bias is given, but needs projection_weights, which is None."
        )
    if rows not in (3 * units, 4 * units):
        raise fields.misshapen(
            "recurrent_weights",
            f"have 4 * units rows, or 3 * units with CIFG, where units = {units} is "
            f"the width of {source}",
        )

    seeing = "i, f and o" if rows == 4 * units else "f and o (CIFG has no i)"
    fields.vector("peephole_weights", rows - units, f"{units} values for each of {seeing}")
    fields.vector("layer_norm_weights", rows, f"{units} values for each gate")
    return (4 if rows == 4 * units else 3), units, outputs


def _specs(params: LSTMParams, name: str) -> CellSpecs:
    fields = Fields(params, name)
    gates, units, outputs = measure(fields)
    state = LSTMState(VectorSpec(outputs), VectorSpec(units))  # type: ignore[arg-type]
    return CellSpecs(*fields.inputs(gates * units), output=VectorSpec(outputs), state=state)


def _scale_counts(params: LSTMParams) -> dict[str, int]:
    gates, _, _ = measure(Fields(params, "params"))
    others = {"peephole_weights": gates - 1, "projection_weights": 1}
    return dict.fromkeys(GATE_MATRICES, gates) | others


def _step(
    p: LSTMParams, use: Arithmetic, x: Array, aux: Array | None, state: LSTMState
) -> tuple[Array, LSTMState]:
    h, c = state
    activation, units = ACTIVATIONS[p.activation], len(c)
    # With layer norm, the bias comes after the normalization and not in the sum.
    bias, late_bias = (p.bias, None) if p.layer_norm_weights is None else (None, p.bias)
    joined = input_sum(p, use, x, aux, bias) + use.matrix(p.recurrent_weights) @ use.dropped(h)
    sums = by_gate(joined, "ifgo", units)
    peephole = by_gate(use.vector(p.peephole_weights), "ifo", units)
    scale = by_gate(use.vector(p.layer_norm_weights), "ifgo", units)
    shift = by_gate(use.vector(late_bias), "ifgo", units)

    def pre(gate: str, c: Array) -> Array:
        z = sums[gate]
        if gate in peephole:
            z += peephole[gate] * c
        if gate in scale:
            z = _normalize(z) * scale[gate]
        return z + shift[gate] if gate in shift else z

    f = jax.nn.sigmoid(pre("f", c))
    i = jax.nn.sigmoid(pre("i", c)) if "i" in sums else 1 - f
    c = clip(f * c + i * activation(pre("g", c)), float(p.cell_clip))
    h = jax.nn.sigmoid(pre("o", c)) * activation(c)
    if p.projection_weights is not None:
        h = use.biased(use.matrix(p.projection_weights) @ h, p.projection_bias)
        h = clip(h, float(p.proj_clip))
    return h, LSTMState(h, c)


def by_gate(joined: Array | None, gates: str, units: int) -> dict[str, Array]:
    """Splits the last axis into a dict with an entry for each letter of `gates`, such as "ifgo".

    With CIFG the array is one gate short, and the first letter gets no entry. None gives `{}`.
    """
    if joined is None:
        return {}
    count = joined.shape[-1] // units
    return dict(zip(gates[-count:], jnp.split(joined, count, axis=-1), strict=True))


def _normalize(z: Array) -> Array:
    centred = z - z.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + _LAYER_NORM_EPSILON)


def clip(x: Array, bound: float) -> Array:
    """Clamps x to ±bound. A bound of 0 means no clipping."""
    return jnp.clip(x, -bound, bound) if bound else x


LSTM = Cell(_specs, _step, _scale_counts)
