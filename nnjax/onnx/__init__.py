"""From ONNX models to pure JAX functions, and their tuned weights back. It needs the `onnx` extra."""

from nnjax._base.interface import TensorInfo
from nnjax.onnx._model import Model, load

__all__ = ["Model", "TensorInfo", "load"]
