"""The operators that run a single cell, over a sequence or for one step."""

from collections.abc import Callable
from typing import get_args

from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._cells.base import Parameters, State
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMState
from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import AnyCell, AnyLSTMParams, cell_of, is_own_cell
from nnjax._numerics.policy import current_policy
from nnjax._sequence import own_cell
from nnjax._sequence.arguments import (
    CheckedInput,
    Names,
    cell_arguments,
    check_sequence,
    check_step,
    check_unambiguous,
    check_until,
    check_without_input,
)
from nnjax._sequence.built_in import Inputs, run_sequence, run_step, run_until
from nnjax._sequence.driver import Until, drive_own_step, drive_sequence


def over_sequence(
    cell: AnyCell,
    checked: CheckedInput,
    state: State,
    reset_state: State,
    names: Names,
    *,
    reverse: bool,
    aux: ArrayLike | None = None,
    dropout: Array | None = None,
    until: Until | None = None,
) -> tuple[PyTree, State]:
    """Checks a built-in or user's cell, and runs it over an input that is already checked."""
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
    cell: AnyCell,
    checked: CheckedInput,
    state: State,
    reset_state: State,
    names: Names,
    aux: ArrayLike | None = None,
) -> tuple[PyTree, State]:
    """Works like `over_sequence`, for an input that has no time axis."""
    if is_own_cell(cell, names.params):
        own_cell.create_variables(cell, checked, state, reset_state, names)
        prepared = own_cell.prepare(cell, checked, state, reset_state, names)
        return drive_own_step(*prepared, checked.options, checked.batch)
    x, aux, state, reset_state = cell_arguments(cell, checked, aux, state, reset_state, names)
    return run_step(
        cell, reset_state, Inputs(x, aux), state, checked.options, policy=current_policy()
    )


def scan(
    cell: AnyCell,
    x: PyTree,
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
) -> tuple[PyTree, State]:
    """Runs any cell over a batch of sequences, on the compiled kernel where it can.

    Args:
        cell: One of nnjax's parameter classes, or a callable `cell(x, state) -> (y, state)`
            that is written for one row and one step. It may close over weights that are being
            differentiated. Flax's cells, which put the state first, can be passed as they are.
            Any other cell whose first parameter is named `carry` is refused.
        x: A pytree. Each leaf is `[*batch, T, ...]`, or `[T, *batch, ...]` if time-major.
            It may be None, as for a decoder that feeds on its own output. The cell then gets None.
        state: The state before the first step, a pytree whose leaves start with the batch axes.
            None means zeros for a built-in cell, and `cell.zero_state()` for a cell of your own.
            A leaf without batch axes is broadcast. For a cell of your own, that requires
            `zero_state()` or `reset_state`, which show the shape of one row's state.
        length: The number of steps, T. It is static, and is needed only if x is None.
        until: A function of one row's state that returns a bool. It is called before each step.
            Once it is true, the row's remaining steps are excluded, as if by `mask`. The loop ends
            when all rows have ended, and the gradient is that of the steps that ran.
        reverse: Run from the last step to the first. Outputs stay in time order.
        batch_ndim: The number of batch axes. By default, the leaf of x with the most axes is
            read as `[..., T, I]`. If x is None, it counts the state's batch axes, and may be
            left out only if the state has none.
        lengths: Integers of the batch's shape. Steps from a row's length on are
            excluded. A length below 0 acts as 0, and one above T as T.
        mask: Bools with the batch and time axes of x. False excludes a step. An
            excluded step holds the state and outputs zero, and its input, even NaN,
            reaches no output and no gradient.
        reset: Bools shaped like `mask`. True at step t starts a new segment: the state that would
            pass between steps t - 1 and t, in either direction, is replaced by `reset_state`.
        reset_state: The state after a reset, without batch axes. It is differentiable.
            None means `cell.zero_state()` if there is one, and otherwise zeros.
        time_major: Whether time is the first axis of x, mask, reset and y.
        checkpoint: To save memory in gradients, store the state only once in this many steps, and
            recompute the steps in between.

    Returns:
        The ys, laid out like x, and the state after the last step taken.
    """
    options = lengths, mask, reset, time_major, checkpoint
    names = Names("cell")
    if x is not None:
        is_tree = is_own_cell(cell, "cell")
        checked = check_sequence(x, is_tree, *options, batch_ndim=batch_ndim, length=length)
        if is_tree and batch_ndim is None:
            check_unambiguous(checked, state)
    elif is_own_cell(cell, "cell"):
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


def lstm(
    params: AnyLSTMParams,
    x: ArrayLike,
    state: LSTMState | None = None,
    *,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, LSTMState]:
    """Runs an LSTM over a batch of sequences. `LSTMParams` has the equations.

    `scan` describes the options in more detail.

    Args:
        params: The layer. `Int8LSTMParams` and `Uint8LSTMParams` take integer x.
        x: `[..., T, I]`, with any number of batch axes, or `[T, ..., I]` if time-major.
        state: The state before the first step, with or without batch axes. None means zeros.
        aux: A second input, laid out like x, for a layer that has `aux_weights`.
        reverse: Run from the last step to the first. Outputs stay in time order.
        lengths: Integers of the batch's shape. Steps from a row's length on are excluded.
        mask: Bools with the batch and time axes of x. False excludes a step, which then holds
            the state and outputs zero.
        reset: Bools shaped like `mask`. True marks the first step of a new segment.
        reset_state: The state that each new segment starts from, without batch axes. None means
            zeros.
        time_major: Whether time is the first axis of x, aux, mask, reset and y.
        checkpoint: To save memory in gradients, store the state only once in this many steps, and
            recompute the steps in between.

    Returns:
        y, laid out like x and of its dtype, and the state after the last step taken.
    """
    cell_of(params, kinds=get_args(AnyLSTMParams))
    checked = check_sequence(x, False, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, checked, state, reset_state, Names(), reverse=reverse, aux=aux)


def rnn(
    params: RNNParams,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs a plain RNN over a batch of sequences. `RNNParams` has the equations.

    The arguments and results are those of `lstm`, except that the state is one array, h.
    """
    cell_of(params, kinds=(RNNParams,))
    checked = check_sequence(x, False, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, checked, state, reset_state, Names(), reverse=reverse, aux=aux)


def gru(
    params: GRUParams,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs a GRU over a batch of sequences. `GRUParams` has the equations.

    The arguments and results are those of `lstm`, except that the state is one array, h.
    """
    cell_of(params, kinds=(GRUParams,))
    checked = check_sequence(x, False, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, checked, state, reset_state, Names(), reverse=reverse, aux=aux)


def svdf(
    params: SVDFParams,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    aux: ArrayLike | None = None,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    reset_state: State = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs an SVDF over a batch of sequences. `SVDFParams` has the equations.

    The arguments and results are those of `lstm`, except that the state is one array, which
    holds the filters' memory. An SVDF has no second input, so `aux` must be None.
    """
    cell_of(params, kinds=(SVDFParams,))
    checked = check_sequence(x, False, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, checked, state, reset_state, Names(), reverse=reverse, aux=aux)


def _step_operator(
    kinds: tuple[type, ...], params: Parameters, x: ArrayLike, state: State, aux: ArrayLike | None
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
