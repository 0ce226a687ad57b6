"""`LSTM`, `GRU` and `RNN`.

Each direction of a node becomes one of nnjax's parameter classes. If it has a clip or activations
that the class cannot express, it becomes a cell function for `nnjax.scan` instead.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._cells.base import Parameters, State
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMParams, LSTMState
from nnjax._cells.rnn import RNNParams
from nnjax._sequence.layers import bidirectional, step
from nnjax._sequence.operators import scan
from nnjax.onnx._operators import arithmetic
from nnjax.onnx._operators.values import Tensor, Value, is_known, namespace

_Cell = Parameters | Callable[[Array, State], tuple[Array, State]]

_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    **{name.lower(): f for name, f in arithmetic.ACTIVATIONS.items()},
    "affine": lambda x, *, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x),
}
_IN_CLASSES = "tanh", "relu", "sigmoid"  # the activations that the parameter classes have too
_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


class _Activation(NamedTuple):
    name: str
    function: Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class _Direction:
    """One direction of a layer. Gates are in ONNX's order: i, o, f, c (LSTM) or z, r, h (GRU).

    The arrays are typed as the parameter classes type theirs, but known ones are NumPy arrays.
    """

    w: Array
    r: Array
    input_bias: Array
    recurrent_bias: Array
    peepholes: Array | None
    activations: list[_Activation]
    clip: float | None
    input_forget: bool
    linear_before_reset: bool

    def gate(self, position: int, sums: Array) -> Array:
        """Clips `sums` if the node has a clip, and applies the activation at `position`."""
        clipped = sums if self.clip is None else jnp.clip(sums, -self.clip, self.clip)
        return self.activations[position].function(clipped)

    def class_activation(self) -> Any:
        """Returns the `activation` for a parameter class, or None if no class can express this.

        The classes have no clip and use sigmoid gates, and an LSTM's last two activations must be
        the same.
        """
        *gates, last = (activation.name for activation in self.activations)
        fits = (
            self.clip is None and last in _IN_CLASSES and gates == ["sigmoid", last][: len(gates)]
        )
        return last if fits else None


def _lstm(d: _Direction) -> _Cell:
    if not (activation := d.class_activation()):
        return functools.partial(_lstm_step, d)

    def ours(rows: Array, count: int = 4) -> Array:
        i, o, f, *g = (xp := namespace(rows)).split(rows, count)
        # With coupled gates ONNX stores i and sets f = 1 - i, whereas nnjax stores f. Since
        # 1 - sigmoid(z) = sigmoid(-z), the weights of f are those of i, negated.
        return xp.concatenate([-i, *g, o] if d.input_forget else [i, f, *g, o])

    return LSTMParams(
        input_weights=ours(d.w),
        recurrent_weights=ours(d.r),
        bias=ours(d.input_bias + d.recurrent_bias),
        peephole_weights=None if d.peepholes is None else ours(d.peepholes, 3),
        activation=activation,
    )


def _lstm_step(d: _Direction, x: Array, state: LSTMState) -> tuple[Array, LSTMState]:
    i, o, f, g = jnp.split(d.w @ x + d.r @ state.h + (d.input_bias + d.recurrent_bias), 4)
    pi, po, pf = (0, 0, 0) if d.peepholes is None else jnp.split(d.peepholes, 3)
    i = d.gate(0, i + pi * state.c)
    f = 1 - i if d.input_forget else d.gate(0, f + pf * state.c)
    c = f * state.c + i * d.gate(1, g)
    h = d.gate(0, o + po * c) * d.activations[2].function(c)  # ONNX Runtime does not clip c
    return h, LSTMState(h, c)


def _gru(d: _Direction) -> _Cell:
    if not (activation := d.class_activation()):
        return functools.partial(_gru_step, d)

    def ours(rows: Array) -> Array:
        z, r, n = (xp := namespace(rows)).split(rows, 3)
        return xp.concatenate([r, z, n])

    xp = namespace(d.recurrent_bias)
    of_gates, of_candidate = xp.split(d.recurrent_bias, [2 * d.r.shape[1]])
    return GRUParams(
        input_weights=ours(d.w),
        recurrent_weights=ours(d.r),
        bias=ours(d.input_bias + xp.pad(of_gates, (0, len(of_candidate)))),
        recurrent_bias=of_candidate,
        activation=activation,
        reset_after=d.linear_before_reset,
    )


def _gru_step(d: _Direction, x: Array, h: Array) -> tuple[Array, Array]:
    xz, xr, xn = jnp.split(d.w @ x + d.input_bias, 3)
    (rz, rr, rn), (bz, br, bn) = jnp.split(d.r, 3), jnp.split(d.recurrent_bias, 3)
    z, r = d.gate(0, xz + rz @ h + bz), d.gate(0, xr + rr @ h + br)
    n = d.gate(1, xn + (r * (rn @ h + bn) if d.linear_before_reset else rn @ (r * h) + bn))
    h = (1 - z) * n + z * h
    return h, h


def _rnn(d: _Direction) -> _Cell:
    bias = d.input_bias + d.recurrent_bias
    if activation := d.class_activation():
        return RNNParams(input_weights=d.w, recurrent_weights=d.r, bias=bias, activation=activation)
    return lambda x, h: (d.gate(0, d.w @ x + d.r @ h + bias),) * 2


_CELLS = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _activations(names: Sequence[str], **parameters: Iterator[float]) -> Iterator[_Activation]:
    """Yields the named activations, with their `alpha` and `beta` bound.

    A node lists those values only for the activations that take them, so each takes the next one.
    """
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise ValueError(f"ONNX has no activation {name!r}")
        _, *taken = inspect.signature(_ACTIVATIONS[name]).parameters.values()
        given = {p.name: next(parameters[p.name], p.default) for p in taken}
        yield _Activation(name, functools.partial(_ACTIVATIONS[name], **given))


def cells(
    kind: str,
    w: Value,
    r: Value,
    b: Value,
    peepholes: Value,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
    linear_before_reset: int = 0,
    **_: object,
) -> list[_Cell]:
    """Returns a cell for each direction of a node. Attributes that do not affect it are ignored."""
    count = 2 if direction == "bidirectional" else 1
    each = len(_DEFAULTS[kind])  # activations per direction
    names = activations or _DEFAULTS[kind] * count
    found = [*_activations(names, alpha=iter(activation_alpha), beta=iter(activation_beta))]
    if not (len(w) == len(r) == count and len(found) >= count * each):
        raise ValueError(f"its weights and activations are not those of {count} directions")
    b = np.zeros((count, 2 * r.shape[1]), r.dtype) if b is None else b
    directions = (
        _Direction(
            w=w[i],
            r=r[i],
            input_bias=b[i, : r.shape[1]],
            recurrent_bias=b[i, r.shape[1] :],
            peepholes=None if peepholes is None else peepholes[i],
            activations=found[i * each :][:each],
            clip=clip,
            input_forget=bool(input_forget),
            linear_before_reset=bool(linear_before_reset),
        )
        for i in range(count)
    )
    return [*map(_CELLS[kind], directions)]


def _run(
    layers: list[_Cell], x: Tensor, states: list[State], direction: str, **options: Any
) -> tuple[Sequence[Array], Sequence[State]]:
    """Runs each direction's cell over `x`, and returns their outputs and their final states."""
    if len(layers) == 2:
        return bidirectional(
            layers[0], layers[1], x, (states[0], states[1]), merge_outputs=False, **options
        )
    time = 0 if options["time_major"] else 1
    is_fresh = all(is_known(part) for part in jax.tree.leaves(states))
    if x.shape[time] == 1 and options["lengths"] is None and not is_fresh:  # a frame of a stream
        y, states = step(layers, x.squeeze(time), states)
        return [jnp.expand_dims(y, time)], states
    y, state = scan(layers[0], x, states[0], reverse=direction == "reverse", **options)
    return [y], [state]


