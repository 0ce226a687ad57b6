"""`.tflite` models as pure JAX functions. Reading and writing them needs the `tflite` extra."""

from nnjax.tflite._model import Model, TensorInfo, load

__all__ = ["Model", "TensorInfo", "load"]
