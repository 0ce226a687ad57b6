"""From `.tflite` models to pure JAX functions, and back. Both ways need the `tflite` extra."""

from nnjax._base.interface import TensorInfo
from nnjax.tflite._export import export
from nnjax.tflite._load.model import Model, load
from nnjax.tflite._quantize import quantize

__all__ = ["Model", "TensorInfo", "export", "load", "quantize"]
