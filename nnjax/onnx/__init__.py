"""ONNX models as pure JAX functions, to run and to fine-tune. It needs the `onnx` extra."""

from nnjax._base.interface import TensorInfo
from nnjax.onnx._model import Model, load

__all__ = ["Model", "TensorInfo", "load"]
