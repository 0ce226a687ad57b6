"""An identity primitive that XLA's CPU compiler cannot fuse across."""

from typing import TypeVar

import jax
from jax import Array, lax
from jax.interpreters import ad, mlir

from nnjax._jaxpr.primitives import element_wise

T = TypeVar("T")


def fenced(tree: T) -> T:
    """Returns the pytree unchanged, but keeps XLA on a CPU from fusing it into its readers."""
    return jax.tree.map(_fence_p.bind, tree)


def _through_a_branch(x: Array) -> Array:
    """Returns x through a `cond` whose predicate XLA cannot fold.

    An optimization barrier alone would do, but JAX 0.10 removes barriers before it fuses.
    """
    is_first, copy = lax.optimization_barrier((True, x))
    return lax.cond(is_first, lambda: x, lambda: copy)


_fence_p = element_wise("fence", lambda x: x)
ad.deflinear2(_fence_p, lambda cotangent, _: [_fence_p.bind(cotangent)])
mlir.register_lowering(_fence_p, mlir.lower_fun(_through_a_branch, False), platform="cpu")
