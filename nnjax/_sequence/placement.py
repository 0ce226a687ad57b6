"""Where arrays live. Under explicit sharding and `shard_map`, that is part of their type."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from nnjax._sequence.loop import Steps


def replicated(weights: Array) -> Array:
    """Gathers explicitly sharded weights, once, since every step needs all of them."""
    sharding = jax.typeof(weights).sharding
    if not any(sharding.spec):
        return weights
    return jax.sharding.reshard(weights, NamedSharding(sharding.mesh, PartitionSpec()))


def zero_rows(steps: Steps, time_axes: int, others: Any) -> Array:
    """Zeros of the batch's shape, which are sharded like `steps` and vary as any argument does.

    A scan's carry must come in with the type that it goes out with, and `jnp.zeros` has no
    placement. Only the types of the sums below are used, so XLA computes none of them.
    """
    time = tuple(range(time_axes))
    sums = [a.sum((*time, -1)) for a in (steps.x, steps.aux) if a is not None]
    sums += [a.sum(time) for a in (steps.mask, steps.reset) if a is not None]
    sums += [leaf.sum() for leaf in jax.tree.leaves(others)]
    return sum((jnp.zeros_like(a, jnp.float32) for a in sums), jnp.zeros((), jnp.float32))
