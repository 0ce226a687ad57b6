"""Where arrays live. Under explicit sharding and `shard_map`, that is part of their type."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike


def runs_on_cpu() -> bool | None:
    """None while JAX is building a jaxpr, since the platform is then not known yet."""
    answer = lax.platform_dependent(cpu=lambda: True, default=lambda: False)
    return answer if isinstance(answer, bool) else None


def varying_like(others: Any, a: Array) -> Array:
    """Under `shard_map`, lets `a` vary over every mesh axis that a leaf of `others` does."""
    missing = tuple(sorted(varying_axes(others) - varying_axes(a), key=str))
    return lax.pcast(a, missing, to="varying") if missing else a


def varying_alike(others: Any, tree: Any) -> Any:
    """`varying_like` for each leaf of a tree."""
    if not varying_axes(others):
        return tree
    return jax.tree.map(lambda a: varying_like(others, a), tree)


def varying_axes(tree: Any) -> set[Any]:
    return {name for a in jax.tree.leaves(tree) for name in jax.typeof(a).manual_axis_type.varying}


def sharded_as(a: Array, leading: Sequence[Any], mesh: Any = None) -> Array:
    """Under explicit sharding, splits the leading axes of `a` so, and gathers the others."""
    sharding = jax.typeof(a).sharding
    spec = PartitionSpec(*leading, *[None] * (a.ndim - len(leading)))
    if tuple(sharding.spec) == tuple(spec):
        return a
    return jax.sharding.reshard(a, NamedSharding(mesh or sharding.mesh, spec))


def retyped(aval: Any, axes: int, row: Sequence[int], dtype: DTypeLike) -> Any:
    """A type with the first `axes` of `aval`, placed as they are, and then the shape `row`."""
    sharding = aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec[:axes]))
    shape = *aval.shape[:axes], *row
    return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
