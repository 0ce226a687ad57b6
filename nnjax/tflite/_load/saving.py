"""A file again, with other weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.interface import check_storable
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._load import floats
from nnjax.tflite._load.program import Program
from nnjax.tflite._load.training import Grid
from nnjax.tflite._load.weights import places


def changed_tensors(
    file: File, program: Program, params: Mapping[str, Any]
) -> dict[Key, FileTensor]:
    scales = dict(_changed_scales(program, params))
    changed = {key: _with_scale(file.tensor(key), scale) for key, scale in scales.items()}
    weights = {weight.key for weight in program.weights.values()}
    for key in scales.keys() - weights:
        if (tensor := file.tensor(key)).data is not None:
            codes = _codes(tensor, jnp.asarray, floats.real(tensor, tensor.data), scales[key])
            changed[key] = changed[key]._replace(data=codes.astype(tensor.dtype))
    for name, weight in program.weights.items():
        values, dtype = params[name], weight.stored.dtype
        if weight.key not in scales and np.array_equal(values, weight.parameter(), equal_nan=True):
            continue
        check_storable(name, values, dtype if dtype.kind == "f" else np.dtype(np.float32))
        if weight.trained:
            values = _codes(weight.tensor, weight.operand, values, scales.get(weight.key))
        elif weight.hybrid:
            values, scale = jax.device_get(jax.jit(weight.quantize)(values))
            changed |= {
                key: _with_scale(file.tensor(key), scale) for key in places(file, weight.key)
            }
        tensor = changed.get(weight.key, file.tensor(weight.key))
        changed[weight.key] = tensor._replace(data=values.astype(dtype).view(tensor.dtype))
    return changed


def _changed_scales(program: Program, params: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    for scale in program.scales.values():
        for name in scale.parameters:
            check_storable(name, params[name], np.dtype(np.float32))
        if not np.array_equal(value := scale.value(params), scale.stored):
            yield from ((key, value) for key in scale.tensors)


def _codes(
    tensor: FileTensor, operand: Callable[[Array], Array], values: np.ndarray, scale: Any
) -> np.ndarray:
    """The codes that a call of the trainable model gives this constant."""
    rounded = jax.jit(lambda values, scale: Grid.of(tensor, scale).nearest_codes(operand(values)))
    return np.asarray(rounded(values, scale))


def _with_scale(tensor: FileTensor, scale: np.ndarray) -> FileTensor:
    if (old := tensor.quantization) is None:
        return tensor
    scales = np.resize(scale, np.size(old.scale)).tolist()
    return tensor._replace(
        quantization=old._replace(scale=scales[0] if old.axis is None else tuple(scales))
    )
