"""The operators that run several cells: both directions of a layer, and stacks of layers."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._base.pytree import same_structure
from nnjax._base.types import PyTree
from nnjax._cells.base import State, VectorSpec
from nnjax._cells.table import AnyCell, cell_of, is_own_cell
from nnjax._cells.weights import split_key
from nnjax._numerics.policy import current_policy
from nnjax._sequence.arguments import (
    CheckedInput,
    Names,
    check_same_quantization,
    check_sequence,
    check_step,
    extra_input,
    items,
)
from nnjax._sequence.directions import Direction, run_both
from nnjax._sequence.dropout import dropped, is_active, recurrent_factors
from nnjax._sequence.operators import one_step, over_sequence
from nnjax._sequence.own_cell import create_variables, zero_state_of

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# One layer of a stack: a cell, or a pair `(fw, bw)` of cells.
AnyLayer = AnyCell | Sequence[AnyCell]


class _Member(NamedTuple):
    """One direction of a layer: its cell, its states, and the names that errors use for them."""

    cell: AnyCell
    state: State
    reset_state: State
    names: Names

    def run(self, checked: CheckedInput, **options: Any) -> tuple[PyTree, State]:
        return over_sequence(
            self.cell, checked, self.state, self.reset_state, self.names, **options
        )

    def direction(
        self, checked: CheckedInput, aux: ArrayLike | None, dropout: Array | None = None
    ) -> Direction:
        # This cannot wait until `run`, which `run_both` may call inside a trace of its own.
        create_variables(self.cell, checked, self.state, self.reset_state, self.names)
        return Direction(self.run, checked, aux, dropout)

    def spec(self, side: str) -> tuple[str, VectorSpec]:
        """Returns a name and the spec for the cell's `side`, which is "input" or "output".

        A user's cell gets the spec of a float cell, since it has no scale either.
        """
        name, spec = self.names.params, VectorSpec(0)
        if not is_own_cell(self.cell, name):
            spec = getattr(cell_of(self.cell).specs(self.cell, name), side)
        return f"the {side} of {name}", spec


def bidirectional(
    fw: AnyCell,
    bw: AnyCell,
    x: PyTree,
    state: tuple[State, State] | None = None,
    *,
    aux: ArrayLike | None = None,
    backward_x: PyTree = None,
    merge_outputs: bool = True,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: tuple[State, State] | None = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[PyTree, tuple[State, State]]:
    """Runs `fw` forward and `bw` in reverse over a batch of sequences.

    The two may be cells of different kinds and widths.

    Args:
        fw: The forward layer, which is any cell that `scan` takes.
        bw: The backward layer. It starts at each row's last included step.
        x: The input, as for `scan`, which also describes the options not listed here.
        state: `(fw_state, bw_state)`. None, for the pair or for either, means zeros.
        aux: A second input for both layers, which need `aux_weights` (NNAPI's cross-linking).
        backward_x: An input for `bw` to read in place of x (NNAPI's parallel linking).
        merge_outputs: Concatenate the two outputs along the last axis, forward first.
        reset_state: A pair with one row's state for each direction. None means zeros.

    Returns:
        `(y, (fw_state, bw_state))`. With `merge_outputs=False`, y is the pair `(fw_y, bw_y)`.
    """
    merge_outputs = checks.flag("merge_outputs", merge_outputs)
    checked = checked_backward = check_sequence(
        x, is_own_cell(fw, "fw"), lengths, mask, reset, time_major, checkpoint
    )
    forward, backward = _pair({"fw": fw, "bw": bw}, state, reset_state, Names())
    if backward_x is not None:
        second = extra_input("backward_x", backward_x, checked, is_own_cell(bw, "bw"))
        checked_backward = checked._replace(x=second)
        backward = backward._replace(names=backward.names._replace(x="backward_x"))
    (fw_y, fw_state), (bw_y, bw_state) = run_both(
        forward.direction(checked, aux), backward.direction(checked_backward, aux)
    )
    if backward_x is None:
        check_same_quantization(
            forward.spec("input"), backward.spec("input"), "Give bw its own backward_x."
        )
    if not merge_outputs:
        return (fw_y, bw_y), (fw_state, bw_state)
    check_same_quantization(
        forward.spec("output"), backward.spec("output"), "Use merge_outputs=False."
    )
    return _merged(fw_y, bw_y, len(checked.leading)), (fw_state, bw_state)


def stack(
    layers: Sequence[AnyLayer],
    x: PyTree,
    state: Sequence[State] | None = None,
    *,
    dropout: float | Array = 0.0,
    recurrent_dropout: float | Array = 0.0,
    key: Array | None = None,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: Sequence[State] | None = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[PyTree, list[State]]:
    """Runs layers over a sequence, each on the output of the one before.

    Args:
        layers: A list or tuple. Each entry is a cell that `scan` takes, or a pair `(fw, bw)`
            for a bidirectional layer with merged outputs.
        x: The input, as for `scan`, which also describes the options not listed here.
        state: An entry for each layer. None, for the list or an entry, means zeros.
        dropout: The rate, in [0, 1), at which to drop values between layers. The rest
            are scaled by 1 / (1 - dropout). The last layer's output has no dropout.
            A traced rate cannot be checked, and is clamped to [0, 1].
        recurrent_dropout: The dropout rate for the h that enters each recurrent product. Each
            cell draws one mask for each row, and keeps it for all steps.
        key: A PRNG key, which both kinds of dropout need.
        aux: A second input, for each layer that has `aux_weights`.
        reverse: Run every cell in the other direction. Outputs stay in time order.
        reset_state: An entry for each layer, like `state`.

    Returns:
        The last layer's output, and a list of every layer's state.

    Warns:
        UserWarning: `dropout` is given for a single layer, where it does nothing.
    """
    entries = list(_entries(layers, state, reset_state))
    reverse = checks.flag("reverse", reverse)
    checked = check_sequence(
        x, _starts_with_own_cell(entries), lengths, mask, reset, time_major, checkpoint
    )
    between = is_active("dropout", dropout, key)
    within = is_active("recurrent_dropout", recurrent_dropout, key)
    keys = split_key(key, len(entries)) if key is not None and (between or within) else ()
    if between and len(entries) == 1:
        message = "dropout acts between layers, so it does nothing in a stack of one layer."
        warnings.warn(message, stacklevel=2)
    if aux is not None and not any(_takes_aux(m.cell) for members in entries for m in members):
        raise ValueError("aux is given, but no layer has aux_weights to multiply it by.")

    states = []
    for i, members in enumerate(entries):
        if between and i > 0:
            checked = checked._replace(x=dropped(checked.x, dropout, keys[i]))
        directions = []
        for j, member in enumerate(members):
            factors = None
            if within:
                name = member.names.params
                own_key = jax.random.fold_in(keys[i], j)
                factors = recurrent_factors(member.cell, name, checked, recurrent_dropout, own_key)
            second = aux if _takes_aux(member.cell) else None
            directions.append(member.direction(checked, second, factors))
        if len(directions) == 1:
            results = [directions[0].run(reverse)]
        else:
            results = run_both(*directions[::-1])[::-1] if reverse else run_both(*directions)
        ys, after = zip(*results, strict=True)
        checked = checked._replace(x=_merged(*ys, len(checked.leading)) if len(ys) == 2 else ys[0])
        states.append(after if len(after) == 2 else after[0])
    return checked.x, states


def step(
    layers: Sequence[AnyCell],
    x: PyTree,
    state: Sequence[State] | None = None,
    *,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: Sequence[State] | None = None,
) -> tuple[PyTree, list[State]]:
    """Advances a stack of layers by one time step, as in decoding or streaming.

    Args:
        layers: A list or tuple of cells. No layer can be bidirectional.
        x: One step's input, `[..., I]`. If it is a pytree, the batch's shape is read from the leaf
            with the most axes.
        state: An entry for each layer. None, for the list or an entry, means zeros.
        mask: Bools of the batch's shape. Where False, a row holds its state and outputs zero.
        reset: Bools of the batch's shape. Where True, a row starts again from `reset_state`.
        reset_state: One row's state for each layer. None means zeros.

    Returns:
        The last layer's output, and a list of every layer's state.
    """
    entries = list(_entries(layers, state, reset_state))
    checked = check_step(x, _starts_with_own_cell(entries), mask, reset)
    states = []
    for i, (member, *others) in enumerate(entries):
        if others:
            raise ValueError(
                f"layers[{i}] is bidirectional, but step needs one-way layers: "
                "a backward cell reads the future. Use stack on the whole sequence."
            )
        y, after = one_step(member.cell, checked, member.state, member.reset_state, member.names)
        checked = checked._replace(x=y)
        states.append(after)
    return checked.x, states


def zero_state(
    params: AnyCell | Sequence[AnyLayer], batch_shape: int | Sequence[int] = ()
) -> State:
    """Returns the initial state that `state=None` stands for.

    Pass it to the first of several jitted calls in place of None, so that they all share one trace.

    Args:
        params: A cell, a pair `(fw, bw)` or a list of layers. A cell of your own must have a
            `zero_state()` method that returns one row's state.
        batch_shape: The sizes of the batch axes. An int means one batch axis.
    """
    batch = _batch_shape(batch_shape)

    def of(params: AnyCell | Sequence[AnyLayer], name: str) -> State:
        if _is_group(params):
            states = [of(part, f"{name}[{i}]") for i, part in enumerate(params)]
            return states if name == "params" and isinstance(params, list) else tuple(states)
        if not is_own_cell(params, name):
            specs = cell_of(params).specs(params, name).state
            dtype = current_policy().state_dtype(params)
            return jax.tree.map(lambda spec: spec.zeros(batch, dtype), specs)
        if (row := zero_state_of(params, name)) is None:
            raise TypeError(f"{name} has no zero_state() method that returns one row's state.")
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (*batch, *a.shape)), row)

    return of(params, "params")


def _batch_shape(value: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    for size in sizes:
        if not jax.export.is_symbolic_dim(size):
            checks.count("each size in batch_shape", size, minimum=0)
    return sizes


def _merged(fw_y: PyTree, bw_y: PyTree, leading: int) -> PyTree:
    """Concatenates the directions' outputs, whose first `leading` axes are batch and time."""

    def shapes(y: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.shape[leading:], y)

    pairs = zip(jax.tree.leaves(fw_y), jax.tree.leaves(bw_y), strict=False)
    if not same_structure(fw_y, bw_y) or any(
        min(a.ndim, b.ndim) == leading or a.shape[:-1] != b.shape[:-1] for a, b in pairs
    ):
        raise ValueError(
            f"The two directions' outputs have the shapes {shapes(fw_y)} and {shapes(bw_y)} at "
            "each step, but must differ only in a last axis to be merged."
        )
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b], -1, a.dtype), fw_y, bw_y)


