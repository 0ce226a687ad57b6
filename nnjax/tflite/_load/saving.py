"""A file again, with other weights."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base.interface import check_storable
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._load import training
from nnjax.tflite._load.weights import Weight, places


def changed_tensors(
    file: File, weights: Mapping[str, Weight], params: Mapping[str, Any]
) -> dict[Key, FileTensor]:
    changed: dict[Key, FileTensor] = {}
    for name, weight in weights.items():
        values, dtype = params[name], weight.stored.dtype
        if np.array_equal(values, weight.parameter(), equal_nan=True):
            continue
        check_storable(name, values, dtype if dtype.kind == "f" else np.dtype(np.float32))
        if weight.trained:
            values = jax.device_get(jax.jit(functools.partial(_codes, weight))(values))
        elif weight.hybrid:
            values, scale = jax.device_get(jax.jit(weight.quantize)(values))
            changed |= {
                key: _with_scale(file.tensor(key), scale) for key in places(file, weight.key)
            }
        tensor = changed.get(weight.key, file.tensor(weight.key))
        changed[weight.key] = tensor._replace(data=values.astype(dtype).view(tensor.dtype))
    return changed


def _codes(weight: Weight, parameter: Array) -> Array:
    return training.codes(weight.tensor, weight.operand(parameter))


def _with_scale(tensor: FileTensor, scale: np.ndarray) -> FileTensor:
    if (old := tensor.quantization) is None:
        return tensor
    scales = np.resize(scale, np.size(old.scale)).tolist()
    return tensor._replace(
        quantization=old._replace(scale=scales[0] if old.axis is None else tuple(scales))
    )
