"""Checks of the fields that several cells have in common."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from nnjax._base import checks
from nnjax._cells.base import Parameters, VectorSpec
from nnjax._numerics.activations import ACTIVATIONS
from nnjax._numerics.quantized import QuantizedWeights


class Fields:
    """Checks the fields of `params` by their names. Errors call the whole object `name`.

    An integer cell passes `dtypes`, the dtype of each array field. Without it the arrays must be
    floats, and most weights may also be `QuantizedWeights`. The `why` that some methods take is
    added to the error, to say where the needed size comes from.
    """

    def __init__(
        self, params: Parameters, name: str, dtypes: Mapping[str, str] | None = None
    ) -> None:
        self.params, self.name, self.dtypes = params, name, dtypes
        if dtypes is None:
            checks.choice(f"{name}.activation", self.get("activation"), ACTIVATIONS)

    def get(self, field: str) -> Any:
        """Returns a field's value, unchecked."""
        return getattr(self.params, field)

    def matrix(self, field: str) -> tuple[int, int]:
        """Checks that a required field is a matrix, and returns its shape."""
        shape = self._array(field).shape
        if len(shape) != 2:
            hint = " Map over stacked parameters with jax.vmap." if len(shape) > 2 else ""
            raise ValueError(
                f"{self.name}.{field} has shape {shape}, but must be a matrix [out, in].{hint}"
            )
        return shape[0], shape[1]

    def columns(self, field: str, rows: int, why: str) -> int:
        """Checks that a matrix has `rows` rows, and returns its number of columns."""
        shape = self.matrix(field)
        if shape[0] != rows:
            raise self.misshapen(field, f"have {rows} rows, {why}")
        return shape[1]

    def inputs(self, rows: int) -> tuple[VectorSpec, VectorSpec | None]:
        """Checks `input_weights`, `aux_weights` and `bias`. Returns the specs of x and aux."""
        why = "one for each row of recurrent_weights"
        x = VectorSpec(self.columns("input_weights", rows, why))
        self.vector("bias", rows, why)
        if getattr(self.params, "aux_weights", None) is None:
            return x, None
        return x, VectorSpec(self.columns("aux_weights", rows, why))

    def vector(self, field: str, size: int, why: str) -> None:
        """Checks that an optional field is None or a vector of `size` values."""
        if self.get(field) is not None:
            checks.shape(f"{self.name}.{field}", self._array(field), (size,), why)

    def misshapen(self, field: str, need: str) -> ValueError:
        return ValueError(
            f"{self.name}.{field} has shape {self._array(field).shape}, but must {need}. "
            "Matrices are [out, in]: transpose a Flax or Keras kernel."
        )

    def scale(self, field: str) -> float:
        return _scale(f"{self.name}.{field}", self.get(field))

    def scales(self, field: str, count: int) -> None:
        """Checks a tuple with a scale for each gate, or one scale for all."""
        name, value = f"{self.name}.{field}", self.get(field)
        needed = f"{name} must be a number or a tuple of {count}, got {checks.describe(value)}."
        if value is None or isinstance(value, list | np.ndarray | jax.Array):
            raise TypeError(needed)
        if isinstance(value, tuple) and len(value) != count:
            raise ValueError(needed)
        for scale in value if isinstance(value, tuple) else (value,):
            _scale(name, scale)

    def zero_point(self, field: str, dtype: str) -> int:
        name, bounds = f"{self.name}.{field}", np.iinfo(dtype)
        value = checks.count(name, self.get(field), bounds.min)
        if value > bounds.max:
            raise ValueError(f"{name} must be at most {bounds.max}, got {value}.")
        return value

    def _array(self, field: str) -> Array:
        """Checks an array field's dtype. Returns the array, or its codes if it is quantized."""
        name, value = f"{self.name}.{field}", self.get(field)
        quantizable = self.dtypes is None and field != "layer_norm_weights" and "weights" in field
        if quantizable and isinstance(value, QuantizedWeights):
            return check_quantized(name, value)
        checks.dtype(name, _leaf(name, value), self.dtypes[field] if self.dtypes else None)
        return value


def _leaf(name: str, value: object) -> Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, got {checks.describe(value)}.")
    if not value.dtype.isnative:
        raise TypeError(f"{name} must be in this machine's byte order, got {value.dtype.str}.")
    return checks.array(name, value)


def _scale(name: str, value: object) -> float:
    scale = checks.number(name, value)
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}.")
    return scale


def check_quantized(name: str, weights: QuantizedWeights) -> Array:
    """Checks the codes and scales of quantized weights, and returns the codes."""
    checks.flag(f"{name}.asymmetric_inputs", weights.asymmetric_inputs)
    values = _leaf(f"{name}.values", weights.values)
    if values.dtype != np.float32:
        checks.dtype(f"{name}.values", values, "int8")
    convert = _leaf if isinstance(weights.scale, np.ndarray) else checks.array
    scale = convert(f"{name}.scale", weights.scale)
    checks.dtype(f"{name}.scale", scale, None)
    if values.ndim and (scale.ndim > 1 or not scale.size or len(values) % scale.size):
        hint = " Map over stacked parameters with jax.vmap." if scale.ndim > 1 else ""
        raise ValueError(
            f"{name}.scale has shape {scale.shape}, but must be a scalar, or a vector whose "
            f"length divides the {len(values)} rows.{hint}"
        )
    if not isinstance(scale, jax.core.Tracer) and not np.isfinite(np.asarray(scale)).all():
        raise ValueError(f"{name}.scale holds NaN or infinity, but must be finite.")
    if values.dtype == np.float32 and not isinstance(values, jax.core.Tracer):
        codes = np.asarray(values)
        if (codes != codes.round().clip(-128, 127)).any():
            raise ValueError(f"{name}.values must be whole numbers from -128 to 127.")
    return values
