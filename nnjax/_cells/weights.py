"""Random initial weights, for the initializers of the cells."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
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
    """Returns a `[gates * rows, columns]` matrix in which each gate's block is Glorot-uniform."""
    limit = (6 / (rows + columns)) ** 0.5
    shape = gates * rows, columns
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit).astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _orthogonal(key: Array, count: int, rows: int, columns: int) -> Array:
    """Returns the same `count` matrices as `jax.random.orthogonal`, but factors one at a time.

    That avoids a deadlock. On a CPU, JAX's batched QR waits for other threads of XLA's pool. If
    each of those is in a batched QR itself, as when several layers are drawn under one `jit`, none
    of them ever ends.
    """
    z = jax.random.normal(key, (count, max(rows, columns), min(rows, columns)), jnp.float32)
    # JAX cannot loop over the axis of a `vmap` that is sharded explicitly.
    is_explicit = jax.typeof(z).sharding.mesh.explicit_axes
    q = lax.map(_orthonormalized if is_explicit else sequential_vmap(_orthonormalized), z)
    return q.mT if rows < columns else q


def _orthonormalized(matrix: Array) -> Array:
    q, r = jnp.linalg.qr(matrix)
    return q * jnp.sign(jnp.diagonal(r))[None]


def init_gates(
    key: Array,
    gates: int,
    input_size: int,
    units: int,
    output_size: int,
    aux_size: int | None,
    dtype: DTypeLike,
) -> dict[str, Any]:
    """Returns Glorot-uniform input weights, orthogonal recurrent ones and a zero bias, by field."""
    checks.count("input_size", input_size)
    checks.count("units", units)
    checks.float_dtype("dtype", dtype)
    input_key, recurrent_key, aux_key = split_key(key, 3)
    recurrent = _orthogonal(recurrent_key, gates, units, output_size)
    weights = {
        "input_weights": glorot(input_key, units, input_size, dtype, gates),
        "recurrent_weights": recurrent.reshape(-1, output_size).astype(dtype),
        "bias": jnp.zeros(gates * units, dtype),
    }
    if aux_size is not None:
        checks.count("aux_size", aux_size)
        weights["aux_weights"] = glorot(aux_key, units, aux_size, dtype, gates)
    return weights
