"""Helpers for the placement of arrays: their platform, and how they are split between devices.

Under explicit sharding and `shard_map`, the placement is part of an array's type. So a loop's
carry, for example, must be placed alike on the way in and on the way out.
"""

from collections.abc import Hashable, Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from nnjax._base.types import PyTree

# One entry of a `PartitionSpec`: the mesh axis or axes that split an array's axis, or None.
MeshAxes = Hashable


def runs_on_cpu() -> bool | None:
    """Returns whether the platform is a CPU, or None while tracing, when it is not yet known."""
    answer = lax.platform_dependent(cpu=lambda: True, default=lambda: False)
    return answer if isinstance(answer, bool) else None


def varying_like(others: PyTree, a: Array) -> Array:
    """Under `shard_map`, marks `a` as varying over each mesh axis on which `others` varies."""
    missing = tuple(sorted(varying_axes(others) - varying_axes(a), key=str))
    return lax.pcast(a, missing, to="varying") if missing else a


def varying_alike(others: PyTree, tree: PyTree) -> PyTree:
    """Applies `varying_like` to each leaf of `tree`."""
    if not varying_axes(others):
        return tree
    return jax.tree.map(lambda a: varying_like(others, a), tree)


def varying_axes(tree: PyTree) -> set[Hashable]:
    """Returns the names of the `shard_map` axes over which any leaf of `tree` varies."""
    return {name for a in jax.tree.leaves(tree) for name in jax.typeof(a).manual_axis_type.varying}


def sharded_as(
    a: Array, leading: Sequence[MeshAxes], mesh: Mesh | AbstractMesh | None = None
) -> Array:
    """Under explicit sharding, reshards the first axes of `a` and replicates the others.

    `leading` has a `PartitionSpec` entry for each of those first axes, so `()` replicates all of
    `a`.
    """
    sharding = jax.typeof(a).sharding
    spec = PartitionSpec(*leading, *[None] * (a.ndim - len(leading)))
    if tuple(sharding.spec) == tuple(spec):
        return a
    return jax.sharding.reshard(a, NamedSharding(mesh or sharding.mesh, spec))


def retyped(aval: ShapedArray, axes: int, row: Sequence[int], dtype: DTypeLike) -> ShapedArray:
    """Returns an abstract value of shape `(*aval.shape[:axes], *row)` and the given dtype.

    The first `axes` axes keep their sharding, and the others are replicated.
    """
    sharding = aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec[:axes]))
    shape = *aval.shape[:axes], *row
    return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
