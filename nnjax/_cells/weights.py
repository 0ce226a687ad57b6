"""Drawing the initial weights that several cells have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnjax._base import checks

GATE_MATRICES = "input_weights", "recurrent_weights", "aux_weights"


def split_key(key: Array, count: int) -> Array:
    try:
        return jax.random.split(key, count)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"key must be one PRNG key, such as jax.random.key(0); got {checks.describe(key)}."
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
    checks.count("input_size", input_size)
    checks.count("units", units)
    checks.float_dtype("dtype", dtype)
    input_key, recurrent_key, aux_key = split_key(key, 3)
    recurrent = jax.random.orthogonal(recurrent_key, units, (gates,), jnp.float32, m=output_size)
    weights = {
        "input_weights": glorot(input_key, units, input_size, dtype, gates),
        "recurrent_weights": recurrent.reshape(-1, output_size).astype(dtype),
        "bias": jnp.zeros(gates * units, dtype),
    }
    if aux_size is not None:
        checks.count("aux_size", aux_size)
        weights["aux_weights"] = glorot(aux_key, units, aux_size, dtype, gates)
    return weights