def _operator(kind: str) -> Callable[..., tuple[Array, ...]]:
    def operator(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Array, ...]:
        """Runs the node. `layout` is the time axis of `x`, and the direction axis of a state."""
        if x.ndim != 3:
            raise ValueError("its input must have three axes")
        if hidden_size not in (None, r.shape[2]):
            raise ValueError(f"its hidden_size of {hidden_size} is not that of its weights")
        layers = cells(
            *(kind, w, r, b, peepholes),
            activation_alpha=activation_alpha,
            activation_beta=activation_beta,
            activations=activations,
            clip=clip,
            direction=direction,
            input_forget=input_forget,
            linear_before_reset=linear_before_reset,
        )
        shape = len(layers), x.shape[1 - layout], r.shape[2]
        zeros = np.broadcast_to(np.zeros((), x.dtype), shape)
        h, c = (zeros if first is None else first.swapaxes(0, layout) for first in (h, c))
        if not h.shape == c.shape == shape:
            raise ValueError(
                f"its first state must have {shape[1]} rows of {shape[2]} for each direction"
            )
        states = [LSTMState(h[i], c[i]) if kind == "LSTM" else h[i] for i in range(len(layers))]
        if is_known(lengths) and (lengths == x.shape[layout]).all():
            lengths = None
        ys, lasts = _run(layers, x, states, direction, lengths=lengths, time_major=not layout)
        parts = zip(*map(jax.tree.leaves, lasts), strict=True)
        finals = [jnp.stack(part) for part in parts]
        if lengths is not None:  # in ONNX Runtime, a row of length 0 ends with a zero state
            finals = [jnp.where(lengths[:, None] > 0, final, 0) for final in finals]
        return jnp.stack(ys, 1 + layout), *(final.swapaxes(0, layout) for final in finals)

    return operator


OPERATORS: dict[str, Callable[..., Value]] = {kind: _operator(kind) for kind in _CELLS}
