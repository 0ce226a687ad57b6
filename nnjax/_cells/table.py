"""Which cell each class of parameters belongs to."""

from collections.abc import Iterable

from nnjax._base import checks
from nnjax._cells.base import Cell
from nnjax._cells.gru import GRU, GRUParams
from nnjax._cells.int8_lstm import INT8_LSTM, Int8LSTMParams, TinyCellParams
from nnjax._cells.lstm import LSTM, LSTMParams
from nnjax._cells.micro_lstm import MICRO_LSTM, MicroLSTMParams
from nnjax._cells.rnn import RNN, RNNParams
from nnjax._cells.svdf import SVDF, SVDFParams
from nnjax._cells.uint8_lstm import UINT8_LSTM, Uint8LSTMParams

AnyLSTMParams = LSTMParams | Int8LSTMParams | Uint8LSTMParams
Params = RNNParams | GRUParams | SVDFParams | AnyLSTMParams

CELLS: dict[type, Cell] = {
    RNNParams: RNN,
    GRUParams: GRU,
    LSTMParams: LSTM,
    SVDFParams: SVDF,
    Int8LSTMParams: INT8_LSTM,
    TinyCellParams: INT8_LSTM,
    MicroLSTMParams: MICRO_LSTM,
    Uint8LSTMParams: UINT8_LSTM,
}


def is_own_cell(cell: object, name: str) -> bool:
    """Whether it is a user's callable, and not one of the parameter classes."""
    if not callable(cell) and type(cell) not in CELLS:
        raise TypeError(
            f"{name} must be {_listed(CELLS)}, or a callable cell(x, state); "
            f"got {checks.describe(cell)}."
        )
    return callable(cell)


def cell_of(params: object, name: str = "params", kinds: tuple[type, ...] = ()) -> Cell:
    """Looks up the cell, refusing classes other than `kinds` if any are given."""
    kinds = kinds or tuple(CELLS)
    if type(params) not in kinds:
        raise TypeError(f"{name} must be {_listed(kinds)}, got {checks.describe(params)}.")
    return CELLS[type(params)]


def _listed(kinds: Iterable[type]) -> str:
    return " or ".join(kind.__name__ for kind in kinds if kind.__module__ == "nnjax")
