"""Keeping XLA's CPU compiler from fusing what comes before a value with what comes after."""

from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad, mlir

from nnjax._jaxpr.primitives import element_wise


def fenced(tree: Any) -> Any:
    """The same values, each computed once."""
    return jax.tree.map(_fence_p.bind, tree)


def _through_a_branch(x: Array) -> Array:
    """A barrier would do, but JAX 0.10 removes barriers before it fuses."""
    is_first, copy = lax.optimization_barrier((True, x))
    return lax.cond(is_first, lambda: x, lambda: copy)


_fence_p = element_wise("fence", lambda x: x)
ad.deflinear2(_fence_p, lambda cotangent, _: [_fence_p.bind(cotangent)])
mlir.register_lowering(_fence_p, mlir.lower_fun(_through_a_branch, False), platform="cpu")
