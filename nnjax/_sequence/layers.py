"""Operators of several cells: two directions, and stacks of layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._cells.base import Port, Ports, State
from nnjax._cells.table import Params, cell_of
from nnjax._cells.weights import split_key
from nnjax._numerics.policy import current_policy
from nnjax._sequence.arguments import (
    Frame,
    Names,
    beside,
    items,
    same_codes,
    sequence_frame,
    step_frame,
)
from nnjax._sequence.operators import one_step, over_sequence

Layer = Params | Sequence[Params]


def bidirectional(
    fw: Params,
    bw: Params,
    x: ArrayLike,
    state: tuple[State, State] | None = None,
    *,
    aux: ArrayLike | None = None,
    backward_x: ArrayLike | None = None,
    merge_outputs: bool = True,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, tuple[State, State]]:
    """Runs `fw` forward and `bw` in reverse. The two may be any cells, of any widths.

    Args:
        fw: The forward layer.
        bw: The backward layer. It starts at each row's last included step.
        x: The input, as for `lstm`, which also describes the options not listed here.
        state: `(fw_state, bw_state)`. None, for the pair or for either, means zeros.
        aux: A second input for both layers, which need `aux_weights` (cross-linking).
        backward_x: An input for `bw` to read in place of x (parallel linking).
        merge_outputs: Join the outputs on the last axis, forward first.

    Returns:
        y, or `(fw_y, bw_y)` if not merged, and `(fw_state, bw_state)`.
    """
    merge_outputs = checks.flag("merge_outputs", merge_outputs)
    frame = back_frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    names = Names("fw", "x", "state[0]"), Names("bw", "x", "state[1]")
    if backward_x is not None:
        back_frame = frame._replace(x=beside("backward_x", backward_x, frame.x))
        names = names[0], names[1]._replace(x="backward_x")
    ys, state = _both_ways((fw, bw), (frame, back_frame), _pair("state", state), aux, names)
    if backward_x is None:
        fw_x = "the input of fw", _ports(fw, "fw").input
        same_codes(fw_x, ("that of bw", _ports(bw, "bw").input), "Give bw its own backward_x.")
    if merge_outputs:
        fw_y = "the output of fw", _ports(fw, "fw").output
        same_codes(fw_y, ("that of bw", _ports(bw, "bw").output), "Use merge_outputs=False.")
    return _merge(ys) if merge_outputs else ys, state


def stack(
    layers: list[Any],
    x: ArrayLike,
    state: Sequence[State] | None = None,
    *,
    dropout: float | Array = 0.0,
    key: Array | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, list[State]]:
    """Runs layers over a sequence, each on the output of the one before.

    Args:
        layers: A list. Each entry is a cell's parameters, or a pair `(fw, bw)` for a
            bidirectional layer with merged outputs.
        x: The input, as for `lstm`, which also describes the options not listed here.
        state: An entry for each layer. None, for the list or an entry, means zeros.
        dropout: The rate, in [0, 1), at which to drop values between layers. The rest
            are scaled by 1 / (1 - dropout). The last layer's output is left whole.
            A traced rate cannot be checked, and is clamped to [0, 1].
        key: A PRNG key, which dropout needs.

    Returns:
        The last layer's output, and a list of every layer's state.
    """
    entries = list(_entries(layers, state))
    frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    keys = _dropout_keys(dropout, key, len(layers))
    states = []
    for i, (layer, before, names) in enumerate(entries):
        if i > 0 and keys is not None:
            frame = frame._replace(x=_drop(frame.x, dropout, keys[i]))
        if isinstance(layer, tuple | list):
            both = [Names(f"{names.params}[{j}]", names.x, f"{names.state}[{j}]") for j in (0, 1)]
            ys, after = _both_ways(layer, (frame, frame), _pair(names.state, before), None, both)
            y = _merge(ys)
        else:
            y, after = over_sequence(layer, frame, before, None, False, names)
        frame = frame._replace(x=y)
        states.append(after)
    return frame.x, states


def step(
    layers: list[Any],
    x: ArrayLike,
    state: Sequence[State] | None = None,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
) -> tuple[Array, list[State]]:
    """Takes one step of a stack, for decoding, streaming and acting.

    Args:
        layers: A list of cells' parameters. No layer can be bidirectional.
        x: `[..., I]`.
        state: An entry for each layer. None, for the list or an entry, means zeros.
        mask: Bools of the batch's shape. A False row holds its state and outputs zero.
        reset: Bools of the batch's shape. A True row starts again from zeros.

    Returns:
        The last layer's output, and a list of every layer's state.
    """
    entries = list(_entries(layers, state))
    frame = step_frame(x, mask, reset)
    states = []
    for layer, before, names in entries:
        if isinstance(layer, tuple | list):
            raise ValueError(
                f"{names.params} is bidirectional, but step needs one-way layers: "
                "a backward cell reads the future. Use stack on the whole sequence."
            )
        y, after = one_step(layer, frame, before, None, names)
        frame = frame._replace(x=y)
        states.append(after)
    return frame.x, states


def zero_state(params: Layer | list[Any], batch_shape: int | Sequence[int] = ()) -> State:
    """The state that None stands for, of a cell, a pair `(fw, bw)` or a list of layers.

    Pass it to the first of several jitted calls, so that all of them share one trace.
    """
    batch = _batch_shape(batch_shape)

    def of_cell(params: Any, name: str) -> State:
        ports = _ports(params, name).state
        dtype = current_policy().state_dtype(params)
        return jax.tree.map(lambda port: port.zeros(batch, dtype), ports)

    def of_layer(layer: Any, name: str) -> State:
        states = tuple(of_cell(cell, name) for name, cell in _cells(layer, name).items())
        return states if len(states) == 2 else states[0]

    if isinstance(params, list):
        return [of_layer(layer, f"params[{i}]") for i, layer in enumerate(params)]
    return of_layer(params, "params")


def _batch_shape(value: Any) -> tuple[Any, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    for size in sizes:
        if not jax.export.is_symbolic_dim(size):
            checks.count("each size in batch_shape", size, minimum=0)
    return sizes


def _both_ways(
    cells: Sequence[Any],
    frames: Sequence[Frame],
    states: Sequence[Any],
    aux: Any,
    names: Sequence[Names],
) -> tuple[tuple[Array, Array], tuple[State, State]]:
    fw_y, fw_state = over_sequence(cells[0], frames[0], states[0], aux, False, names[0])
    bw_y, bw_state = over_sequence(cells[1], frames[1], states[1], aux, True, names[1])
    return (fw_y, bw_y), (fw_state, bw_state)


def _merge(ys: tuple[Array, Array]) -> Array:
    return jnp.concatenate(ys, axis=-1, dtype=ys[0].dtype)


def _pair(name: str, state: Any) -> Sequence[Any]:
    return (None, None) if state is None else items(name, state, 2, "a pair (fw_state, bw_state)")


def _entries(layers: Any, state: Any) -> Iterator[tuple[Any, Any, Names]]:
    """Yields each layer with its state and their names."""
    if not isinstance(layers, list | tuple):
        raise TypeError(
            f"layers must be a list, got {checks.describe(layers)}. Write [a, b] for two "
            "layers and [(fw, bw)] for one bidirectional layer."
        )
    if not layers:
        raise ValueError("layers is empty, but must hold at least one layer.")
    if state is None:
        state = [None] * len(layers)
    items("state", state, len(layers), f"a list with an entry for each of {len(layers)} layers")
    joint: list[tuple[str, Port]] = []  # the ports that meet between two layers
    for i, layer in enumerate(layers):
        cells = {name: _ports(cell, name) for name, cell in _cells(layer, f"layers[{i}]").items()}
        _check_joint(joint + [(f"the input of {name}", p.input) for name, p in cells.items()])
        joint = [(f"the output of {name}", ports.output) for name, ports in cells.items()]
        source = f"the output of layers[{i - 1}]" if i else "x"
        yield layer, state[i], Names(f"layers[{i}]", source, f"state[{i}]")
    _check_joint(joint)


def _check_joint(ports: list[tuple[str, Port]]) -> None:
    for other in ports[1:]:
        same_codes(ports[0], other, "A stack converts nothing between its layers.")


def _cells(layer: Any, name: str) -> dict[str, Any]:
    """The one or two cells of a layer, by name."""
    if not isinstance(layer, tuple | list):
        return {name: layer}
    pair = items(name, layer, 2, "a cell's parameters or a pair (fw, bw)")
    return {f"{name}[{j}]": cell for j, cell in enumerate(pair)}


def _ports(params: Any, name: str) -> Ports:
    return cell_of(params, name).ports(params, name)


def _dropout_keys(rate: Any, key: Any, count: int) -> Array | None:
    """A key for each layer's input, or None if there is nothing to drop."""
    if isinstance(rate, jax.Array) and rate.shape == () and not isinstance(rate, jax.core.Tracer):
        rate = rate.item()
    if isinstance(rate, jax.core.Tracer):
        checks.shape("dropout", rate, (), "it is one rate")
    elif not 0 <= checks.number("dropout", rate) < 1:
        raise ValueError(f"dropout must be in [0, 1), got {rate}.")
    elif rate == 0:
        return None
    if key is None:
        traced = isinstance(rate, jax.core.Tracer)
        hint = " To turn dropout off under jit, leave it out or make it static." if traced else ""
        raise ValueError(
            f"dropout is {checks.describe(rate)}, which needs a PRNG key, but key is None.{hint}"
        )
    return split_key(key, count)


def _drop(x: Array, rate: float | Array, key: Array) -> Array:
    if not checks.is_float(x):
        raise TypeError(f"dropout needs float layers, but these put out {x.dtype}.")
    keep = jnp.clip(1 - jnp.asarray(rate, jnp.float32), 0, 1)
    kept = jax.random.bernoulli(key, keep, x.shape)
    return jnp.where(kept, x * (1 / jnp.where(keep > 0, keep, 1)).astype(x.dtype), 0)
