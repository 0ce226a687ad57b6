"""Primitives that stand for one of their jaxprs."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval


def linear_solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> list[Array]:
    """`custom_linear_solve`. Its other three functions serve only its derivatives."""
    _, start, end, total = itertools.accumulate(const_lengths)
    solve = jaxprs.solve
    if solve.is_high:  # newer versions of JAX still hold functions such as `ldexp` whole in it
        solve = partial_eval.lower_jaxpr2(solve)  # type: ignore[attr-defined]
    return jaxpr_as_fun(solve)(*operands[start:end], *operands[total:])


def branch_for(platforms: Sequence[str], branches_platforms: Sequence[Any]) -> int | None:
    """The branch of a `lax.platform_dependent` for the first platform with one, or the default."""
    branches = {name: i for i, names in enumerate(branches_platforms) for name in names or [None]}
    return next((branches[name] for name in (*platforms, None) if name in branches), None)
