"""The table from each parameter class to its cell, and the types of what can be run as a cell."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nnjax._base import checks
from nnjax._base.types import PyTree
from nnjax._cells.base import Cell, Parameters, State
from nnjax._cells.gru import GRU, GRUParams
from nnjax._cells.int8_lstm import INT8_LSTM, Int8LSTMParams, TinyCellParams
from nnjax._cells.lstm import LSTM, LSTMParams
from nnjax._cells.micro_lstm import MICRO_LSTM, MicroLSTMParams
from nnjax._cells.rnn import RNN, RNNParams
from nnjax._cells.svdf import SVDF, SVDFParams
from nnjax._cells.uint8_lstm import UINT8_LSTM, Uint8LSTMParams

if TYPE_CHECKING:
    from typing_extensions import TypeIs

AnyLSTMParams = LSTMParams | Int8LSTMParams | Uint8LSTMParams
Params = RNNParams | GRUParams | SVDFParams | AnyLSTMParams

# A user's own cell: `(x, state) -> (y, state)`, for one row at one time.
OwnCell = Callable[[PyTree, State], tuple[PyTree, State]]
# What `scan` can run: the parameters of a built-in cell, or a user's own cell.
AnyCell = Parameters | OwnCell

CELLS: dict[type, Cell[Any]] = {
    RNNParams: RNN,
    GRUParams: GRU,
    LSTMParams: LSTM,
    SVDFParams: SVDF,
    Int8LSTMParams: INT8_LSTM,
    TinyCellParams: INT8_LSTM,
    MicroLSTMParams: MICRO_LSTM,
    Uint8LSTMParams: UINT8_LSTM,
}


def is_own_cell(cell: AnyCell, name: str) -> "TypeIs[OwnCell]":
    """Returns True for a user's callable and False for built-in parameters. Refuses all else."""
    if not callable(cell) and type(cell) not in CELLS:
        raise TypeError(
            f"{name} must be {_listed(CELLS)}, or a callable cell(x, state); "
            f"got {checks.describe(cell)}."
        )
    return callable(cell)


def cell_of(params: object, name: str = "params", kinds: tuple[type, ...] = ()) -> Cell[Any]:
    """Returns the cell for `params`. If `kinds` is given, the class must be one of those."""
    kinds = kinds or tuple(CELLS)
    if type(params) not in kinds:
        raise TypeError(f"{name} must be {_listed(kinds)}, got {checks.describe(params)}.")
    return CELLS[type(params)]


def _listed(kinds: Iterable[type]) -> str:
    """Lists the names of the public classes among `kinds`, for an error message."""
    return " or ".join(kind.__name__ for kind in kinds if kind.__module__ == "nnjax")
