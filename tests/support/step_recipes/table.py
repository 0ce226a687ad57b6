"""The table of recipes, and the names that their source may use."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAMESPACE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
RECIPES = {}


class Recipe(NamedTuple):
    write: object
    lacks: str | None = None  # the mode of derivative that JAX does not have for it
    depth: int = 2  # how many loops and branches may enclose it
    by_index: bool = False  # whether rows read or write at different places, and so form no group
    derives_on_kernel: bool = True  # False if its derivative takes the scan


def recipe(write=None, **facts):
    if write is None:
        return functools.partial(recipe, **facts)
    RECIPES[write.__name__] = Recipe(write, **facts)
    return write


def root(*sizes):
    """Returns the typical magnitude of a sum of `prod(sizes)` random terms of order 1."""
    return round(math.prod(sizes) ** 0.5, 1)
