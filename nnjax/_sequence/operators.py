"""The operators of a single cell: over a sequence, and for one step."""

import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, Unpack, get_args

from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._cells.base import State
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMState
from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import AnyLSTMParams, cell_of, is_own_cell
from nnjax._numerics.policy import current_policy
from nnjax._sequence import own_cell
from nnjax._sequence.arguments import (
    CheckedInput,
    Names,
    cell_arguments,
    check_sequence,
    check_step,
    check_until,
    check_without_input,
)
from nnjax._sequence.built_in import Inputs, run_sequence, run_step, run_until
from nnjax._sequence.driver import Until, drive_own_step, drive_sequence

F = TypeVar("F", bound=Callable[..., Any])


def over_sequence(
    cell: Any,
    checked: CheckedInput,
    state: Any,
    reset_state: Any,
    names: Names,
    *,
    reverse: bool,
    aux: Any = None,
    dropout: Array | None = None,
    until: Until | None = None,
) -> tuple[Any, State]:
    reverse = checks.flag("reverse", reverse)
    if is_own_cell(cell, names.params):
        if aux is not None:
            raise ValueError(f"aux is given, but {names.params} takes none. Make it a part of x.")
        prepared = own_cell.prepare(cell, checked, state, reset_state, names)
        loop = checked.options.loop(reverse=reverse)
        return drive_sequence(
            *prepared, checked.options, checked.leading, loop, is_own_cell=True, until=until
        )
    x, aux, state, reset_state = cell_arguments(cell, checked, aux, state, reset_state, names)
    arguments = cell, reset_state, Inputs(x, aux, dropout), state, checked.options
    if until is not None:
        return run_until(*arguments, reverse=reverse, policy=current_policy(), until=until)
    return run_sequence(*arguments, reverse=reverse, policy=current_policy())


def one_step(
    cell: Any, checked: CheckedInput, state: Any, reset_state: Any, names: Names, aux: Any = None
) -> tuple[Any, State]:
    if is_own_cell(cell, names.params):
        own_cell.create_variables(cell, checked, state, reset_state, names)
        prepared = own_cell.prepare(cell, checked, state, reset_state, names)
        return drive_own_step(*prepared, checked.options, checked.batch)
    x, aux, state, reset_state = cell_arguments(cell, checked, aux, state, reset_state, names)
    return run_step(
        cell, reset_state, Inputs(x, aux), state, checked.options, policy=current_policy()
    )


def scan(
    cell: Any,
    x: Any,
    state: State = None,
    *,
    length: int | None = None,
    until: Callable[[State], ArrayLike] | None = None,
    reverse: bool = False,
    batch_ndim: int | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, State]:
    """Runs any cell over a batch of sequences, on the compiled kernel where it can.

    Args:
        cell: One of nnjax's parameter classes, or a callable `cell(x, state) -> (y, state)`
            that is written for one row and one step. It may close over weights that are being
            differentiated. Flax's cells, which put the state first, can be passed as they are.
            Any other cell whose first parameter is named `carry` is refused.
        x: A pytree. Each leaf is `[*batch, T, ...]`, or `[T, *batch, ...]` if time-major.
            It may be None, as for a decoder that feeds on its own output. The cell then gets None.
        state: The state before the first step, a pytree whose leaves start with the batch axes.
            None means zeros for a built-in cell, and `cell.zero_state()` for another. Where that
            or `reset_state` gives one row's shape, a leaf without batch axes is broadcast.
        length: The number of steps, T. It is static, and is needed only if x is None.
        until: A function of one row's state that returns a bool. It is asked before each step.
            Once it is true, the row's other steps are excluded, as by `mask`. The loop ends when
            all rows have, and the gradient is that of the steps that ran.
        reverse: Run from the last step to the first. Outputs stay in time order.
        batch_ndim: The number of batch axes. By default, the leaf of x with the most axes is
            read as `[..., T, I]`. If x is None, it counts the state's batch axes, and may be
            left out only for a single row.
        lengths: Integers of the batch's shape. Steps from a row's length on are
            excluded. A length below 0 acts as 0, and one above T as T.
        mask: Bools with the batch and time axes of x. False excludes a step. An
            excluded step holds the state and outputs zero, and its input, even NaN,
            reaches no output and no gradient.
        reset: Bools of the same shape. True marks the first step of a new segment: the
            state that would cross into or out of it from the step before is replaced.
        reset_state: One row's state, which a reset puts in place. It is differentiable.
            None means `cell.zero_state()` if there is one, and otherwise zeros.
        time_major: Whether time is the first axis of x, mask, reset and y.
        checkpoint: For gradients, keep a state every so many steps and recompute the rest.

    Returns:
        The ys, laid out like x, and the state after the last step taken.
    """
    options = lengths, mask, reset, time_major, checkpoint
    names, is_own = Names("cell"), is_own_cell(cell, "cell")
    if x is not None:
        checked = check_sequence(x, is_own, *options, batch_ndim=batch_ndim, length=length)
    elif is_own:
        batched = own_cell.batched_leaves(cell, state, reset_state, names)
        checked = check_without_input(batched, length, batch_ndim, *options)
    else:
        raise ValueError(
            f"x is None, but cell is of type {type(cell).__name__}, which needs an input. To feed "
            "it its own output, call its step, such as nnjax.lstm_cell, in a cell of your own."
        )
    stop = None if until is None else check_until(until)
    own_cell.create_variables(cell, checked, state, reset_state, names)
    return over_sequence(cell, checked, state, reset_state, names, reverse=reverse, until=stop)


