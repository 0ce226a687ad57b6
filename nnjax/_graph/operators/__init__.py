"""The graph's operators, by name.

Each is called as `operator(outputs, *tensors, **options)`. `outputs` has the `Operand`s that it
writes, which give the results' types and scales. Inputs go by position, and options by keyword.
"""

import functools

from nnjax._graph.graph import Operator
from nnjax._graph.operators import (
    codes,
    control,
    dense,
    element_wise,
    indexing,
    integer_cells,
    lstm,
    reductions,
    rnn,
    shapes,
    windows,
)

OPERATORS: dict[str, Operator] = {
    "RNN": rnn.rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": rnn.rnn,
    "BIDIRECTIONAL_SEQUENCE_RNN": rnn.bidirectional_rnn,
    "SVDF": rnn.svdf,
    "LSTM": lstm.lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm.lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": lstm.bidirectional_lstm,
    "BASIC_LSTM": integer_cells.basic_lstm,
    "QUANTIZED_LSTM": integer_cells.int8_lstm,
    "QUANTIZED_SVDF": integer_cells.svdf,
    "FULLY_CONNECTED": dense.fully_connected,
    "BATCH_MATMUL": dense.batch_matmul,
    "CONV_2D": functools.partial(windows.convolution, depthwise=False),
    "DEPTHWISE_CONV_2D": functools.partial(windows.convolution, depthwise=True),
    "TRANSPOSE_CONV": windows.transposed_convolution,
    "AVERAGE_POOL_2D": functools.partial(windows.pool, average=True),
    "MAX_POOL_2D": functools.partial(windows.pool, average=False),
    "QUANTIZE": codes.quantize,
    "DEQUANTIZE": codes.dequantize,
    "WHILE": control.while_loop,
    "IF": control.branch,
    **element_wise.ELEMENT_WISE,
    **indexing.INDEXING,
    **reductions.REDUCTIONS,
    **shapes.SHAPES,
}
