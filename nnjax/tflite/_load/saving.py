"""Turns tuned parameters back into a file's tensors, for `Model.save`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnjax._base.interface import check_storable
from nnjax.tflite._format.graph import File, FileTensor, Key
from nnjax.tflite._load import floats
from nnjax.tflite._load.runner import Runner
from nnjax.tflite._load.training import Grid
from nnjax.tflite._load.weights import places


def changed_tensors(
    file: File, runner: Runner, params: Mapping[str, np.ndarray]
) -> dict[Key, FileTensor]:
    """Returns each tensor whose data or scale `params` changes, in its new form, by key."""
    scales = dict(_changed_scales(runner, params))
    changed = {key: _with_scale(file.tensor(key), scale) for key, scale in scales.items()}
    weights = {weight.key for weight in runner.weights.values()}
    # A constant that is not a weight keeps its real values, so a new scale gives it new codes.
    for key in scales.keys() - weights:
        if (tensor := file.tensor(key)).data is not None:
            codes = _codes(tensor, jnp.asarray, floats.real(tensor, tensor.data), scales[key])
            changed[key] = changed[key]._replace(data=codes.astype(tensor.dtype))
    for name, weight in runner.weights.items():
        values = params[name]
        dtype = weight.stored.dtype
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


def _changed_scales(
    runner: Runner, params: Mapping[str, np.ndarray]
) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields the key and the new scale of each tensor whose learned scale has changed."""
    for scale in runner.scales.values():
        for name in scale.parameters:
            check_storable(name, params[name], np.dtype(np.float32))
        if not np.array_equal(value := scale.value(params), scale.stored):
            yield from ((key, value) for key in scale.tensors)


def _codes(
    tensor: FileTensor,
    operand: Callable[[Array], Any],
    values: np.ndarray,
    scale: np.ndarray | None,
) -> np.ndarray:
    """Returns the codes for a constant's `values`, exactly as the trainable model rounds them."""
    rounded = jax.jit(lambda values, scale: Grid.of(tensor, scale).nearest_codes(operand(values)))
    return np.asarray(rounded(values, scale))


def _with_scale(tensor: FileTensor, scale: np.ndarray) -> FileTensor:
    if (old := tensor.quantization) is None:
        return tensor
    scales = np.resize(scale, np.size(old.scale)).tolist()
    return tensor._replace(
        quantization=old._replace(scale=scales[0] if old.axis is None else tuple(scales))
    )