def _is_group(value: object) -> "TypeIs[Sequence[AnyLayer]]":
    """Recognizes a list or tuple of cells. A named tuple that is callable is itself a cell."""
    return isinstance(value, tuple | list) and not callable(value)


def _takes_aux(cell: AnyCell) -> bool:
    return not callable(cell) and getattr(cell, "aux_weights", None) is not None


def _starts_with_own_cell(entries: list[list[_Member]]) -> bool:
    return callable(entries[0][0].cell)


def _pair(
    cells: dict[str, AnyCell],
    state: Sequence[State] | None,
    reset_state: Sequence[State] | None,
    names: Names,
) -> list[_Member]:
    """Returns the two members of a bidirectional layer. `cells` holds its cells by name."""
    states, resets = (
        (None, None) if given is None else items(name, given, 2, "a pair (fw_state, bw_state)")
        for name, given in ((names.state, state), (names.reset_state, reset_state))
    )
    return [
        _Member(cell, states[j], resets[j], Names(name, names.x, f"{names.state}[{j}]"))
        for j, (name, cell) in enumerate(cells.items())
    ]


def _entries(
    layers: Sequence[AnyLayer], state: Sequence[State] | None, reset_state: Sequence[State] | None
) -> Iterator[list[_Member]]:
    """Checks a stack's layers and states, and yields the one or two members of each layer."""
    if not _is_group(layers):
        raise TypeError(
            f"layers must be a list, got {checks.describe(layers)}. Write [a, b] for two "
            "layers and [(fw, bw)] for one bidirectional layer."
        )
    if not layers:
        raise ValueError("layers is empty, but must hold at least one layer.")
    needed = f"a list with an entry for each of {len(layers)} layers"
    states, resets = (
        [None] * len(layers) if given is None else items(name, given, len(layers), needed)
        for name, given in (("state", state), ("reset_state", reset_state))
    )
    outputs: list[tuple[str, VectorSpec]] = []  # the output specs of the layer before
    for i, layer in enumerate(layers):
        names = Names(f"layers[{i}]", f"the output of layers[{i - 1}]" if i else "x", f"state[{i}]")
        if _is_group(layer):
            pair = items(names.params, layer, 2, "a cell or a pair (fw, bw)")
            cells = {f"{names.params}[{j}]": cell for j, cell in enumerate(pair)}
            members = _pair(cells, states[i], resets[i], names)
        else:
            members = [_Member(layer, states[i], resets[i], names)]
        _check_joint(outputs + [member.spec("input") for member in members])
        outputs = [member.spec("output") for member in members]
        yield members
    _check_joint(outputs)


def _check_joint(specs: list[tuple[str, VectorSpec]]) -> None:
    """Checks that the outputs and inputs that meet between two layers are quantized alike."""
    for other in specs[1:]:
        check_same_quantization(specs[0], other, "A stack converts nothing between its layers.")
