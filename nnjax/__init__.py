"""Recurrent networks for JAX that compute what Android NNAPI, LiteRT and TFLite Micro compute."""

from nnjax import c, nnapi, onnx, tflite
from nnjax._base.implementation import implementation
from nnjax._cells.gru import GRUParams, init_gru
from nnjax._cells.int8_lstm import Int8LSTMParams
from nnjax._cells.lstm import LSTMParams, LSTMState, init_lstm
from nnjax._cells.quantization import dequantize, fake_quantize, quantize
from nnjax._cells.rnn import RNNParams, init_rnn
from nnjax._cells.svdf import SVDFParams, init_svdf
from nnjax._cells.uint8_lstm import Uint8LSTMParams
from nnjax._frameworks.flax import from_flax
from nnjax._frameworks.keras import from_keras
from nnjax._frameworks.to_torch import to_torch
from nnjax._frameworks.torch import from_torch
from nnjax._loop.explain import explain
from nnjax._numerics.policy import with_policy
from nnjax._numerics.quantized import QuantizedWeights
from nnjax._sequence.layers import bidirectional, stack, step, zero_state
from nnjax._sequence.operators import (
    gru,
    gru_cell,
    lstm,
    lstm_cell,
    rnn,
    rnn_cell,
    scan,
    svdf,
    svdf_cell,
)
from nnjax._top_k import top_k

__version__ = "0.3.0"

__all__ = [
    "GRUParams",
    "Int8LSTMParams",
    "LSTMParams",
    "LSTMState",
    "QuantizedWeights",
    "RNNParams",
    "SVDFParams",
    "Uint8LSTMParams",
    "bidirectional",
    "c",
    "dequantize",
    "explain",
    "fake_quantize",
    "from_flax",
    "from_keras",
    "from_torch",
    "gru",
    "gru_cell",
    "implementation",
    "init_gru",
    "init_lstm",
    "init_rnn",
    "init_svdf",
    "lstm",
    "lstm_cell",
    "nnapi",
    "onnx",
    "quantize",
    "rnn",
    "rnn_cell",
    "scan",
    "stack",
    "step",
    "svdf",
    "svdf_cell",
    "tflite",
    "to_torch",
    "top_k",
    "with_policy",
    "zero_state",
]
