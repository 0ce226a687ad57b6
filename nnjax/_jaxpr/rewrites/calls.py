"""Primitives that stand for one of their jaxprs."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import jaxpr_as_fun


def linear_solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> list[Array]:
    """`custom_linear_solve`. Its other three functions serve only its derivatives."""
    _, start, end, total = itertools.accumulate(const_lengths)
    return jaxpr_as_fun(jaxprs.solve)(*operands[start:end], *operands[total:])


def branch_for(platform: str, branches_platforms: Sequence[Any]) -> int | None:
    """The branch of a `lax.platform_dependent` that names the platform, or else the default."""
    named = [i for i, names in enumerate(branches_platforms) if names and platform in names]
    default = [i for i, names in enumerate(branches_platforms) if names is None]
    return next(iter(named + default), None)
