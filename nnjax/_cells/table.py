"""Which cell each class of parameters belongs to."""

from nnjax._base import checks
from nnjax._cells.base import Cell
from nnjax._cells.gru import GRU, GRUParams
from nnjax._cells.int8_lstm import INT8_LSTM, Int8LSTMParams, TinyCellParams
from nnjax._cells.lstm import LSTM, LSTMParams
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
    Uint8LSTMParams: UINT8_LSTM,
}


def cell_of(params: object, name: str = "params", kinds: tuple[type, ...] = ()) -> Cell:
    """Looks up the cell, refusing classes other than `kinds` if any are given."""
    kinds = kinds or tuple(CELLS)
    if type(params) not in kinds:
        needed = " or ".join(kind.__name__ for kind in kinds if kind.__module__ == "nnjax")
        raise TypeError(f"{name} must be {needed}, got {checks.describe(params)}.")
    return CELLS[type(params)]
