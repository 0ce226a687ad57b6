"""Android's Neural Networks API on JAX: build a `Model`, compile it, and execute it."""

from nnjax.nnapi._codes import FuseCode, NNAPIError, OperandCode, OperationCode, ResultCode
from nnjax.nnapi._execution import Compilation, Execution
from nnjax.nnapi._model import Model

__all__ = [
    "Compilation",
    "Execution",
    "FuseCode",
    "Model",
    "NNAPIError",
    "OperandCode",
    "OperationCode",
    "ResultCode",
]
