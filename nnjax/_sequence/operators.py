"""The operators of a single cell: over a sequence, and for one step."""

from typing import Any, get_args

from jax import Array
from jax.typing import ArrayLike

from nnjax._base import checks
from nnjax._cells.base import State
from nnjax._cells.gru import GRUParams
from nnjax._cells.lstm import LSTMState
from nnjax._cells.rnn import RNNParams
from nnjax._cells.svdf import SVDFParams
from nnjax._cells.table import AnyLSTMParams, cell_of
from nnjax._numerics.policy import current_policy
from nnjax._sequence.arguments import Frame, Names, cell_arguments, sequence_frame, step_frame
from nnjax._sequence.driver import run_sequence, run_step


def over_sequence(
    params: Any, frame: Frame, state: Any, aux: Any, reverse: bool, names: Names
) -> tuple[Array, State]:
    arguments = cell_arguments(params, frame, state, aux, names)
    reverse = checks.flag("reverse", reverse)
    return run_sequence(params, *arguments, frame.timing, reverse=reverse, policy=current_policy())


def one_step(params: Any, frame: Frame, state: Any, aux: Any, names: Names) -> tuple[Array, State]:
    arguments = cell_arguments(params, frame, state, aux, names)
    return run_step(params, *arguments, frame.timing, policy=current_policy())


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
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, LSTMState]:
    """Runs an LSTM over a sequence. `LSTMParams` has the equations.

    Args:
        params: The layer. `Int8LSTMParams` and `Uint8LSTMParams` take integer x.
        x: `[..., T, I]`, with any number of batch axes, or `[T, ..., I]` if time-major.
        state: The state before the first step. None means zeros.
        aux: A second input, laid out like x, for a layer with `aux_weights`.
        reverse: Run from the last step to the first. Outputs stay in time order.
        lengths: Integers of the batch's shape. Steps from a row's length on are
            excluded. A length below 0 acts as 0, and one above T as T.
        mask: Bools of x's shape without the last axis. False excludes a step. An
            excluded step holds the state and outputs zero, and its input, even NaN,
            reaches no output and no gradient.
        reset: Bools of the same shape. True marks the first step of a new segment:
            the state that would cross into or out of it from the step before is zeroed.
        time_major: Whether time is the first axis of x, aux, mask, reset and y.
        checkpoint: For gradients, keep a state every so many steps and recompute the rest.

    Returns:
        y, laid out like x and of its dtype, and the state after the last step taken.
    """
    cell_of(params, kinds=get_args(AnyLSTMParams))
    frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, frame, state, aux, reverse, Names())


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
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs a plain RNN over a sequence. See `RNNParams`, and `lstm` for the arguments."""
    cell_of(params, kinds=(RNNParams,))
    frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, frame, state, aux, reverse, Names())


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
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs a GRU over a sequence. See `GRUParams`, and `lstm` for the arguments."""
    cell_of(params, kinds=(GRUParams,))
    frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, frame, state, aux, reverse, Names())


def svdf(
    params: SVDFParams,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    time_major: bool = False,
    checkpoint: int | None = None,
) -> tuple[Array, Array]:
    """Runs an SVDF over a sequence. See `SVDFParams`, and `lstm` for the arguments."""
    cell_of(params, kinds=(SVDFParams,))
    frame = sequence_frame(x, lengths, mask, reset, time_major, checkpoint)
    return over_sequence(params, frame, state, None, reverse, Names())


def lstm_cell(
    params: AnyLSTMParams,
    x: ArrayLike,
    state: LSTMState | None = None,
    *,
    aux: ArrayLike | None = None,
) -> tuple[Array, LSTMState]:
    """Takes one step of an LSTM on x, `[..., I]`. Returns the output and the new state."""
    cell_of(params, kinds=get_args(AnyLSTMParams))
    return one_step(params, step_frame(x), state, aux, Names())


def rnn_cell(
    params: RNNParams, x: ArrayLike, state: ArrayLike | None = None, *, aux: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of an RNN on x, `[..., I]`. Returns the output and the new state."""
    cell_of(params, kinds=(RNNParams,))
    return one_step(params, step_frame(x), state, aux, Names())


def gru_cell(
    params: GRUParams, x: ArrayLike, state: ArrayLike | None = None, *, aux: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of a GRU on x, `[..., I]`. Returns the output and the new state."""
    cell_of(params, kinds=(GRUParams,))
    return one_step(params, step_frame(x), state, aux, Names())


def svdf_cell(
    params: SVDFParams, x: ArrayLike, state: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Takes one step of an SVDF on x, `[..., I]`. Returns the output and the new state."""
    cell_of(params, kinds=(SVDFParams,))
    return one_step(params, step_frame(x), state, None, Names())
