"""Drawing and checking the weights that several cells have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnjax import _checks
from nnjax._numerics.activations import ACTIVATIONS


def split_key(key: Array, count: int) -> Array:
    try:
        return jax.random.split(key, count)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"key must be one PRNG key, such as jax.random.key(0); got {_checks.describe(key)}."
        ) from error


def glorot(key: Array, rows: int, columns: int, dtype: DTypeLike, gates: int = 1) -> Array:
    """`[gates * rows, columns]`, each gate's block Glorot-uniform."""
    limit = (6 / (rows + columns)) ** 0.5
    shape = gates * rows, columns
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit).astype(dtype)


def init_gates(
    key: Array,
    gates: int,
    input_size: int,
    units: int,
    output_size: int,
    aux_size: int | None,
    dtype: DTypeLike,
) -> dict[str, Any]:
    """Glorot-uniform input weights, orthogonal recurrent weights and a zero bias."""
    _checks.count("input_size", input_size)
    _checks.count("units", units)
    _checks.float_dtype("dtype", dtype)
    input_key, recurrent_key, aux_key = split_key(key, 3)
    recurrent = jax.random.orthogonal(recurrent_key, units, (gates,), jnp.float32, m=output_size)
    weights = {
        "input_weights": glorot(input_key, units, input_size, dtype, gates),
        "recurrent_weights": recurrent.reshape(-1, output_size).astype(dtype),
        "bias": jnp.zeros(gates * units, dtype),
    }
    if aux_size is not None:
        _checks.count("aux_size", aux_size)
        weights["aux_weights"] = glorot(aux_key, units, aux_size, dtype, gates)
    return weights


class Fields:
    """Checks the fields of `params`, which errors call `name`."""

    def __init__(self, params: Any, name: str) -> None:
        self.params, self.name = params, name
        _checks.choice(f"{name}.activation", params.activation, ACTIVATIONS)

    def matrix(self, field: str) -> tuple[int, int]:
        """Returns the shape of a matrix that must be there."""
        shape = self._array(field).shape
        if len(shape) != 2:
            hint = " Map over stacked parameters with jax.vmap." if len(shape) > 2 else ""
            raise ValueError(
                f"{self.name}.{field} has shape {shape}, but must be a matrix [out, in].{hint}"
            )
        return shape[0], shape[1]

    def columns(self, field: str, rows: int, why: str) -> int:
        """Returns the width of a matrix that must have `rows` rows."""
        shape = self.matrix(field)
        if shape[0] != rows:
            raise self.misshapen(field, f"have {rows} rows, {why}")
        return shape[1]

    def inputs(self, rows: int) -> tuple[int, int | None]:
        """Checks the weights of x and aux and the bias. Returns the two widths."""
        why = "one for each row of recurrent_weights"
        input_size = self.columns("input_weights", rows, why)
        self.vector("bias", rows, why)
        if self.params.aux_weights is None:
            return input_size, None
        return input_size, self.columns("aux_weights", rows, why)

    def vector(self, field: str, size: int, why: str) -> None:
        """Checks a vector that may be absent."""
        if getattr(self.params, field) is not None:
            _checks.shape(f"{self.name}.{field}", self._array(field), (size,), why)

    def misshapen(self, field: str, need: str) -> ValueError:
        return ValueError(
            f"{self.name}.{field} has shape {self._array(field).shape}, but must {need}. "
            "Matrices are [out, in]: transpose a Flax or Keras kernel."
        )

    def _array(self, field: str) -> Array:
        name, value = f"{self.name}.{field}", getattr(self.params, field)
        if not isinstance(value, jax.Array | np.ndarray):
            raise TypeError(f"{name} must be an array, got {_checks.describe(value)}.")
        return _checks.float_array(name, value)
