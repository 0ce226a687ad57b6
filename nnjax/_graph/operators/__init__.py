"""The table of operators.

Each is `operator(outputs, *tensors, **options)`: tensors by position, options by keyword.
"""

from collections.abc import Callable
from typing import Any

from nnjax._graph.operators import arithmetic, integer_lstm, lstm, rnn, search

OPERATORS: dict[str, Callable[..., Any]] = {
    "RNN": rnn.rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": rnn.sequence_rnn,
    "BIDIRECTIONAL_SEQUENCE_RNN": rnn.bidirectional_rnn,
    "SVDF": rnn.svdf,
    "LSTM": lstm.lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm.sequence_lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": lstm.bidirectional_lstm,
    "BASIC_LSTM": integer_lstm.basic_lstm,
    "QUANTIZED_LSTM": integer_lstm.int8_lstm,
    "TOPK_V2": search.top_k,
    "ADD": arithmetic.add,
}
