"""Keeping XLA's CPU compiler from fusing what comes before a value with what comes after."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def fenced(tree: Any) -> Any:
    """The same values, from a branch that is always taken.

    A barrier would do, but JAX 0.10 removes barriers before it fuses.
    """

    def same(tree: Any) -> Any:
        return tree

    def on_cpu(tree: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, tree)
        return lax.cond(lax.optimization_barrier(True), same, lambda _: zeros, tree)

    return lax.platform_dependent(tree, cpu=on_cpu, default=same)