class Options(TypedDict, total=False):
    """The options of `scan` but `batch_ndim`, `length` and `until`, and `aux`."""

    aux: ArrayLike | None
    reverse: bool
    lengths: ArrayLike | None
    mask: ArrayLike | None
    reset: ArrayLike | None
    reset_state: State
    time_major: bool
    checkpoint: int | None


def _sequence_operator(
    kinds: tuple[type, ...],
    params: Any,
    x: ArrayLike,
    state: State,
    *,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, State]:
    cell_of(params, kinds=kinds)
    checked = check_sequence(x, False, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, checked, state, reset_state, Names(), reverse=reverse, aux=aux)


def _listing_options(f: F) -> F:
    """Spells `**options` out in the signature, for `help` and for jit's `static_argnames`."""
    own, shared = inspect.signature(f), inspect.signature(_sequence_operator).parameters.values()
    options = (option for option in shared if option.kind is option.KEYWORD_ONLY)
    vars(f)["__signature__"] = own.replace(parameters=[*[*own.parameters.values()][:-1], *options])
    return f


@_listing_options
def lstm(
    params: AnyLSTMParams, x: ArrayLike, state: LSTMState | None = None, **options: Unpack[Options]
) -> tuple[Array, LSTMState]:
    """`scan` for an LSTM. `LSTMParams` has the equations.

    Args:
        params: The layer. `Int8LSTMParams` and `Uint8LSTMParams` take integer x.
        x: `[..., T, I]`, with any number of batch axes, or `[T, ..., I]` if time-major.
        state: The state before the first step, with or without batch axes. None means zeros.
        **options: Those of `scan` but `batch_ndim`, `length` and `until`. Also `aux`: a second
            input, laid out like x, for a layer with `aux_weights`.

    Returns:
        y, laid out like x and of its dtype, and the state after the last step taken.
    """
    return _sequence_operator(get_args(AnyLSTMParams), params, x, state, **options)


@_listing_options
def rnn(
    params: RNNParams, x: ArrayLike, state: ArrayLike | None = None, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """`scan` for a plain RNN. See `RNNParams`, and `lstm` for the arguments."""
    return _sequence_operator((RNNParams,), params, x, state, **options)


@_listing_options
def gru(
    params: GRUParams, x: ArrayLike, state: ArrayLike | None = None, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """`scan` for a GRU. See `GRUParams`, and `lstm` for the arguments."""
    return _sequence_operator((GRUParams,), params, x, state, **options)


@_listing_options
def svdf(
    params: SVDFParams, x: ArrayLike, state: ArrayLike | None = None, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """`scan` for an SVDF. See `SVDFParams`, and `lstm` for the arguments."""
    return _sequence_operator((SVDFParams,), params, x, state, **options)


def _step_operator(
    kinds: tuple[type, ...], params: Any, x: ArrayLike, state: State, aux: ArrayLike | None
) -> tuple[Array, State]:
    cell_of(params, kinds=kinds)
    return one_step(params, check_step(x, False), state, None, Names(), aux)


def lstm_cell(
    params: AnyLSTMParams,
    x: ArrayLike,
    state: LSTMState | None = None,
    *,
    aux: ArrayLike | None = None,
) -> tuple[Array, LSTMState]:
    """Takes one step of an LSTM on x, `[..., I]`. Returns the output and the new state."""
    return _step_operator(get_args(AnyLSTMParams), params, x, state, aux)


def rnn_cell(
    params: RNNParams, x: ArrayLike, state: ArrayLike | None = None, *, aux: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of an RNN on x, `[..., I]`. Returns the output and the new state."""
    return _step_operator((RNNParams,), params, x, state, aux)


def gru_cell(
    params: GRUParams, x: ArrayLike, state: ArrayLike | None = None, *, aux: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of a GRU on x, `[..., I]`. Returns the output and the new state."""
    return _step_operator((GRUParams,), params, x, state, aux)


def svdf_cell(
    params: SVDFParams, x: ArrayLike, state: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of an SVDF on x, `[..., I]`. Returns the output and the new state."""
    return _step_operator((SVDFParams,), params, x, state, None)
